"""The bid, win, price, outcome and time of each row: checked, counted and interpreted."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidsight_models import roles
from bidsight_models.arrays import Bools, Floats
from bidsight_models.durations import parse_duration
from bidsight_models.errors import InputError
from bidsight_models.reading import cells
from bidsight_models.reading.times import times
from bidsight_models.schema import Auction
from bidsight_models.tables import Batch
from bidsight_training.config import Config
from bidsight_training.intake.ticks import Ticks, find_ticks

Rows = dict[str, NDArray[Any]]

_SAME_PRICE = 5e-3
"""A payment may be the bid rounded, so prices this close to it count as equal."""
_ALL_PAY_THE_BID = 0.95
_MANY_PAY_THE_BID = 0.25
"""Too many to be ties: some of the auctions were first-price."""
_SPREADSHEET_DAYS = (36_526, 55_000)
_CHUNK = 2**18


def read_rows(batch: Batch, columns: dict[str, str], config: Config) -> Rows:
    """The batch's auctions as it logs them. A row that can't be right raises an error."""

    def column(role: str, read: Any, default: float = np.nan) -> Floats:
        values: Floats = np.full(batch.frame.height, default, np.float64)
        return read(batch, columns[role]) if role in columns else values

    def refuse(wrong: Bools, role: str, problem: str) -> None:
        batch.refuse(wrong, columns.get(role, role), problem)

    if "bid" not in columns:
        raise missing_column("bid", batch.source, batch.frame.columns)
    bid, won = column("bid", roles.amounts), column("won", cells.flags, 1)
    refuse(np.isnan(bid), "bid", "is no bid. Fill it in, or remove the rows with no bid.")
    refuse(np.isnan(won), "won", "does not say whether the bid won. Write 1 or 0.")
    lost = won == 0
    if "outcome" not in columns and not lost.all():
        raise missing_column("outcome", batch.source, batch.frame.columns)
    outcome, price = column("outcome", cells.flags), column("price", cells.numbers)
    problem = (
        "is an outcome on a lost bid, whose ad was never shown. Empty it, or mark the bid won."
    )
    refuse(lost & (outcome == 1), "outcome", problem)
    refuse(~lost & (price < 0), "price", "is negative on a win. Empty it if it is unknown.")
    weight = column("sample_weight", roles.amounts, 1)
    refuse(weight == 0, "sample_weight", "is no weight. Write one above 0, or remove the row.")
    first = column("auction", roles.first_price)
    if config.auction is not None:
        first = np.nan_to_num(first, nan=config.auction == "first")
    rows: Rows = {
        "bid": bid,
        "won": ~lost,
        "price": np.where(lost & (price <= 0), np.nan, price),
        "outcome": np.where(lost, np.nan, outcome),
        "floor": np.nan_to_num(column("floor", roles.amounts, 0)),
        "weight": np.nan_to_num(weight, nan=1),
        "time": column("timestamp", times),
        "first": first.astype(np.float16),
        "closed": np.full(len(bid), batch.closed),
        "id": np.zeros(len(bid), np.uint64),
    }
    if "id" in columns:
        ids = cells.as_text(cells.single(batch, columns["id"]))
        rows["id"] = ids.hash().set(ids.is_null(), 0).to_numpy()
    return rows


def missing_column(role: str, source: str, columns: list[str], remedy: str = "") -> InputError:
    return InputError(
        f"{source} has no {role!r} column; its columns are {', '.join(columns)[:400]}. Rename the "
        f'right one, or name it in a --config file under [columns], as {role} = "NAME".{remedy}'
    )


class Auctions:
    """What only the whole log tells: its kind of auction, and which outcomes are known.

    Creating this changes the rows in place. It goes through them in chunks, since they may be
    mapped from disk.
    """

    def __init__(self, rows: Rows, config: Config, source: str) -> None:
        self.rows = rows
        self.oddities: Counter[str] = Counter()
        self.doubts: list[str] = []
        self._source = source
        self._check_units()
        self.ticks = self._find_ticks()
        self.kind = self._settle_prices()
        self._settle_outcomes()
        self.open_windows = self._settle_times(config.attribution_window)
        self._count_oddities()

    def _chunks(self) -> Iterator[Rows]:
        for start in range(0, len(self.rows["bid"]), _CHUNK):
            yield {name: array[start : start + _CHUNK] for name, array in self.rows.items()}

    def _count(self, phrase: str, where: Bools) -> None:
        if count := int(where.sum()):
            self.oddities[phrase] += count

    def _check_units(self) -> None:
        """Refuse or doubt prices and floors that are out of all proportion to the winning bids."""
        counts = np.zeros(4)
        for rows in self._chunks():
            bid, price, floor = (rows[name][rows["won"]] for name in ("bid", "price", "floor"))
            far_under = (price > 0) & (price < bid / 100)
            counts += np.sum([price > 0, price > 2 * bid, far_under, floor > 2 * bid], axis=1)
        priced, dear, cheap, under_floor = counts
        remedy = "Give both as CPM, in one currency."
        if dear > priced / 2:
            raise InputError(
                f"{self._source}: on most wins the price is more than twice the bid. {remedy}"
            )
        if cheap > priced / 2:
            self.doubts.append(f"on most wins the price is under a hundredth of the bid. {remedy}")
        if under_floor > self.rows["won"].sum() / 2:
            self.doubts.append(f"on most wins the floor is more than twice the bid. {remedy}")

    def _find_ticks(self) -> Ticks | None:
        step = len(self.rows["bid"]) // _CHUNK + 1
        bid, won, price, floor = (self.rows[k][::step] for k in ("bid", "won", "price", "floor"))
        seen = won & (price > floor)
        return find_ticks(bid[seen], price[seen])

    def _settle_prices(self) -> Auction | None:
        """Take the payments of first-price wins out of the market prices."""
        # By the kind that the row states (second, first, none) and whether it paid its bid.
        wins, stated = np.zeros((3, 2)), np.zeros(3)
        for rows in self._chunks():
            kind = np.nan_to_num(rows["first"], nan=2).astype(int)
            telling = rows["won"] & (rows["price"] > 0) & (rows["bid"] > rows["floor"])
            wins += np.bincount((2 * kind + _pays_bid(rows))[telling], minlength=6).reshape(3, 2)
            stated += np.bincount(kind, minlength=3)
        share = wins[:, 1] / np.maximum(wins.sum(axis=1), 1)
        if self.ticks:
            share[0] = 0  # At second price, coarse ticks explain that many ties.
        if share.max() >= _MANY_PAY_THE_BID:
            self.ticks = None  # Payments of the bid hide who wins ties.
        for rows in self._chunks():
            kind = np.nan_to_num(rows["first"], nan=2).astype(int)
            paid = _pays_bid(rows) & (share[kind] >= _MANY_PAY_THE_BID)
            paid |= (share[kind] >= _ALL_PAY_THE_BID) & ~np.isnan(rows["price"])
            paid &= rows["won"]
            self._count("wins that paid their own bid (the market price is at most that)", paid)
            rows["price"][paid] = np.nan
        kinds: list[Auction | None] = ["second", "first", None]
        if share[2] >= _ALL_PAY_THE_BID:
            kinds[2] = "first"
        present = {kind for kind, count in zip(kinds, stated, strict=True) if count}
        return present.pop() if len(present) == 1 else None

    def _settle_outcomes(self) -> None:
        """An empty outcome on a win is unknown, unless the log marks only the outcomes."""
        writes_zeros = any((rows["outcome"] == 0).any() for rows in self._chunks())
        for rows in self._chunks():
            empty = rows["won"] & np.isnan(rows["outcome"])
            if writes_zeros:
                self._count("wins with an empty outcome (left out of the click models)", empty)
            else:
                self._count("wins with an empty outcome (taken as 0: the log has no 0s)", empty)
                rows["outcome"][empty] = 0

    def _settle_times(self, window: str) -> int:
        """Forget the outcomes of wins whose window was open at the cut, and count those wins."""
        seconds = parse_duration(window)
        first, cut = np.fmin.reduce(self.rows["time"]), np.fmax.reduce(self.rows["time"])
        if np.isnan(cut):
            del self.rows["time"]
            return 0
        if first > _SPREADSHEET_DAYS[0] and cut < _SPREADSHEET_DAYS[1]:
            raise InputError(
                f"{self._source}: timestamps such as {first:g} may be a spreadsheet's days or "
                "seconds. Write them as 2024-01-31T09:30:00Z or as Unix seconds."
            )
        phrase = (
            f"wins in the last {window}, whose outcome may yet come (left out of the click models)"
        )
        for rows in self._chunks():
            untimed = np.isnan(rows["time"])
            still_open = rows["won"] & ~rows["closed"] & (rows["time"] + seconds > cut)
            self._count("rows with no timestamp (taken as the oldest)", untimed)
            self._count(phrase, still_open)
            rows["time"][untimed] = first
            rows["outcome"][still_open] = np.nan
        return self.oddities[phrase]

    def _count_oddities(self) -> None:
        for rows in self._chunks():
            bid, won, price, floor = rows["bid"], rows["won"], rows["price"], rows["floor"]
            for phrase, where in {
                "prices of 0 (a bound on the top rival bid)": price == 0,
                "prices under the floor (a bound on the top rival bid)": (price > 0)
                & (price < floor),
                "prices at the floor (a bound on the top rival bid)": (price > 0)
                & (price == floor),
                "ties of price and bid (`won` decides)": price == bid,
                "bids under the floor (they say nothing about rivals)": bid < floor,
                "wins priced above their bid (kept)": won & (price > bid),
                "losses priced under their bid (kept)": ~won & (price < bid),
                "bids of 0 (kept)": bid == 0,
            }.items():
                self._count(phrase, where)
        ids = self.rows["id"]
        ids.sort()
        self._count("rows that repeat an earlier id (kept)", (ids[1:] == ids[:-1]) & (ids[1:] > 0))


def _pays_bid(rows: Rows) -> Bools:
    return np.isclose(rows["price"], rows["bid"], rtol=_SAME_PRICE, atol=0)
