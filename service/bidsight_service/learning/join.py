"""The join of decisions and events. It knows no clock but the stream's.

Time moves in ticks of one second: `absorb` takes in what a tick's entries say, and `settle` gives
out what became certain in it. So the same stream always gives the same result, whether it is read
as it comes, a day later, or for the second time after a crash.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_service.learning.entries import Decision, Layout, Unpacked, hash_ids, read_decisions
from bidsight_service.learning.events import OUTBID, Event
from bidsight_service.learning.table import Table
from bidsight_service.learning.waits import Waits

BID, LOSS, WIN, OUTCOME, NOT_OUTBID, PRICED, CLOSED, FILED = (1 << bit for bit in range(8))
CLOCK_SKEW = 60
"""Seconds by which a timestamp may lie before its decision, or after its own arrival."""

_TYPES = {"bid": BID, "loss": LOSS, "win": WIN, "outcome": OUTCOME}
_PRICES = ("price", "paid", "min_to_win")
_BLANK: dict[str, np.generic] = {
    "born": np.float64(np.inf),  # When the id was first mentioned, as a rule by its decision.
    "heard": np.float64(np.inf),  # When its first bid, win or loss came.
    "deadline": np.float64(np.inf),  # The end of the attribution window.
    "clicked": np.float64(np.inf),
    **dict.fromkeys(("bid", *_PRICES), np.float64(np.nan)),
    "source": np.int64(-1),  # The decision's place: its entry's number << 32 | its line.
    "log_price": np.float32(np.nan),  # The price correction at the time, kept for the learner.
    "flags": np.uint8(0),
}


class Settled(NamedTuple):
    """The rows of which something became certain in one tick, oldest first."""

    priced: Ints
    """Won or lost. Both wait equally long, or the losses' delay would look like a price move."""
    closed: Ints
    """Wins whose attribution window has closed."""
    filed: Ints
    """Losses that are as old as those wins, and so belong beside them in the joined log."""
    late: Floats
    """For each outcome that missed its window, the time of its decision."""


class Timetable:
    """Rows by the tick at which they are due."""

    def __init__(self) -> None:
        self._ticks: defaultdict[int, list[Ints]] = defaultdict(list)
        self.size = 0

    def add(self, rows: Ints, times: Floats, earliest: int) -> None:
        ticks = np.maximum(np.ceil(times), earliest)
        for tick in np.unique(ticks):
            self._ticks[int(tick)].append(rows[ticks == tick])
        self.size += len(rows)

    def pop(self, tick: int) -> Ints:
        rows = np.sort(np.concatenate(self._ticks.pop(tick, [np.empty(0, np.int64)])))
        self.size -= len(rows)
        return rows

    def __contains__(self, tick: int) -> bool:
        return tick in self._ticks


