"""From requests to scores. Python, the command line and HTTP all come through here."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, gt
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

import msgspec
import numpy as np
from scipy.special import expit, logit

from bidsight_models.arrays import Floats, Ints
from bidsight_models.bidding import best_bid
from bidsight_models.bundle import Bundle
from bidsight_models.encoder import Encoder
from bidsight_models.errors import RequestError
from bidsight_models.graph import SUMMARY, Graph
from bidsight_models.market import Market, win_chance
from bidsight_models.schema import ScoreRequest, ScoreResult, parse_requests

if TYPE_CHECKING:
    import polars as pl

Columns = dict[str, np.typing.NDArray[Any]]
"""Result fields by name. NaN stands for null, and a field that is null throughout is left out."""

_PRICES = ("price_mean", "price_std", "price_low", "price_high")
_ASKED = ("win_probability", "utility_at_bid", "best_bid", "expected_surplus")
_TERMS = attrgetter("bid", "value", "floor", "max_bid", "auction")
_ROW = {name: row for row, name in enumerate(SUMMARY)}
"""Each NumPy call costs as much as decoding a request, so the summary is kept as one table."""
# The log's evidence is about prices relative to the market, so its limit moves with them.
_MOVES = np.array([[0.0, name in (*_PRICES, "bid_limit")] for name in SUMMARY])
"""What the two shifts add to the logarithm of each row of the table."""


class Shifts(Protocol):
    """An online correction."""

    def shifts(self, ids: Ints) -> Floats:
        """Float64 `[rows, 2]`: what to add to the outcome's log-odds, and to the log price."""


class Terms(NamedTuple):
    """The auction's terms for each row: NaN where a row has none, None where no row has."""

    bid: Floats | None = None
    value: Floats | None = None
    floor: Floats | None = None
    max_bid: Floats | None = None
    first_price: Floats | None = None
    """1 or 0. By default, as in the bundle's log."""


class Answers(msgspec.Struct, gc=False):
    """The results of a batch in order, and the arrays behind them."""

    results: list[ScoreResult]
    values: list[Sequence[Any]]
    """The raw values of the model's features."""
    ids: Ints
    table: Floats
    """A row for each name in `SUMMARY`, and a column for each result."""
    shifts: Floats | None


