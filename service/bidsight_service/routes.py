"""The routes that every auction may pass through. Both transports serve them from this table."""

from collections.abc import Callable, Mapping
from functools import partial

from bidsight_service.engine import Engine, Respond
from bidsight_service.formats import OPENRTB, SCORE
from bidsight_service.heads import Head, admit
from bidsight_service.inference import INFER, MODEL_NAME
from bidsight_service.reports import post_events, post_notice

INFER_ROUTE = f"POST /v2/models/{MODEL_NAME}/infer"

type Submit = Callable[[bytes, Respond], None]
"""Takes a request's body, and responds exactly once."""
type Route = Callable[[Mapping[bytes, bytes], bytes], Submit]
"""Checks a request's headers and query, before its body is read."""


def busy_routes(engine: Engine) -> dict[str, Route]:
    """By method and path."""

    def guarded(handler: Callable[[Head, bytes, Respond], None]) -> Route:
        return lambda headers, query: partial(handler, admit(headers, query, engine.settings))

    return {
        "POST /v1/score": guarded(partial(engine.submit, SCORE)),
        "POST /v1/openrtb": guarded(partial(engine.submit, OPENRTB)),
        INFER_ROUTE: guarded(partial(engine.submit, INFER)),
        "POST /v1/events": guarded(partial(post_events, engine)),
        "GET /v1/notice": lambda _, query: partial(post_notice, engine, query),
    }
