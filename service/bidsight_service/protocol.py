"""The HTTP connection, with its time and size guards.

It and `direct.py` extend uvicorn's httptools protocol and lean on its internals, so uvicorn's
version is bounded, and one conformance suite runs over both.
"""

import asyncio
from functools import lru_cache
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from bidsight_service.engine import refuse
from bidsight_service.heads import HEAD_TOO_LONG, MAX_HEAD
from bidsight_service.settings import Settings
from bidsight_service.wire import Headers, HttpError, Reply

_SIZED = b"%bcontent-length: %d\r\n\r\n%b"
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

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has only stopped sending still gets the replies that it is owed."""
        cycle = self.cycle
        if self._began is not None and cycle and cycle.scope is self.scope and not self.pipeline:
            self.transport.close()  # All that is under way is a body that will never end.
        else:
            super().shutdown()
        return True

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
            self._close_with(refuse("other", HttpError(status, message)))
        self.transport.close()

    def _close_with(self, reply: Reply) -> None:
        self.transport.write(as_http(Reply(reply.body, reply.status, reply.headers + _CLOSE)))
        self.transport.close()


def as_http(reply: Reply) -> bytes:
    """The reply's head and body."""
    head, body = _head(reply.status, reply.headers), reply.body
    return head + b"\r\n" if reply.status == 204 else _SIZED % (head, len(body), body)


@lru_cache(maxsize=256)
def _head(status: int, headers: Headers) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return STATUS_LINE[status] + lines.encode()
