"""Learning from one shard's stream, exactly once.

The join is never stored: the stream keeps every entry that can still matter, and whoever takes
over reads them again without learning from them. What is stored, in one atomic step, is the
online model together with the position and the second up to which it has learned.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl

from bidsight_models.errors import InputError
from bidsight_models.online import OnlineModel
from bidsight_models.scorer import Scorer
from bidsight_service.learning.auctions import Resolved, resolve
from bidsight_service.learning.entries import ROW_BYTES, unpack
from bidsight_service.learning.join import Join, Settled
from bidsight_service.learning.joined import MAX_ROWS, JoinedLog
from bidsight_service.learning.progress import Learned, Progress, model_name
from bidsight_service.learning.store import (
    FAILURES,
    LEASE,
    MAX_DEAD_LETTERS,
    Commit,
    Entry,
    Lease,
    Store,
)
from bidsight_service.learning.waits import Waits
from bidsight_service.settings import Settings

logger = logging.getLogger(__name__)

READ_AT_ONCE = 500
ROWS_AT_ONCE = 8192
MODELS_KEPT = 3
"""A rollback to one of the last few models finds its corrections again."""


class Superseded(Exception):
    """Redis is no longer as this learner left it: another took over, or Redis lost data."""


class _Span(NamedTuple):
    """Entries that were absorbed together, and will be forgotten together."""

    tick: int
    last: str
    entries: int
    size: int
    table_end: int
    join_entries: int


class Shard:
    """The active learner of one shard. Call `resume` once, then `advance` and `commit` in turn."""

    def __init__(self, settings: Settings, store: Store, number: int, scorer: Scorer) -> None:
        self._settings, self._store, self._number, self.scorer = settings, store, number, scorer
        self.model = OnlineModel(scorer)
        self.progress = Progress()
        self._join = Join(self._wanted_waits(), settings.learning_memory // ROW_BYTES)
        self._log = JoinedLog(settings, number)
        self._spans: deque[_Span] = deque()
        self._position = "0-0"
        self._entries = self._size = 0
        self._next = Commit(name="", follows="")
        self._unsaved = False
        self._renewed = time.monotonic()
        self._in_doubt: tuple[Commit, dict[str, bytes]] | None = None

    async def resume(self, lease: Lease, before: Shard | None = None) -> None:
        """Go on from the last commit, or from the model of `before` if Redis has lost them all."""
        self.progress = progress = (await self._store.report(self._number)).progress
        await self._load(self.scorer)
        if before and not lease.commit and before.scorer is self.scorer:
            self.model, progress.learned = before.model, before.progress.learned
            self._unsaved = True
        await self._absorb_until(progress.position)
        await self._settle(progress.clock)
        self._join.counts = Counter(progress.counts)
        self._position = progress.position
        self._next = Commit(name=uuid4().hex, follows=lease.commit)

    async def advance(self, scorer: Scorer, seconds: float) -> float:
        """Learn for about this long at most. Returns the monotonic time of the next tick."""
        await self._finish()
        lease = await self._renew()
        started = time.monotonic()
        if lease.commit != self._next.follows or lease.length < self._entries:
            raise Superseded
        if scorer is not self.scorer:
            await self._load(scorer)
        epochs, now = self.progress.waits, int(lease.now)
        if not epochs or epochs[-1][1] != self._wanted_waits():
            epochs.append((self._join.clock + 1, self._wanted_waits()))
        if await self._absorb_until(str(now * 1000 - 1), started + seconds):
            await self._settle(now, started + seconds)
        return started + self._join.clock + 1 - lease.now

    async def commit(self, *, flush: bool = False) -> None:
        """Store what has been learned, and write the joined log if a file is due."""
        join, progress = self._join, self.progress
        due = flush or join.clock >= progress.logged + join.waits.file_span
        progress.closing = self._log.rows >= (1 if due else MAX_ROWS)
        if not self._log.rows:
            progress.logged = join.clock
        self._forget()
        await self._save()
        await self._finish()

    def _wanted_waits(self) -> Waits:
        window = self._settings.attribution_window or self.scorer.manifest.attribution_window
        return Waits.of(window, self._settings.bid_expiry)

    async def _renew(self) -> Lease:
        self._renewed = time.monotonic()
        if lease := await self._store.lease(self._number):
            return lease
        raise Superseded

    async def _hold_on(self) -> None:
        """Keep the lease through long work, lest two learners forever take it from each other."""
        if time.monotonic() > self._renewed + LEASE / 3:
            with suppress(*FAILURES):
                await self._renew()

    async def _absorb_until(self, last: str, deadline: float = np.inf) -> bool:
        """Read up to an entry, settling on the way, or return False when the time is up."""
        while self._position != last:
            entries = await self._store.read(self._number, self._position, last, READ_AT_ONCE)
            for tick, group in groupby(entries, _tick):
                if not await self._settle(tick - 1, deadline):
                    return False
                self._absorb(tick, list(group))
                await self._hold_on()
                if time.monotonic() > deadline:
                    return False
            if len(entries) < READ_AT_ONCE:
                break
        return True

    async def _load(self, scorer: Scorer) -> None:
        """Change to the state that belongs to this model. The join goes on as it was."""
        name, learned = model_name(scorer), self.progress.learned
        state = await self._store.model(self._number, name)
        self.model = OnlineModel.from_bytes(scorer, state) if state else OnlineModel(scorer)
        self.scorer = scorer
        self._join.table.fill("log_price", np.nan)
        learned[name] = learned.pop(name, Learned())

    def _absorb(self, tick: int, entries: Sequence[Entry]) -> None:
        join, readable, size = self._join, [], 0
        for id, fields in entries:
            size += sum(map(len, fields.values())) + 50
            try:
                entry = unpack(fields)
            except InputError as error:
                join.counts["malformed"] += 1
                content = repr(fields)[:1000]
                letter = ["entry", id.decode(), "reason", str(error)[:1000], "content", content]
                self._next.dead_letters.append(letter)
                continue
            readable.append((int(id.partition(b"-")[0]) / 1e3, entry))
            if entry.packed:
                self._next.read_weight += entry.packed.weight
                self._next.read_surplus += entry.packed.surplus
        del self._next.dead_letters[:-MAX_DEAD_LETTERS]
        epochs = self.progress.waits
        join.waits = next((w for start, w in reversed(epochs) if start < tick), epochs[0][1])
        if readable:
            join.absorb(readable)
        self._position = entries[-1][0].decode()
        self._entries += len(entries)
        self._size += size
        span = _Span(tick, self._position, len(entries), size, join.table.end, join.entries)
        self._spans.append(span)

    async def _settle(self, until: int, deadline: float = np.inf) -> bool:
        """Bring the clock to `until`, or return False when the time for this step is up."""
        join, progress = self._join, self.progress
        while settled := join.settle(until):
            if join.clock <= progress.logged:
                continue
            rows = np.unique(np.concatenate([settled.priced, settled.closed, settled.filed]))
            for start in range(0, len(rows), ROWS_AT_ONCE):
                self._use(resolve(join, rows[start : start + ROWS_AT_ONCE]), settled)
                await self._hold_on()
            if join.clock > progress.clock:
                self.model.note_late(settled.late.tolist())
                self._unsaved = True
            if time.monotonic() > deadline:
                return False
        return True

    def _use(self, resolved: Resolved, settled: Settled) -> None:
        """Add auctions to the joined log, and learn from them unless that was done before."""
        join, won = self._join, resolved.won
        priced, closed, filed = (np.isin(resolved.rows, rows) for rows in settled[:3])
        no_bid = np.isnan(resolved.bid)
        self._log.add(resolved.log().filter(pl.Series((closed | filed) & ~no_bid)))
        if join.clock <= self.progress.clock:
            return
        auctions = resolved.encode(self.scorer.encoder)
        shifts = self.model.learn_prices(auctions.take(priced), won[priced])
        join.table.set("log_price", resolved.rows[priced], shifts)
        shifts = join.table.get("log_price", resolved.rows[closed])
        self.model.learn_outcomes(auctions.take(closed), resolved.outcome[closed], shifts)

        wins, outcomes = int(closed.sum()), int(resolved.outcome[closed].sum())
        learned = self.progress.learned[model_name(self.scorer)]
        learned.wins += wins
        learned.outcomes += outcomes
        join.counts.update(
            learned_win=wins,
            learned_outcome=outcomes,
            learned_loss=int((priced & ~won & ~no_bid).sum()),
            no_bid=int(((closed | filed) & no_bid).sum()),
        )

    def _forget(self) -> None:
        """Let go of the entries that can change neither the model nor the joined log any more."""
        progress, spans = self.progress, self._spans
        horizon = 2 + max(waits.horizon + waits.grace for _, waits in progress.waits)
        while spans and spans[0].tick + horizon < progress.logged:
            span = spans.popleft()
            self._join.forget(span.table_end, span.join_entries)
            self._entries -= span.entries
            self._size -= span.size
            milliseconds, sequence = span.last.split("-")
            self._next.keep_from = f"{milliseconds}-{int(sequence) + 1}"
        oldest = spans[0].tick if spans else self._join.clock
        while len(progress.waits) > 1 and progress.waits[1][0] < oldest:
            del progress.waits[0]

    async def _save(self) -> None:
        join, progress, commit = self._join, self.progress, self._next
        progress.position, progress.clock = self._position, join.clock
        progress.open_wins, progress.counts = join.open_wins, dict(join.counts)
        progress.entries = commit.entries = self._entries
        commit.held = 2 * self._size + join.table.nbytes
        commit.dropped_models = list(progress.learned)[:-MODELS_KEPT]
        progress.learned = dict(list(progress.learned.items())[-MODELS_KEPT:])
        models = {model_name(self.scorer): self.model.to_bytes()} if self._unsaved else {}
        self._in_doubt, self._unsaved = (commit, models), False
        self._next = Commit(name=uuid4().hex, follows=commit.name)
        await self._confirm()

    async def _confirm(self) -> None:
        """Send the last commit, again if Redis failed before it could answer."""
        if self._in_doubt:
            if not await self._store.commit(self._number, self.progress, *self._in_doubt):
                raise Superseded
            self._in_doubt = None

    async def _finish(self) -> None:
        """Write the file that a commit has announced. After a crash, the same one is written."""
        await self._confirm()
        if self.progress.closing:
            rows = self._log.rows
            try:
                self._log.write(self.progress.clock)
                self._join.counts["logged"] += rows
            except OSError as error:
                logger.error("%d auctions are missing from the joined log: %s", rows, error)
                self._join.counts["not_logged"] += rows
            self.progress.closing, self.progress.logged = False, self.progress.clock
            await self._save()


def _tick(entry: Entry) -> int:
    return int(entry[0].partition(b"-")[0]) // 1000 + 1
