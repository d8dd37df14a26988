"""What a request's head asks for, and whether it may come in. Both transports check it here."""

import hmac
import math
from collections.abc import Mapping
from urllib.parse import parse_qsl

import msgspec

from bidsight_models.errors import RequestError
from bidsight_models.schema import Amount
from bidsight_service.settings import Settings
from bidsight_service.wire import HttpError, check_size

MAX_HEAD = 65_536
HEAD_TOO_LONG = f"headers: over the limit of {MAX_HEAD} bytes"
TIMEOUT_HEADER = "bidsight-timeout-ms"
JSON_LENGTH_HEADER = "inference-header-content-length"


class Head(msgspec.Struct, frozen=True, gc=False):
    """The headers and query parameters that bear on a body."""

    compressed: bool
    timeout: float
    """Seconds, or infinity."""
    json_length: int | None
    """Where the JSON ends in a body that goes on with binary tensors."""
    value: float | None
    exchange: str | None


def check_token(headers: Mapping[bytes, bytes], settings: Settings) -> None:
    """Refuse a caller without the token, if there is one."""
    if settings.token is None:
        return
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    expected = settings.token.get_secret_value().encode()
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), expected):
        raise HttpError(401, "Authorization: send the service's token as `Bearer TOKEN`")


def admit(headers: Mapping[bytes, bytes], query: bytes, settings: Settings) -> Head:
    """Check a request before its body is read. Header names are in lower case."""
    check_token(headers, settings)
    if sum(map(len, [query, *headers, *headers.values()])) > MAX_HEAD:
        raise HttpError(431, HEAD_TOO_LONG)
    check_size(int(headers.get(b"content-length", 0)), settings.max_body)
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding not in (b"", b"identity", b"gzip", b"deflate"):
        raise HttpError(415, "Content-Encoding: expected gzip, deflate or none")
    parameters = dict(parse_qsl(query.decode("latin-1"))) if query else {}
    timeout = _amount(headers.get(TIMEOUT_HEADER.encode()), TIMEOUT_HEADER)
    json_length = _amount(headers.get(JSON_LENGTH_HEADER.encode()), JSON_LENGTH_HEADER)
    return Head(
        compressed=encoding in (b"gzip", b"deflate"),
        timeout=math.inf if timeout is None else timeout / 1000,
        json_length=int(json_length) if json_length else None,
        value=_amount(parameters.get("value"), "value"),
        exchange=parameters.get("exchange"),
    )


def _amount(text: str | bytes | None, name: str) -> float | None:
    if text is None:
        return None
    try:
        return float(msgspec.convert(float(text), Amount))
    except ValueError, msgspec.ValidationError:
        raise RequestError(f"{name}: expected a finite number, 0 or more") from None
