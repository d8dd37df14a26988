"""The HTTP connection: time and size guards, and a direct path for plain scoring requests.

Both classes extend uvicorn's httptools protocol and lean on its internals, so uvicorn's version
is bounded, and one conformance suite runs over both.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import lru_cache
from time import monotonic
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from bidsight_models.errors import BidsightError
from bidsight_service.engine import Engine, refuse
from bidsight_service.formats import Format
from bidsight_service.heads import HEAD_TOO_LONG, MAX_HEAD, Head, admit
from bidsight_service.settings import Settings
from bidsight_service.wire import Headers, HttpError, Reply

_MAX_DIRECT_HEAD = 4096
_CLOSE: Headers = (("connection", "close"),)


class GuardedProtocol(HttpToolsProtocol):
    """Sends every request to the ASGI app, and drops slow, idle and endless clients."""

    def __init__(self, settings: Settings, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._settings = settings
        self._heard = monotonic()
        self._began: float | None = None
        """When the request that is still arriving began."""
        self._head_room = MAX_HEAD
        """Bytes that may yet come without a piece of body or the end of a request."""
        self._last = False
        """Whether the connection ends with the request that is arriving."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        self._heard = monotonic()
        self._head_room -= len(data)
        while data:
            data = self._parse(data)
        if self._head_room < 0:
            self._end(431, HEAD_TOO_LONG)

    def on_message_begin(self) -> None:
        self._began = self._heard
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            # Closing on a body that is still being sent would destroy its refusal on the way.
            self._last, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._head_room = MAX_HEAD
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._began, self._head_room = None, MAX_HEAD
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if self._last:
                super().shutdown()

    def on_response_complete(self) -> None:
        if self._last and self.cycle.response_complete and not self.transport.is_closing():
            self.transport.write_eof()
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        """Leave idle connections to the watchdog, which also knows of direct requests."""

    def _parse(self, data: bytes) -> bytes:
        """Feed the parser, and return what it must be fed next.

        Java's client offers HTTP/2 with `Upgrade`, at which the parser skips the body. The offer
        is declined by reading the request again without that header.
        """
        try:
            self.parser.feed_data(data)
            return b""
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version()
            if method != b"CONNECT":
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
            self._end(400, "request: CONNECT is not supported")
        except httptools.HttpParserError as error:
            self._end(400, f"request: not valid HTTP/1.1: {error.__context__ or error}")
        return b""

    def _watch(self) -> None:
        read, idle = self._settings.read_timeout, self._settings.idle_timeout
        self._watchdog = self.loop.call_later(min(read, idle) / 4, self._watch)
        now = monotonic()
        if now - self._heard > idle:
            self.transport.abort()  # Closing would wait for a client that never reads.
        elif self._began is not None and now - self._began > read:
            self._end(408, f"request: did not arrive in full within {read:g} s")

    def _end(self, status: int, message: str) -> None:
        cycle = self.cycle  # A request may have been refused by its head, before its body came.
        answered = cycle and cycle.scope is self.scope and cycle.response_started
        if not (answered or self.transport.is_closing()):
            reply = refuse("other", HttpError(status, message))
            self.transport.write(_template(status, reply.headers + _CLOSE) % len(reply.body))
            self.transport.write(reply.body)
        self.transport.close()


class Plan(msgspec.Struct, frozen=True, gc=False):
    """How to answer every request that begins with the same bytes."""

    form: Format
    head: Head
    head_length: int
    length: int
    """Of the head and the body together."""


class DirectProtocol(GuardedProtocol):
    """Hands plain scoring requests straight to the engine, without ASGI's tasks and messages.

    Anything else goes to the parent untouched: other routes, refusals by the head, chunked
    bodies, `Expect`, `Connection: close`, pipelining, and clients that have stopped reading.
    """

    def __init__(
        self, engine: Engine, planner: Callable[[bytes], Plan | None], **uvicorn_arguments: Any
    ) -> None:
        super().__init__(engine.settings, **uvicorn_arguments)
        self._engine = engine
        self._planner = planner
        self._plan: Plan | None = None
        self._held = bytearray()
        """The first part of the request that `_plan` is for."""
        self._owing = False
        self._retired = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._retired = self.server_state.lame_duck

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        self._heard = monotonic()
        if self._owing:
            self._engine.flush()  # Replies keep the order of their requests.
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
            and data.startswith(b"POST /v")
        ):
            plan = self._planner(data[: data.find(b"\r\n\r\n", 0, _MAX_DIRECT_HEAD) + 4])

        if plan is None or len(data) > plan.length:
            super().data_received(data)
        elif len(data) < plan.length:
            self._plan, self._began = plan, self._heard
            self._held += data
        else:
            self._owing = True
            self._engine.submit(plan.form, plan.head, data[plan.head_length :], self._respond)

    def eof_received(self) -> None:
        self._settle()

    def retire(self, within: float) -> None:
        self._settle()
        self._retired = True
        super().retire(within)

    def shutdown(self) -> None:
        self._settle()
        super().shutdown()

    def _respond(self, reply: Reply) -> None:
        self._owing = False
        if not self.transport.is_closing():
            body = reply.body
            self.transport.write(_template(reply.status, reply.headers) % len(body) + body)

    def _settle(self) -> None:
        """Finish with the direct path, so that the parent sees the connection's whole state."""
        if self._owing:
            self._engine.flush()
        if self._plan is not None:
            super().data_received(self._release())

    def _release(self) -> bytes:
        data = bytes(self._held)
        self._held.clear()
        self._plan = self._began = None
        return data


def make_planner(
    routes: Mapping[str, Format], settings: Settings
) -> Callable[[bytes], Plan | None]:
    """A function from the bytes of a head to its plan, or to None if it is not plain.

    A client's heads differ in little but the length, so most are parsed and checked only once.
    """

    @lru_cache(maxsize=4096)
    def planner(data: bytes) -> Plan | None:
        try:
            parsed = _ParsedHead(data)
            url = httptools.parse_url(parsed.url)
            form = routes[url.path.decode()]
            length = int(parsed.headers[b"content-length"])
            head = admit(parsed.headers, url.query or b"", settings)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            return None
        except KeyError, ValueError, BidsightError:
            return None
        plain = parsed.plain and not parsed.headers.keys() & {b"expect", b"transfer-encoding"}
        return Plan(form, head, len(data), len(data) + length) if plain else None

    return planner


class _ParsedHead:
    def __init__(self, data: bytes) -> None:
        self.url = b""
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
        self.plain = lasting and self._hosts == 1


@lru_cache(maxsize=256)
def _template(status: int, headers: Headers) -> bytes:
    """A reply's head, with `%d` for the body's length."""
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return STATUS_LINE[status] + lines.encode() + b"content-length: %d\r\n\r\n"
