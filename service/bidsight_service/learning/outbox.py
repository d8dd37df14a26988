"""A worker's writes to one shard. Scoring never waits for them, and events wait for Redis."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec
from prometheus_client import Counter

from bidsight_service.learning.entries import (
    Decision,
    Layout,
    Packed,
    as_lines,
    pack_decisions,
    pack_events,
)
from bidsight_service.learning.events import MAX_EVENTS, Event
from bidsight_service.learning.store import FAILURES, TIMEOUT, Store
from bidsight_service.wire import HttpError

ENTRY_ROWS = 256
"""Packing more at once would hold up scoring, and make each lookup in the learner dearer."""
BUFFER_BYTES = 32 * 2**20
"""Packed decisions that a worker keeps while Redis is away, over all shards."""
DECISIONS_SHARE, EVENTS_SHARE = 0.75, 0.95
"""Of the memory limit. The rest is for outcomes, without which earlier wins would mislead."""
MAX_WAITING_EVENTS = 10 * MAX_EVENTS
FLUSH_INTERVAL = 0.05
RETRY_INTERVAL = 0.2
_TOO_SLOW = "Redis is too slow"
_ENTRIES_AT_ONCE = 64
_ENCODED_TOGETHER = 16
_GATHER = 0.002  # Seconds between writes, in which notices that come one by one share an entry.

DROPPED = Counter("bidsight_decisions_dropped", "Decisions that never reached Redis.", ["reason"])
_REASONS = {
    "buffer_full": "Redis has been away, slow or full for too long",
    "memory_limit": "the stream is at its limit; run a learner, or raise --learning-memory",
    "unwritable": "a feature's value can't be written as JSON",
}
for _reason in _REASONS:
    DROPPED.labels(_reason)

logger = logging.getLogger(__name__)


class Outbox:
    """One write is under way at a time, and all that comes meanwhile shares the next."""

    def __init__(self, store: Store, shard: int, layout: Layout) -> None:
        self.layout = layout
        """Of the decisions not yet packed."""
        self.failure: str | None = None
        """Why Redis did not take the last write."""
        self._decisions: list[Decision] = []
        self._lines: list[bytes] = []
        self._ids: list[str | int] = []
        self._store, self._shard = store, shard
        self._packed: deque[Packed] = deque()
        self._room = BUFFER_BYTES // store.shards
        self._events: list[Event] = []
        self._written: asyncio.Future[None] | None = None
        self._wake = asyncio.Event()
        self._quiet_until = 0.0

    def add(self, decisions: Iterable[Decision]) -> None:
        """Note decisions, and encode them while their values are still in the processor's cache."""
        self._decisions += decisions
        if len(self._decisions) >= _ENCODED_TOGETHER:
            self._encode()

    def pack(self) -> None:
        """Turn the decisions so far into entries."""
        self._encode()
        self._close_entry()

    def send(self, events: Sequence[Event]) -> asyncio.Future[None]:
        """The write that the events will share. It is done or has failed within `TIMEOUT`."""
        loop = asyncio.get_running_loop()
        if len(self._events) + len(events) > MAX_WAITING_EVENTS:
            _finish(refused := loop.create_future(), _TOO_SLOW)
            return refused
        self._events += events
        if self._written is None or self._written.done():
            self._written = loop.create_future()
            timer = loop.call_later(TIMEOUT, _finish, self._written, _TOO_SLOW)
            self._written.add_done_callback(lambda _: timer.cancel())
            self._wake.set()
        return self._written

    async def run(self) -> None:
        """Write until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            timer = loop.call_later(FLUSH_INTERVAL, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            await asyncio.sleep(_GATHER if await self.flush() else RETRY_INTERVAL)

    async def flush(self) -> bool:
        """Write the decisions so far and then the events, and return whether Redis answered."""
        self.pack()
        events, self._events = self._events, []
        written, self._written = self._written, None
        trouble: str | None = "the service is stopping"
        try:
            for _ in range(0, len(self._packed) - _ENTRIES_AT_ONCE, _ENTRIES_AT_ONCE):
                await self._write([])
            fitted = not (self._packed or events) or await self._write(events)
            trouble = None if fitted else "the stream has reached --learning-memory"
            self.failure = None
        except FAILURES as error:
            self.failure = trouble = f"Redis is unavailable or full ({error})"
            return False
        finally:
            if written:
                _finish(written, trouble)
        return True

    def _encode(self) -> None:
        decisions, self._decisions = self._decisions, []
        for start in range(0, len(decisions), ENTRY_ROWS):
            part = decisions[start : start + ENTRY_ROWS]
            try:
                self._lines.append(as_lines(part))
                self._ids += [decision.id for decision in part]
            except msgspec.EncodeError, TypeError, ValueError:
                self._drop("unwritable", len(part))
            if len(self._ids) >= ENTRY_ROWS:
                self._close_entry()

    def _close_entry(self) -> None:
        if self._ids and self._room <= 0:
            self._drop("buffer_full", len(self._ids))
        elif self._ids:
            self._packed.append(pack_decisions(self.layout, b"".join(self._lines), self._ids))
            self._room -= len(self._packed[-1].payload)
        self._lines, self._ids = [], []

    async def _write(self, events: Sequence[Event]) -> bool:
        """Write some decisions and the events, and return whether the last of them fitted."""
        decisions = list(islice(self._packed, _ENTRIES_AT_ONCE))
        entries = [(entry, DECISIONS_SHARE) for entry in decisions]
        if events:
            entries.append((pack_events(events), EVENTS_SHARE))
        taken = await self._store.append(self._shard, entries)
        for entry, fitted in zip(decisions, taken, strict=False):
            self._room += len(self._packed.popleft().payload)
            if not fitted:
                self._drop("memory_limit", entry.records)
        if not taken[-1] and (outcomes := [event for event in events if event.type == "outcome"]):
            await self._store.append(self._shard, [(pack_events(outcomes), 1.0)])
        return taken[-1]

    def _drop(self, reason: str, count: int) -> None:
        DROPPED.labels(reason).inc(count)
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            logger.warning("Decisions are going unlogged and unlearned: %s", _REASONS[reason])


def _finish(write: asyncio.Future[None], trouble: str | None) -> None:
    if write.done():
        return
    if trouble:
        advice = "Send them again: duplicates are harmless"
        write.set_exception(HttpError(503, f"events: {trouble}. {advice}"))
    else:
        write.set_result(None)
