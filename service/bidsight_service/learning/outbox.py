"""A worker's writes to one shard. Scoring never waits for them, and events wait for Redis."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from prometheus_client import Counter

from bidsight_service.learning.entries import (
    Decision,
    Layout,
    Packed,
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
MAX_WAITING_EVENTS = 10 * MAX_EVENTS
FLUSH_INTERVAL = 0.05
RETRY_INTERVAL = 0.2
_ENTRIES_AT_ONCE = 64
_GATHER = 0.002  # Seconds between writes, in which notices that come one by one share an entry.

DROPPED = Counter("bidsight_decisions_dropped", "Decisions that never reached Redis.", ["reason"])
_buffer_full, _memory_limit, _unwritable = map(
    DROPPED.labels, ("buffer_full", "memory_limit", "unwritable")
)


class Outbox:
    """One write is under way at a time, and all that comes meanwhile shares the next."""

    def __init__(self, store: Store, shard: int, layout: Layout) -> None:
        self.decisions: list[Decision] = []
        """Not yet packed. They must all be of `layout`."""
        self.layout = layout
        self._store, self._shard = store, shard
        self._packed: deque[Packed] = deque()
        self._room = BUFFER_BYTES // store.shards
        self._events: list[Event] = []
        self._written: asyncio.Future[str | None] | None = None
        self._wake = asyncio.Event()

    def pack(self) -> None:
        """Turn the decisions into entries, as far as the buffer has room."""
        decisions, self.decisions = self.decisions, []
        for start in range(0, len(decisions), ENTRY_ROWS):
            part = decisions[start : start + ENTRY_ROWS]
            if self._room <= 0:
                _buffer_full.inc(len(part))
                continue
            try:
                self._packed.append(pack_decisions(self.layout, part))
                self._room -= len(self._packed[-1].payload)
            except (msgspec.EncodeError, TypeError, ValueError):
                _unwritable.inc(len(part))

    async def send(self, events: Sequence[Event]) -> None:
        """Return once Redis has the events, or raise the `HttpError` that asks for a retry."""
        trouble: str | None = "Redis is too slow"
        if len(self._events) + len(events) <= MAX_WAITING_EVENTS:
            self._events += events
            self._written = self._written or asyncio.get_running_loop().create_future()
            self._wake.set()
            with suppress(TimeoutError):
                trouble = await asyncio.wait_for(asyncio.shield(self._written), TIMEOUT)
        if trouble:
            raise HttpError(503, f"events: {trouble}. Send them again: duplicates are harmless")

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
        except FAILURES as error:
            trouble = f"Redis is unavailable or full ({error})"
            return False
        finally:
            if written:
                written.set_result(trouble)
        return True

    async def _write(self, events: Sequence[Event]) -> bool:
        decisions = [self._packed[i] for i in range(min(len(self._packed), _ENTRIES_AT_ONCE))]
        entries = [*decisions, pack_events(events)] if events else decisions
        taken = await self._store.append(self._shard, entries)
        for entry, fitted in zip(decisions, taken, strict=False):
            self._room += len(self._packed.popleft().payload)
            if not fitted:
                _memory_limit.inc(entry.records)
        return taken[-1]
