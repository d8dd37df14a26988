"""Scoring requests and results, defined once for Python, the command line and HTTP."""

from typing import Annotated, Literal

import msgspec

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
