"""From a report of events to its reply, which waits until Redis has them."""

from collections.abc import Callable
from time import perf_counter
from urllib.parse import parse_qsl

import msgspec

from bidsight_service.engine import Engine, Respond, refuse
from bidsight_service.heads import Head
from bidsight_service.learning.events import MAX_EVENTS, Event, EventBatch
from bidsight_service.learning.notices import read_notice
from bidsight_service.wire import Reply, check_size, decode, inflate

_BATCH = msgspec.json.Decoder(EventBatch)
_NO_CONTENT = Reply(b"", 204, ())


class Accepted(msgspec.Struct):
    """How many events Redis now holds."""

    accepted: int


def post_events(engine: Engine, head: Head, body: bytes, respond: Respond) -> None:
    """Store the events of a JSON body."""

    def read() -> tuple[list[Event], Reply]:
        text = inflate(body, engine.settings.max_body) if head.compressed else body
        events = decode(text, _BATCH).events
        check_size(len(events), MAX_EVENTS, "events", "events")
        return events, Reply(msgspec.json.encode(Accepted(len(events))), 202)

    _store(engine, "events", read, respond)


def post_notice(engine: Engine, query: bytes, _: bytes, respond: Respond) -> None:
    """Store the event that an exchange's notice stands for. Any body is ignored."""

    def read() -> tuple[list[Event], Reply]:
        parameters = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
        currency, token = engine.model.scorer.manifest.currency, engine.settings.token
        event = read_notice(parameters, currency, token.get_secret_value() if token else None)
        return [event], _NO_CONTENT

    _store(engine, "notice", read, respond)


def _store(
    engine: Engine, route: str, read: Callable[[], tuple[list[Event], Reply]], respond: Respond
) -> None:
    """`read` gives the events, and the reply for when Redis has them."""
    arrival = perf_counter()
    try:
        events, reply = read()
        stored = engine.link.send(events)
    except Exception as error:
        respond(refuse(route, error))
        return

    def finish(_: object) -> None:
        if failure := stored.exception():
            respond(refuse(route, failure))
        else:
            respond(reply)
            engine.recorder.time(route, perf_counter() - arrival)

    stored.add_done_callback(finish)