class Join:
    """Everything that is known of the recent auctions."""

    def __init__(self, waits: Waits, capacity: int) -> None:
        self.waits = waits
        self.clock = 0
        """The last tick that was settled."""
        self.counts: Counter[str] = Counter()
        self.table = Table(_BLANK, capacity)
        self.entries = 0
        """How many entries of decisions were ever absorbed."""
        self._payloads: dict[int, bytes] = {}
        self._stages = {PRICED: Timetable(), CLOSED: Timetable(), FILED: Timetable()}
        self._strays = Timetable()
        self._late = Timetable()

    @property
    def open_wins(self) -> int:
        return self._stages[CLOSED].size

    def absorb(self, entries: Sequence[tuple[float, Unpacked]]) -> None:
        """Take in entries of the tick after `clock`, each with its time."""
        events = [event for _, entry in entries for event in entry.events]
        keys = [*(entry.keys for _, entry in entries), hash_ids([event.id for event in events])]
        times = [time for time, _ in entries]
        decided = np.repeat(times, [len(entry.keys) for _, entry in entries])
        arrived = np.repeat(times, [len(entry.events) for _, entry in entries])
        sources = [np.empty(0, np.int64)]
        for _, entry in entries:
            if len(entry.keys) and entry.packed:
                self._payloads[self.entries] = entry.packed.payload
                sources.append((self.entries << 32) + np.arange(len(entry.keys)))
                self.entries += 1

        end = self.table.end
        mentioned = np.concatenate([decided, arrived])
        order = mentioned.argsort(kind="stable")
        rows = np.empty(len(order), np.int64)
        rows[order] = self.table.rows_for(np.concatenate(keys)[order])
        new = order[rows[order] >= end]
        new = new[_firsts(rows[new])]
        self.table.set("born", rows[new], mentioned[new])
        if events:
            self._hear(events, rows[len(decided) :], arrived)
        self._decide(rows[: len(decided)], decided, np.concatenate(sources))

    def settle(self, until: int) -> Settled | None:
        """Move the clock to the next tick at which anything is due, but no further than `until`."""
        timetables = (*self._stages.values(), self._strays, self._late)
        ticks = range(self.clock + 1, until + 1) if any(t.size for t in timetables) else ()
        tick = next((tick for tick in ticks if any(tick in t for t in timetables)), None)
        if tick is None:
            self.clock = max(self.clock, until)
            return None
        self.clock = tick
        self._count("unknown_id", self.table.get("source", self._strays.pop(tick)) < 0)
        priced, closed, filed = (self._pop(stage) for stage in self._stages)
        priced = priced[self._has(priced, WIN) | ~self._has(priced, NOT_OUTBID)]
        filed = filed[~self._has(filed, WIN | NOT_OUTBID)]
        self._count("expired_bid", ~self._has(priced, WIN | LOSS))
        missed = closed[self.table.get("clicked", closed) > self.table.get("deadline", closed)]
        late = np.concatenate([missed[self._has(missed, OUTCOME)], self._late.pop(tick)])
        self.counts["late_outcome"] += len(late)
        return Settled(priced, closed, filed, self.table.get("born", late))

    def decisions(self, rows: Ints) -> list[tuple[Layout, list[Decision]]]:
        """The decisions of rows that are in the order of their `source`, entry by entry."""
        sources = self.table.get("source", rows)
        parts = np.split(sources, np.flatnonzero(np.diff(sources >> 32)) + 1)
        return [
            read_decisions(self._payloads[int(part[0] >> 32)], (part & 0xFFFFFFFF).tolist())
            for part in parts
        ]

    def forget(self, rows: int, entries: int) -> None:
        """Drop all that came before the table had this many rows and the join this many entries."""
        old = np.arange(self.table.first, rows)
        old = old[self._has(old, OUTCOME) & ~self._has(old, WIN)]
        self._count("outcome_without_win", self.table.get("source", old) >= 0)
        self.table.first = rows
        for number in range(self.entries - len(self._payloads), entries):
            del self._payloads[number]

    def _hear(self, events: Sequence[Event], rows: Ints, arrived: Floats) -> None:
        waits, table = self.waits, self.table
        types = np.fromiter([_TYPES[event.type] for event in events], np.uint8, len(events))
        born = table.get("born", rows)
        too_old = arrived > born + np.where(types == OUTCOME, waits.horizon, waits.patience)
        too_old &= (types != OUTCOME) | self._has(rows, CLOSED) | ~self._has(rows, WIN)
        self._count("too_old", too_old)

        fresh = {}
        for name, flag in _TYPES.items():
            sent = np.flatnonzero((types == flag) & ~too_old)
            first = sent[_firsts(rows[sent])]
            fresh[flag] = first = first[~self._has(rows[first], flag)]
            self._mark(rows[first], flag)
            self.counts["duplicate"] += len(sent) - len(first)
            self.counts[name] += len(first)
        taken = np.sort(np.concatenate(list(fresh.values())))
        strays = taken[table.get("source", rows[taken]) < 0]
        self._strays.add(rows[strays], arrived[strays] + waits.grace, self.clock + 1)

        new = taken[(types[taken] != OUTCOME) & np.isinf(table.get("heard", rows[taken]))]
        new = new[_firsts(rows[new])]
        table.set("heard", rows[new], arrived[new])
        due = np.maximum(born[new] + waits.expiry, arrived[new] + waits.grace)
        self._schedule(PRICED, rows[new], due)
        certain = np.where(types[new] == LOSS, arrived[new], due)
        self._schedule(FILED, rows[new], np.maximum(born[new] + waits.window, certain))

        def part(flag: int) -> tuple[list[Event], Ints, Floats]:
            places = fresh[flag]
            return [events[i] for i in places.tolist()], rows[places], arrived[places]

        self._note_bids(*part(BID)[:2])
        self._note_losses(*part(LOSS)[:2])
        self._note_wins(*part(WIN))
        self._note_outcomes(*part(OUTCOME))

    def _note_bids(self, events: list[Event], rows: Ints) -> None:
        known = self.table.get("bid", rows)
        self.table.set("bid", rows, np.where(np.isnan(known), _column(events, "bid"), known))

    def _note_losses(self, events: list[Event], rows: Ints) -> None:
        self._note_bids(events, rows)
        lost = ~self._has(rows, WIN)
        self._count("loss_after_win", ~lost)
        for name in ("price", "min_to_win"):
            self.table.set(name, rows[lost], _column(events, name)[lost])
        other = lost & np.array([event.loss_code not in (None, OUTBID) for event in events], bool)
        self._mark(rows[other], NOT_OUTBID)
        self._count("not_outbid", other)

    def _note_wins(self, events: list[Event], rows: Ints, arrived: Floats) -> None:
        bid = _column(events, "bid")
        self.table.set("bid", rows, np.where(np.isnan(bid), self.table.get("bid", rows), bid))
        for name in _PRICES:
            self.table.set(name, rows, _column(events, name))
        self.table.set("deadline", rows, self._happened(events, rows, arrived) + self.waits.window)
        # However old a win says it is, its outcome may be as delayed as it was.
        self._schedule(CLOSED, rows, arrived + self.waits.window)
        self._count("win_after_expiry", self._has(rows, PRICED))

    def _note_outcomes(self, events: list[Event], rows: Ints, arrived: Floats) -> None:
        self.table.set("clicked", rows, self._happened(events, rows, arrived))
        late = self._has(rows, CLOSED) & (self.table.get("source", rows) >= 0)
        self._late.add(rows[late], arrived[late], self.clock + 1)

    def _happened(self, events: list[Event], rows: Ints, arrived: Floats) -> Floats:
        """Each event's timestamp if it can be true, or else its time of arrival."""
        stamps = np.array([_seconds(event.timestamp) for event in events], np.float64)
        earliest = self.table.get("born", rows) - CLOCK_SKEW
        plausible = (stamps >= earliest) & (stamps <= arrived + CLOCK_SKEW)
        self._count("bad_timestamp", ~plausible & ~np.isnan(stamps))
        return np.where(plausible, stamps, arrived)

    def _decide(self, rows: Ints, times: Floats, sources: Ints) -> None:
        table = self.table
        first = _firsts(rows)
        first = first[table.get("source", rows[first]) < 0]
        self.counts["decision"] += len(first)
        self.counts["rescored"] += len(rows) - len(first)
        # The bidder acted on the last score that it had before it bid.
        valid = times <= table.get("heard", rows)
        valid[first] = True
        valid &= times <= table.get("born", rows) + self.waits.patience
        last = np.flatnonzero(valid)[::-1]
        last = last[_firsts(rows[last])]
        table.set("source", rows[last], sources[last])

        overtaken = first[valid[first] & self._has(rows[first], PRICED | CLOSED | FILED)]
        for stage in self._stages:
            again = overtaken[self._has(rows[overtaken], stage)]
            self._schedule(stage, rows[again], times[again])

    def _schedule(self, stage: int, rows: Ints, times: Floats) -> None:
        self._stages[stage].add(rows, times, self.clock + 1)

    def _pop(self, stage: int) -> Ints:
        """The rows due now that have a decision. The others are due again when theirs comes."""
        rows = self._stages[stage].pop(self.clock)
        self._mark(rows, stage)
        return rows[self.table.get("source", rows) >= 0]

    def _has(self, rows: Ints, flags: int) -> Bools:
        has: Bools = self.table.get("flags", rows) & flags != 0
        return has

    def _mark(self, rows: Ints, flag: int) -> None:
        self.table.set("flags", rows, self.table.get("flags", rows) | flag)

    def _count(self, reason: str, cases: Bools) -> None:
        self.counts[reason] += int(cases.sum())


def _firsts(rows: Ints) -> Ints:
    """Where each distinct row comes first."""
    return np.unique(rows, return_index=True)[1]


def _column(events: list[Event], name: str) -> NDArray[Any]:
    return np.array([getattr(event, name) for event in events], np.float64)


def _seconds(stamp: float | datetime | None) -> float | None:
    if isinstance(stamp, datetime):
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()
    return stamp
