"""The Open Inference Protocol: one tensor for each feature, term and result field.

Triton's clients send and expect tensors as raw bytes after the JSON unless told otherwise, so
that extension is spoken too.
"""

import math
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from bidsight_models.errors import RequestError
from bidsight_models.schema import FeatureValue, ScoreReply, ScoreResult, parse_requests
from bidsight_service.formats import Format, Job
from bidsight_service.heads import JSON_LENGTH_HEADER, Head
from bidsight_service.model import Model
from bidsight_service.wire import Reply, check_size, decode

MODEL_NAME = "bidsight"

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip
Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]

TERMS = dict.fromkeys(("bid", "value", "floor", "max_bid"), "FP64") | {
    "id": "BYTES",
    "auction": "BYTES",
}
OUTPUTS = dict.fromkeys(ScoreResult.__struct_fields__, "FP64") | {
    "id": "BYTES",
    "debiased": "BOOL",
    "unknown_features": "INT32",
    "price_extrapolated": "BOOL",
}
_FEATURE_PREFIX = "features."


class Parameters(msgspec.Struct, frozen=True, omit_defaults=True):
    """The parameters of the binary tensor extension. Others are ignored."""

    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Tensor(msgspec.Struct, omit_defaults=True):
    """One column: `[rows]`, `[rows, 1]`, or `[rows, items]` for a list padded with ""."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: Datatype
    data: list[FeatureValue] | None = None
    parameters: Parameters | None = None


class RequestedOutput(msgspec.Struct):
    """A result field to return."""

    name: str
    parameters: Parameters | None = None


class InferenceRequest(msgspec.Struct):
    """Features under their own names, and optionally id, bid, value, floor, max_bid, auction."""

    inputs: Annotated[list[Tensor], msgspec.Meta(min_length=1, max_length=4096)]
    id: str | None = None
    outputs: Annotated[list[RequestedOutput], msgspec.Meta(max_length=64)] | None = None
    parameters: Parameters | None = None


class InferenceResponse(msgspec.Struct, omit_defaults=True):
    """One tensor for each result field that was asked for, or else for each that has values."""

    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None


_REQUEST = msgspec.json.Decoder(InferenceRequest)


def metadata(model: Model) -> dict[str, Any]:
    """The model's inputs and outputs. Every input may be left out."""
    inputs = [
        {
            "name": _FEATURE_PREFIX * (feature.name in TERMS) + feature.name,
            "datatype": "FP64" if feature.kind == "number" else "BYTES",
            "shape": [-1, -1] if feature.kind == "list" else [-1],
        }
        for feature in model.scorer.encoder.features
    ]
    terms, outputs = (
        [{"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in part.items()]
        for part in (TERMS, OUTPUTS)
    )
    return {
        "name": MODEL_NAME,
        "versions": [model.scorer.version],
        "platform": "bidsight",
        "inputs": inputs + terms,
        "outputs": outputs,
    }


def _read(body: bytes, head: Head, model: Model, max_rows: int) -> Job:
    offset = head.json_length or len(body)
    request = decode(body[:offset], _REQUEST)
    for output in request.outputs or ():
        if output.name not in OUTPUTS:
            raise RequestError(f"outputs: {output.name!r} is not one of {', '.join(OUTPUTS)}")
    count = request.inputs[0].shape[0]
    check_size(count, max_rows, "inputs", "rows")
    rows: list[dict[str, Any]] = [{"features": {}} for _ in range(count)]
    features = [row["features"] for row in rows]
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        try:
            if size is None:
                values = _flattened(tensor.data or [])
            else:
                values = _unpacked(body[offset : (offset := offset + size)], tensor.datatype)
            column = _column(values, tensor.shape, count)
        except ValueError as error:
            raise RequestError(f"inputs.{tensor.name}: {error}") from None
        name = tensor.name.removeprefix(_FEATURE_PREFIX)
        for target, value in zip(rows if tensor.name in TERMS else features, column, strict=True):
            target[name] = None if value == "" else value
    if offset != len(body):
        raise RequestError("inputs: the binary_data_size values don't add up to the body's length")
    return Job(parse_requests(rows), head.timeout, partial(_write, request))


def _flattened(data: list[FeatureValue]) -> list[Any]:
    if data and isinstance(data[0], list):
        return [item for row in data for item in (row if isinstance(row, list) else [row])]
    return data


def _unpacked(data: bytes, datatype: str) -> list[Any]:
    """The values of a binary tensor, in which NaN stands for a missing number."""
    if datatype == "BYTES":
        return list(_strings(data))
    values = np.frombuffer(data, _dtype(datatype)).tolist()
    if math.inf in values or -math.inf in values:
        raise ValueError("expected finite numbers; send NaN for a missing one")
    return [value if value == value else None for value in values]


def _strings(data: bytes) -> Iterator[str]:
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("a BYTES element runs past the end of the tensor")
        yield data[start:end].decode()


def _column(values: list[Any], shape: list[int], count: int) -> list[Any]:
    """One value, or one list, for each row."""
    width = math.prod(shape[1:])
    if shape[0] != count:
        raise ValueError(f"has {shape[0]} rows, and the first input has {count}")
    if len(values) != count * width or not width:
        raise ValueError(f"{len(values)} values don't fill the shape {shape}")
    if width == 1:
        return values
    lists = (values[start : start + width] for start in range(0, len(values), width))
    return [[item for item in items if item not in ("", None)] for items in lists]


def _dtype(datatype: str) -> np.dtype[Any]:
    return np.dtype(datatype.lower().replace("fp", "float")).newbyteorder("<")


def _write(request: InferenceRequest, reply: ScoreReply) -> Reply:
    all_binary = request.parameters is not None and request.parameters.binary_data_output
    tensors, blobs = [], []
    for output in request.outputs or map(RequestedOutput, OUTPUTS):
        values = list(map(attrgetter(output.name), reply.results))
        if not request.outputs and values.count(None) == len(values):
            continue
        datatype: Any = OUTPUTS[output.name]
        if datatype == "BYTES":
            values = ["" if value is None else str(value) for value in values]
        tensor = Tensor(output.name, [len(values)], datatype, values)
        binary = output.parameters.binary_data if output.parameters else None
        if all_binary if binary is None else binary:
            blobs.append(_packed(values, datatype))
            tensor.data, tensor.parameters = None, Parameters(len(blobs[-1]))
        tensors.append(tensor)
    text = msgspec.json.encode(InferenceResponse(MODEL_NAME, reply.model, tensors, request.id))
    if not blobs:
        return Reply(text)
    headers = ("content-type", "application/octet-stream"), (JSON_LENGTH_HEADER, str(len(text)))
    return Reply(b"".join([text, *blobs]), headers=headers)


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _dtype(datatype)).tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))


INFER = Format("infer", _read)
