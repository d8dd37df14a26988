"""A direct path for plain requests to the busy routes, without ASGI's tasks and messages."""

import asyncio
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from time import monotonic
from typing import Any

import httptools
import msgspec

from bidsight_models.errors import BidsightError
from bidsight_service.protocol import GuardedProtocol, as_http
from bidsight_service.routes import Route, Submit
from bidsight_service.settings import Settings
from bidsight_service.wire import Reply

_MAX_HEAD = 4096
_STARTS = (b"POST /v", b"GET /v1/notice")


class Plan(msgspec.Struct, frozen=True, gc=False):
    """How to answer every request that begins with the same bytes."""

    submit: Submit
    head_length: int
    length: int
    """Of the head and the body together."""


class DirectProtocol(GuardedProtocol):
    """Hands plain requests straight to their route.

    Anything else goes to the parent untouched: other routes, refusals by the head, chunked
    bodies, `Expect`, `Connection: close`, pipelining, and clients that have stopped reading.
    """

    def __init__(
        self, settings: Settings, planner: Callable[[bytes], Plan | None], **uvicorn_arguments: Any
    ) -> None:
        super().__init__(settings, **uvicorn_arguments)
        self._planner = planner
        self._plan: Plan | None = None
        self._held = bytearray()
        """The first part of the request that `_plan` is for."""
        self._owing = False
        self._put_off: list[Callable[[], object]] = []
        """What came while a reply was owed, which must not overtake it."""
        self._retired = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._retired = self.server_state.lame_duck

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._owing:
            self._after_reply(partial(self.data_received, data))
            return
        self._heard = monotonic()
        plan = self._plan
        if plan is not None:
            self._held += data
            if len(self._held) < plan.length:
                return
            data = self._release()
        elif (
            self._began is None
            and (self.cycle is None or self.cycle.response_complete)
            and not (self.flow.write_paused or self._retired)
            and data.startswith(_STARTS)
        ):
            plan = self._planner(data[: data.find(b"\r\n\r\n", 0, _MAX_HEAD) + 4])

        if plan is None or len(data) > plan.length:
            super().data_received(data)
        elif len(data) < plan.length:
            self._plan, self._began = plan, self._heard
            self._held += data
        else:
            self._owing = True
            plan.submit(data[plan.head_length :], self._respond)

    def eof_received(self) -> bool:  # type: ignore[override]
        self._hand_over(super().eof_received)
        return True

    def retire(self, within: float) -> None:
        self._retired = True
        self._hand_over(partial(super().retire, within))

    def shutdown(self) -> None:
        self._retired = True
        self._hand_over(super().shutdown)

    def _respond(self, reply: Reply) -> None:
        if self.transport.is_closing():
            return
        if self._retired:
            self._close_with(reply)
            return
        self.transport.write(as_http(reply))
        if self._put_off:
            self.loop.call_soon(self._catch_up)  # The caller may be in the midst of a batch.
        else:
            self._owing = False

    def _after_reply(self, step: Callable[[], object]) -> None:
        self._put_off.append(step)
        self.flow.pause_reading()

    def _catch_up(self) -> None:
        steps, self._put_off, self._owing = self._put_off, [], False
        if not self.transport.is_closing():
            self.flow.resume_reading()
        for step in steps:
            if not self.transport.is_closing():
                step()

    def _hand_over(self, step: Callable[[], object]) -> None:
        """Take a step once the parent sees the connection's whole state."""
        if self._owing:
            self._after_reply(partial(self._hand_over, step))
            return
        if self._plan is not None:
            super().data_received(self._release())
        step()

    def _release(self) -> bytes:
        data = bytes(self._held)
        self._held.clear()
        self._plan = self._began = None
        return data


def make_planner(routes: Mapping[str, Route], max_body: int) -> Callable[[bytes], Plan | None]:
    """A function from the bytes of a head to its plan, or to None if it is not plain.

    A bidder's heads differ in little but the length, so most are parsed and checked only once.
    """

    @lru_cache(maxsize=4096)
    def planner(data: bytes) -> Plan | None:
        try:
            parsed = _ParsedHead(data)
            url = httptools.parse_url(parsed.url)
            route = routes[(b"%b %b" % (parsed.method, url.path)).decode()]
            length = int(parsed.headers.get(b"content-length", 0))
            submit = route(parsed.headers, url.query or b"")
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            return None
        except KeyError, ValueError, BidsightError:
            return None
        plain = parsed.plain and not parsed.headers.keys() & {b"expect", b"transfer-encoding"}
        return Plan(submit, len(data), len(data) + length) if plain and length <= max_body else None

    return planner


class _ParsedHead:
    def __init__(self, data: bytes) -> None:
        self.method = self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.plain = False
        """Whether it is HTTP/1.1 with one `Host`, and keeps its connection."""
        self._hosts = 0
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(data)
        finally:
            del self._parser  # It refers back to this object.

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")
        self._hosts += name.lower() == b"host"

    def on_headers_complete(self) -> None:
        parser = self._parser
        lasting = parser.get_http_version() == "1.1" and parser.should_keep_alive()
        self.method, self.plain = parser.get_method(), lasting and self._hosts == 1
