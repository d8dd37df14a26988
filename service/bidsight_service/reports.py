"""From a report of events to its reply, which waits until Redis has them."""

import asyncio
from time import perf_counter
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from bidsight_service.engine import Engine, Respond, refuse
from bidsight_service.heads import Head
from bidsight_service.learning.events import MAX_EVENTS, EventBatch
from bidsight_service.learning.notices import read_notice
from bidsight_service.wire import Reply, check_size, decode, inflate

_BATCH = msgspec.json.Decoder(EventBatch)
_NO_CONTENT = Reply(b"", 204, ())


class Accepted(msgspec.Struct):
    """How many events Redis now holds."""

    accepted: int


def post_events(engine: Engine, head: Head, body: bytes, respond: Respond) -> None:
    """Store the events of a JSON body."""
    arrival = perf_counter()
    try:
        if head.compressed:
            body = inflate(body, engine.settings.max_body)
        events = decode(body, _BATCH).events
        check_size(len(events), MAX_EVENTS, "events", "events")
        stored = engine.link.send(events)
    except Exception as error:
        respond(refuse("events", error))
        return
    reply = Reply(msgspec.json.encode(Accepted(len(events))), 202)
    _respond_when(stored, engine, "events", arrival, reply, respond)


def post_notice(engine: Engine, query: bytes, _: bytes, respond: Respond) -> None:
    """Store the event that an exchange's notice stands for. Any body is ignored."""
    arrival, token = perf_counter(), engine.settings.token
    try:
        parameters = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
        currency = engine.model.scorer.manifest.currency
        event = read_notice(parameters, currency, token.get_secret_value() if token else None)
        stored = engine.link.send([event])
    except Exception as error:
        respond(refuse("notice", error))
        return
    _respond_when(stored, engine, "notice", arrival, _NO_CONTENT, respond)


def _respond_when(
    stored: asyncio.Future[Any],
    engine: Engine,
    route: str,
    arrival: float,
    reply: Reply,
    respond: Respond,
) -> None:
    def finish(_: object) -> None:
        if error := stored.exception():
            respond(refuse(route, error))
        else:
            respond(reply)
            engine.recorder.time(route, perf_counter() - arrival)

    stored.add_done_callback(finish)
