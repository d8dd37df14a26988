"""Scoring requests and results, defined once for Python, the command line and HTTP."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from bidsight_models.errors import RequestError

MAX_AMOUNT = 1e12

Auction = Literal["first", "second"]
Amount = Annotated[float, msgspec.Meta(ge=0, le=MAX_AMOUNT)]
FeatureValue = str | int | float | bool | list[str | int | float | bool] | None


class ScoreRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """One candidate ad in one auction. Prices are CPM; `value` is the worth of one outcome."""

    features: dict[str, FeatureValue]
    id: Annotated[str, msgspec.Meta(max_length=256)] | int | None = None
    bid: Amount | None = None
    value: Amount | None = None
    floor: Amount | None = None
    max_bid: Amount | None = None
    auction: Auction | None = None


class ScoreResult(msgspec.Struct, gc=False):
    """The answer to one request. A field that was not asked for, or can't be known, is null."""

    id: str | int | None
    debiased: bool
    unknown_features: int
    price_extrapolated: bool
    utility: float
    utility_won: float
    weight_negative: float
    weight_positive: float
    price_mean: float
    price_std: float
    price_low: float
    price_high: float
    support: float | None = None
    win_probability: float | None = None
    utility_at_bid: float | None = None
    best_bid: float | None = None
    expected_surplus: float | None = None


class ScoreBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The candidates to score."""

    requests: list[ScoreRequest]


class ScoreReply(msgspec.Struct, gc=False):
    """One result for each request, in their order, and the version of the model that gave them."""

    model: str
    results: list[ScoreResult]


def parse_requests(requests: Iterable[Mapping[str, Any]]) -> list[ScoreRequest]:
    """Check requests from Python by the rules of the HTTP API. NumPy values are welcome."""
    body = {"requests": requests}
    try:
        return msgspec.convert(body, ScoreBody).requests
    except msgspec.ValidationError:
        body = _plain(body)
    try:
        return msgspec.convert(body, ScoreBody).requests
    except msgspec.ValidationError as error:
        raise name_field(error, ScoreBody, body) from None


def name_field(error: msgspec.ValidationError, kind: Any, document: Any = None) -> RequestError:
    """Restate a complaint about `document`, which should have been a `kind`, as "field: cause".

    msgspec writes `[...]` for a key of a mapping, so the feature at fault is looked up here.
    """
    cause, _, path = str(error).partition(" - at ")
    field = path.rpartition("$")[2].rstrip("`")
    mapping, hidden, rest = field.partition("[...]")
    if hidden:
        for name, index in re.findall(r"\.(\w+)|\[(\d+)]", mapping):
            document = document[name or int(index)]
        name = next((key for key, value in document.items() if not _is_feature(value)), "*")
        field = f"{mapping}.{name}{rest}"
    elif cause.startswith("Invalid enum value"):
        choices = ", ".join(_choices(kind, re.findall(r"\.(\w+)", field)))
        cause = f"expected one of {choices}, got{cause.removeprefix('Invalid enum value')}"
    return RequestError(f"{field.lstrip('.') or 'body'}: {cause[0].lower()}{cause[1:]}")


def _choices(kind: Any, names: list[str]) -> tuple[str, ...]:
    """The values of the `Literal` that these fields lead to, through lists and optional types."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    if get_args(kind):
        return _choices(get_args(kind)[0], names)
    return _choices(get_type_hints(kind)[names[0]], names[1:])


def _is_feature(value: object) -> bool:
    try:
        msgspec.convert(value, FeatureValue)
    except msgspec.ValidationError:
        return False
    return True


def _plain(value: Any, depth: int = 5) -> Any:
    """`value` in built-in types, as far down as a request goes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth == 0 or isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item, depth - 1) for item in value]
    return value
