"""Bodies on the wire: inflating and decoding them within bounds, and the shape of replies."""

import json
import math
import re
import zlib

import msgspec
import numpy as np

from bidsight_models.errors import BidsightError, RequestError
from bidsight_models.schema import name_field

MAX_DEPTH = 64
MAX_CONTAINERS = 400_000
"""Arrays and objects in a body. Three bytes of `[],` take 70 once decoded."""

Headers = tuple[tuple[str, str], ...]
JSON: Headers = (("content-type", "application/json"),)

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ERROR_HEADERS: dict[int, Headers] = {
    401: (("www-authenticate", "Bearer"),),
    503: (("retry-after", "1"),),
}


class HttpError(BidsightError):
    """A refusal with a status other than the 400 of a `RequestError`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Error(msgspec.Struct):
    """A refusal. The text names the field and the cause."""

    error: str


class Reply(msgspec.Struct, gc=False):
    """A reply, whatever transport sends it."""

    body: bytes
    status: int = 200
    headers: Headers = JSON


def error_reply(status: int, message: str) -> Reply:
    """The reply for every kind of refusal."""
    if len(message) > 1000:  # It may quote the request.
        message = f"{message[:500]} ... {message[-500:]}"
    body = json.dumps({"error": message}).encode()
    return Reply(body, status, JSON + _ERROR_HEADERS.get(status, ()))


def check_size(size: int, limit: int, what: str = "body", unit: str = "bytes") -> None:
    """Refuse what is past a stated limit."""
    if size > limit:
        raise HttpError(413, f"{what}: over the limit of {limit} {unit}; send less at a time")


def inflate(body: bytes, limit: int) -> bytes:
    """Undo gzip or deflate, and never produce much more than `limit` bytes."""
    stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error:
        raise RequestError("body: not compressed as Content-Encoding says") from None
    check_size(len(plain), limit, "inflated body")
    if not stream.eof or stream.unused_data:
        raise RequestError("body: the compressed stream is cut off, or more follows it")
    return plain


def check_nesting(body: bytes) -> None:
    """Refuse JSON that is nested too deeply, without parsing it."""
    if _openings(body) > MAX_DEPTH:
        steps = _STRING.sub(b"", body).translate(_STEPS, _NOT_BRACKETS)
        if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise RequestError(f"body: nested deeper than the limit of {MAX_DEPTH} levels")


def decode[T](body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode and check a JSON body, or raise a `RequestError` that names the field."""
    if len(body) > MAX_CONTAINERS:
        check_size(_openings(body), MAX_CONTAINERS, unit="arrays and objects")
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _diagnose(body, decoder.type, error) from None


def _openings(body: bytes) -> int:
    return body.count(b"{") + body.count(b"[")


def _diagnose(body: bytes, kind: object, error: Exception) -> RequestError:
    """Find the field at fault by a second, lenient parse, which reads NaN and Infinity."""
    check_nesting(body)
    if isinstance(error, msgspec.ValidationError) and "[...]" not in str(error):
        return name_field(error, kind)
    try:
        document = json.loads(body, parse_int=float)
    except ValueError as broken:
        return RequestError(f"body: not valid JSON: {broken}")
    if (field := _not_finite(document)) is not None:
        return RequestError(
            f"{field.lstrip('.') or 'body'}: expected a finite number; send null for a missing one"
        )
    if isinstance(error, msgspec.ValidationError):
        return name_field(error, kind, document)
    return RequestError(f"body: not valid JSON in UTF-8: {error}")


def _not_finite(node: object) -> str | None:
    """The path to the first NaN or infinity."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if (rest := _not_finite(child)) is not None:
                return f".{key}{rest}" if isinstance(key, str) else f"[{key}]{rest}"
    return "" if isinstance(node, float) and not math.isfinite(node) else None
