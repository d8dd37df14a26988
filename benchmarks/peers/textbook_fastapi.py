"""FastAPI as its tutorial would have it: pydantic in and out, and an `async def` route."""

import os
from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel

from bidsight_models.scorer import Scorer


class Request(BaseModel):
    features: dict[str, str | int | float | bool | list[str | int] | None]
    id: str | int | None = None
    bid: float | None = None
    value: float | None = None
    floor: float | None = None
    max_bid: float | None = None
    auction: Literal["first", "second"] | None = None


class Body(BaseModel):
    requests: list[Request]


class Result(BaseModel):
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
    support: float | None
    win_probability: float | None
    utility_at_bid: float | None
    best_bid: float | None
    expected_surplus: float | None


class Reply(BaseModel):
    model: str
    results: list[Result]


app = FastAPI()
scorer = Scorer(os.environ["BUNDLE"])


@app.post("/v1/score")
async def score(body: Body) -> Reply:
    results = scorer.score([request.model_dump() for request in body.requests])
    return Reply(model=scorer.version, results=results)
