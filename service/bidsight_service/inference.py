"""The Open Inference Protocol: one tensor for each feature, term and result field.

Triton's clients send and expect tensors as raw bytes after the JSON unless told otherwise, so
that extension is spoken too.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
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
MAX_VALUES = 2**20
"""In all tensors of a request. A byte of a binary tensor can take 50 as a feature."""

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


class Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    """One column: `[rows]`, `[rows, 1]`, or `[rows, items]` for a list padded with ""."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: Datatype
    data: Sequence[FeatureValue] | None = None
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


_ALL_OUTPUTS = list(map(RequestedOutput, OUTPUTS))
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
    total = sum([math.prod(tensor.shape) for tensor in request.inputs])
    check_size(total, MAX_VALUES, "inputs", "values")
    features: dict[str, Sequence[Any]] = {}
    terms: dict[str, Sequence[Any]] = {}
    for tensor in request.inputs:
        values: Sequence[Any] = tensor.data or []
        try:
            if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
                values = _unpacked(body[offset : (offset := offset + size)], tensor)
            column = _column(values, tensor.shape, count)
        except ValueError as error:
            raise RequestError(f"inputs.{tensor.name}: {error}") from None
        if tensor.name in TERMS:
            terms[tensor.name] = [None if value == "" else value for value in column]
        else:
            features[tensor.name.removeprefix(_FEATURE_PREFIX)] = column
    if offset != len(body):
        raise RequestError("inputs: the binary_data_size values don't add up to the body's length")
    rows = _rows(terms | {"features": _rows(features) or [{}] * count})
    return Job(parse_requests(rows), head.timeout, partial(_write, request))


def _rows(columns: dict[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unpacked(data: bytes, tensor: Tensor) -> list[Any]:
    """The values of a binary tensor, in which NaN stands for a missing number."""
    if tensor.datatype == "BYTES":
        return list(_strings(data))
    array = np.frombuffer(data, _dtype(tensor.datatype)).reshape(tensor.shape)
    if np.isinf(array).any():
        raise ValueError("expected finite numbers; send NaN for a missing one")
    return [value if value == value else None for value in array.ravel().tolist()]


def _strings(data: bytes) -> Iterator[str]:
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("a BYTES element runs past the end of the tensor")
        yield data[start:end].decode()


def _column(values: Sequence[Any], shape: list[int], count: int) -> Sequence[Any]:
    """One value, or one list, for each row."""
    if values and type(values[0]) is list:
        values = [item for row in values for item in (row if type(row) is list else [row])]
    width = shape[1] if len(shape) == 2 else 1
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
    fields = zip(*map(msgspec.structs.astuple, reply.results), strict=True)
    columns = dict(zip(OUTPUTS, fields, strict=False))
    for output in request.outputs or _ALL_OUTPUTS:
        values: Sequence[Any] = columns.get(output.name, ())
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


def _packed(values: Sequence[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _dtype(datatype)).tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))


INFER = Format("infer", _read)