class Scorer:
    """Scores requests with a bundle. With `debias=False` it answers as the plain model would."""

    def __init__(self, bundle: Bundle | str | os.PathLike[str], *, debias: bool = True) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.read(bundle)
        self.manifest = self.bundle.manifest
        self.version = self.manifest.version
        self.encoder = Encoder(self.bundle.features)
        self.debias = debias
        self.debiased = debias and self.manifest.debiased
        self.correction: Shifts | None = None
        self._graph = Graph(self.bundle.graph)
        self._log_knots = np.log(self.manifest.price_knots)
        self._kappa = self.manifest.kappa if debias else 0.0
        self._bend = np.array(self.manifest.bend) if debias and self.manifest.bend else None

    @overload
    def score(
        self, requests: Sequence[Mapping[str, Any]], value: float | None = None
    ) -> list[dict[str, Any]]: ...

    @overload
    def score[Frame: pl.DataFrame | Any](
        self, requests: Frame, value: float | None = None
    ) -> Frame: ...

    def score(self, requests: Any, value: float | None = None) -> Any:
        """Result dicts for a list of request dicts, or a frame for a Polars or pandas frame.

        `value` is the worth of one outcome for the rows that have none of their own.
        """
        if hasattr(requests, "columns"):
            from bidsight_models.frames import score_frame

            return score_frame(self, requests, value)
        parsed = parse_requests(requests)
        if value is not None:
            (default,) = parse_requests([{"features": {}, "value": value}])
            for request in parsed:
                request.value = default.value if request.value is None else request.value
        return list(map(msgspec.structs.asdict, self.answer(parsed).results))

    @property
    def needs_auction(self) -> bool:
        """Whether a request with a `value` must say which kind its auction is."""
        return self.manifest.auction is None and self.manifest.losses_known

    def answer(self, requests: Sequence[ScoreRequest]) -> Answers:
        """Score requests in one run of the graph, or raise `RequestError` for a bad one."""
        values = self.encoder.pick_all([request.features for request in requests])
        ids = self.encoder.encode_all(values)
        if not requests:
            return Answers([], values, ids, np.empty((len(SUMMARY), 0)), None)
        table, asked, shifts = self._evaluate(ids, self._terms(requests))
        # The table begins with ScoreResult's numbers, in their order.
        *estimates, support, limit, unknown, _ = table.tolist()
        results = map(
            ScoreResult,
            [request.id for request in requests],
            repeat(self.debiased),
            map(int, unknown),
            map(gt, estimates[_ROW["price_high"]], limit),
            *estimates,
            support if self.manifest.losses_known else repeat(None),
            *([_listed(asked.get(name)) for name in _ASKED] if asked else ()),
        )
        return Answers(list(results), values, ids, table, shifts)

    def columns(self, ids: Ints, terms: Terms | None = None) -> Columns:
        """The result fields of encoded rows, but for `id`."""
        table, asked, _ = self._evaluate(ids, terms)
        columns: Columns = dict(zip(SUMMARY, table, strict=True))
        columns["price_extrapolated"] = columns["price_high"] > columns.pop("bid_limit")
        columns["unknown_features"] = columns["unknown_features"].astype(np.int32)
        del columns["base_log_odds"]
        if not self.manifest.losses_known:
            del columns["support"]
        return {"debiased": np.full(len(ids), self.debiased), **columns, **asked}

    def market(self, ids: Ints) -> Market:
        """The bundle's view of encoded rows, without the online correction."""
        return self._market(*self._run(ids))

    def bid_limit(self, ids: Ints) -> Floats:
        """The highest bid that the log has evidence for, without the online correction."""
        limit: Floats = self._run(ids)[0][_ROW["bid_limit"]]
        return limit

    def _run(self, ids: Ints) -> tuple[Floats, Floats]:
        summary, scores = self._graph.run(ids)
        table = summary.T.astype(np.float64, order="C")
        if not self.debias:
            table[_ROW["utility"]] = plain = table[_ROW["utility_won"]]
            table[_ROW["base_log_odds"]] = logit(plain)
            table[_ROW["weight_negative"]] = table[_ROW["weight_positive"]] = 1
        return table, scores

    def _market(self, table: Floats, scores: Floats) -> Market:
        base_log_odds, edge = table[_ROW["base_log_odds"]], self.manifest.tie_edge
        return Market(self._log_knots, scores, base_log_odds, self._kappa, self._bend, 0.0, edge)

    def _evaluate(self, ids: Ints, terms: Terms | None) -> tuple[Floats, Columns, Floats | None]:
        """The corrected table, the fields that the terms ask for, and the correction's shifts."""
        table, scores = self._run(ids)
        correction = self.correction
        shifts = None if correction is None else correction.shifts(ids)
        if shifts is not None:
            utility = table[_ROW["utility"]]
            expit(logit(utility) + shifts[:, 0], out=utility)
            table *= np.exp(_MOVES.dot(shifts.T))
        if terms is None:
            return table, {}, shifts
        market = self._market(table, scores)
        if shifts is not None:
            market = market.shifted(shifts[:, 0], shifts[:, 1])
        return table, self._apply(terms, market, table), shifts

    def _apply(self, terms: Terms, market: Market, table: Floats) -> Columns:
        """Raise the table's prices to the floor, and give the fields for the bid and the value."""
        columns: Columns = {}
        floor = None if terms.floor is None else np.fmax(terms.floor, 0)
        if floor is not None:
            prices = table[_ROW["price_mean"] : _ROW["price_high"] + 1]
            np.copyto(prices[:2], market.moments(floor), where=floor > 0)
            np.maximum(prices[2:], floor, out=prices[2:])
        if terms.bid is not None:
            score = market.normal_score(market.reach(terms.bid))
            columns["utility_at_bid"] = market.outcome_below_score(score)
            if self.manifest.losses_known:
                columns["win_probability"] = win_chance(score, terms.bid, floor)
        if terms.value is not None and self.manifest.losses_known:
            ceiling = table[_ROW["bid_limit"]]
            if terms.max_bid is not None:
                ceiling = np.fmin(ceiling, terms.max_bid)
            first_price = terms.first_price
            if first_price is None and self.manifest.auction == "first":
                first_price = np.ones(len(ceiling))
            worth, tolerance = 1000 * terms.value, self.manifest.bid_tolerance
            found = best_bid(market, worth, floor, ceiling, first_price, tolerance)
            columns["best_bid"], columns["expected_surplus"] = found
        return columns

    def _terms(self, requests: Sequence[ScoreRequest]) -> Terms | None:
        for request in requests:
            if request.bid is not None or request.value is not None or request.floor:
                break
        else:
            return None
        bids, values, floors, caps, auctions = zip(*map(_TERMS, requests), strict=True)
        if self.needs_auction:
            _check_auctions(requests)
        first_price = None
        if self.manifest.auction == "first" or "first" in auctions:
            usual = self.manifest.auction
            first_price = np.array([(auction or usual) == "first" for auction in auctions], float)
        floor = _amounts(floors) if any(floors) else None
        return Terms(_amounts(bids), _amounts(values), floor, _amounts(caps), first_price)


def _check_auctions(requests: Sequence[ScoreRequest]) -> None:
    for row, request in enumerate(requests):
        if request.value is not None and request.auction is None:
            raise RequestError(
                f'requests[{row}].auction: must be "first" or "second" when `value` is given, '
                "because the training log did not tell which kind its auctions were"
            )


def _amounts(amounts: Sequence[float | None]) -> Floats | None:
    return None if amounts.count(None) == len(amounts) else np.array(amounts, dtype=np.float64)


def _listed(column: Floats | None) -> Iterable[float | None]:
    if column is None:
        return repeat(None)
    return [None if value != value else value for value in column.tolist()]
