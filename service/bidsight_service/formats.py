"""The request formats. Each turns a body into a `Job`, which the engine then scores."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from bidsight_models.openrtb import is_test
from bidsight_models.schema import ScoreBody, ScoreReply, ScoreRequest
from bidsight_service.heads import Head
from bidsight_service.model import Model
from bidsight_service.wire import Reply, check_nesting, check_size, decode

MAX_OPENRTB_BYTES = 2**20
MAX_IMPRESSIONS = 256

_SCORE_BODY = msgspec.json.Decoder(ScoreBody)
_ANY_JSON: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
_encode = msgspec.json.Encoder().encode


def write_json(reply: ScoreReply) -> Reply:
    """The reply of `/v1/score` and `/v1/openrtb`."""
    return Reply(_encode(reply))


class Job(msgspec.Struct, gc=False):
    """What one HTTP request asks for."""

    requests: list[ScoreRequest]
    timeout: float
    """Seconds after which the answer is of no use."""
    write: Callable[[ScoreReply], Reply] = write_json
    logged: bool = True
    """Whether online learning may see these decisions."""


class Format(msgspec.Struct, frozen=True):
    """A scoring route's name in the metrics, and the reader of its bodies."""

    name: str
    read: Callable[[bytes, Head, Model, int], Job]
    """Takes the body, the head, the model and the most rows allowed."""


def _read_score(body: bytes, head: Head, model: Model, max_rows: int) -> Job:
    requests = decode(body, _SCORE_BODY).requests
    check_size(len(requests), max_rows, "requests", "rows")
    return Job(requests, head.timeout)


def _read_openrtb(body: bytes, head: Head, model: Model, max_rows: int) -> Job:
    check_size(len(body), MAX_OPENRTB_BYTES)
    check_nesting(body)
    request = decode(body, _ANY_JSON)
    if isinstance(request, dict) and isinstance(request.get("imp"), list):
        check_size(len(request["imp"]), min(max_rows, MAX_IMPRESSIONS), "imp", "impressions")
    requests = model.flattener.requests(request, head.value, exchange=head.exchange)
    return Job(requests, min(head.timeout, _tmax(request)), logged=not is_test(request))


def _tmax(request: dict[str, Any]) -> float:
    """The exchange's time limit in seconds. One that is absent, 0 or unreadable sets none."""
    try:
        tmax = float(request.get("tmax", 0))
    except TypeError, ValueError, OverflowError:
        return math.inf
    return tmax / 1000 if tmax > 0 else math.inf


SCORE = Format("score", _read_score)
OPENRTB = Format("openrtb", _read_openrtb)
