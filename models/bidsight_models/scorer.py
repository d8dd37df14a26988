"""From requests to scores. Python, the command line and HTTP all come through here."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, overload

import msgspec
import numpy as np
from scipy.special import logit

from bidsight_models.arrays import Floats, Ints
from bidsight_models.bidding import best_bid
from bidsight_models.bundle import Bundle
from bidsight_models.encoder import Encoder
from bidsight_models.errors import RequestError
from bidsight_models.graph import SUMMARY, Graph
from bidsight_models.market import Market
from bidsight_models.schema import ScoreRequest, ScoreResult, parse_requests

if TYPE_CHECKING:
    import polars as pl

Frame = TypeVar("Frame", bound="pl.DataFrame | Any")
Columns = dict[str, np.typing.NDArray[Any]]
"""Result fields by name. NaN stands for null, and a field that is null throughout is left out."""

_PRICES = ("price_mean", "price_std", "price_low", "price_high")
_NULLABLE = {"win_probability", "utility_at_bid", "best_bid", "expected_surplus"}
_ARRAY_FIELDS = ScoreResult.__struct_fields__[2:]


class Shifts(Protocol):
    """An online correction."""

    def shifts(self, ids: Ints) -> Floats:
        """`[rows, 2]`: what to add to the outcome's log-odds, and to the log price."""


class Terms(NamedTuple):
    """The auction's terms for each row: NaN where a row has none, None where no row has."""

    bid: Floats | None = None
    value: Floats | None = None
    floor: Floats | None = None
    max_bid: Floats | None = None
    first_price: Floats | None = None
    """1 or 0. By default, as in the bundle's log."""


class Prepared(NamedTuple):
    """Requests that have been checked and encoded, so that answering them can't fail."""

    requests: Sequence[ScoreRequest]
    values: list[list[Any]]
    ids: list[int]


class Answers(NamedTuple):
    """The results of a batch in order, and the arrays behind them."""

    results: list[ScoreResult]
    ids: Ints
    columns: Columns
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
    def score(self, requests: Frame, value: float | None = None) -> Frame: ...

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
        return list(map(msgspec.structs.asdict, self.answer([self.prepare(parsed)]).results))

    def prepare(self, requests: Sequence[ScoreRequest]) -> Prepared:
        """Encode requests, or raise `RequestError` for the first that can't be scored."""
        values: list[list[Any]] = []
        ids: list[int] = []
        for request in requests:
            try:
                if request.value is not None and request.auction is None and self.needs_auction:
                    raise RequestError(
                        'auction: must be "first" or "second" when `value` is given, because '
                        "the training log did not tell which kind its auctions were"
                    )
                picked = self.encoder.pick(request.features)
                ids += self.encoder.encode(picked)
            except RequestError as error:
                raise RequestError(f"requests[{len(values)}].{error}") from None
            values.append(picked)
        return Prepared(requests, values, ids)

    @property
    def needs_auction(self) -> bool:
        """Whether a request with a `value` must say which kind its auction is."""
        return self.manifest.auction is None and self.manifest.losses_known

    def answer(self, batch: Sequence[Prepared]) -> Answers:
        """Score all prepared requests in one run of the graph."""
        requests = [request for part in batch for request in part.requests]
        slots = self.encoder.slots
        flat = chain.from_iterable([part.ids for part in batch])
        ids = np.fromiter(flat, np.int32, len(requests) * slots).reshape(-1, slots)
        if not requests:
            return Answers([], ids, {}, None)
        shifts = self._shifts(ids)
        columns = self._columns(ids, self._terms(requests), shifts)
        fields = [_listed(columns, name) for name in _ARRAY_FIELDS]
        names = [request.id for request in requests]
        results = list(map(ScoreResult, names, repeat(self.debiased), *fields))
        return Answers(results, ids, columns, shifts)

    def columns(self, ids: Ints, terms: Terms = Terms()) -> Columns:  # noqa: B008
        """The result fields of encoded rows, but for `id`."""
        columns = self._columns(ids, terms, self._shifts(ids))
        return {"debiased": np.full(len(ids), self.debiased), **columns}

    def market(self, ids: Ints) -> Market:
        """The bundle's view of encoded rows, without the online correction."""
        return self._market(*self._run(ids))

    def _shifts(self, ids: Ints) -> Floats | None:
        correction = self.correction
        return None if correction is None else correction.shifts(ids)

    def _run(self, ids: Ints) -> tuple[Columns, Floats]:
        summary, scores = self._graph.run(ids)
        columns = dict(zip(SUMMARY, summary.T.astype(np.float64, order="C"), strict=True))
        if not self.debias:
            columns["utility"] = columns["utility_won"]
            columns["base_log_odds"] = logit(columns["utility_won"])
            columns["weight_negative"] = columns["weight_positive"] = np.ones(len(ids))
        return columns, scores

    def _market(self, columns: Columns, scores: Floats) -> Market:
        return Market(self._log_knots, scores, columns["base_log_odds"], self._kappa, self._bend)

    def _columns(self, ids: Ints, terms: Terms, shifts: Floats | None) -> Columns:
        columns, scores = self._run(ids)
        if shifts is not None:
            odds, price = np.exp(shifts.T, dtype=np.float64)
            utility = columns["utility"]
            columns["utility"] = utility * odds / (1 + utility * (odds - 1))
            # The log's evidence is about prices relative to the market, so it moves with them.
            for name in (*_PRICES, "bid_limit"):
                columns[name] *= price
        if terms.bid is not None or terms.value is not None or terms.floor is not None:
            market = self._market(columns, scores)
            self._apply(terms, market if shifts is None else market.shifted(*shifts.T), columns)
        columns["price_extrapolated"] = columns["price_high"] > columns.pop("bid_limit")
        columns["unknown_features"] = columns["unknown_features"].astype(np.int32)
        del columns["base_log_odds"]
        if not self.manifest.losses_known:
            del columns["support"]
        return columns

    def _apply(self, terms: Terms, market: Market, columns: Columns) -> None:
        """Fill in the fields that depend on the floor, the bid and the value."""
        floor = np.zeros(len(market.scores)) if terms.floor is None else np.fmax(terms.floor, 0)
        if terms.floor is not None and floor.any():
            for name, moment in zip(_PRICES, market.moments(floor), strict=False):
                columns[name] = np.where(floor > 0, moment, columns[name])
            for name in _PRICES[2:]:
                columns[name] = np.maximum(columns[name], floor)
        if terms.bid is not None:
            columns["utility_at_bid"] = market.outcome_below(terms.bid)
            if self.manifest.losses_known:
                columns["win_probability"] = market.win_probability(terms.bid, floor)
        if terms.value is not None and self.manifest.losses_known:
            ceiling = columns["bid_limit"]
            if terms.max_bid is not None:
                ceiling = np.fmin(ceiling, terms.max_bid)
            first_price = terms.first_price
            if first_price is None:
                first_price = np.full(len(floor), float(self.manifest.auction == "first"))
            bid, surplus = best_bid(market, 1000 * terms.value, floor, ceiling, first_price)
            null = 0 * terms.value
            columns["best_bid"], columns["expected_surplus"] = bid + null, surplus + null

    def _terms(self, requests: Sequence[ScoreRequest]) -> Terms:
        bid = _amounts([request.bid for request in requests])
        value = _amounts([request.value for request in requests])
        floor = _amounts([request.floor for request in requests])
        if value is None:
            return Terms(bid, None, floor)
        usual = self.manifest.auction
        first = [float((request.auction or usual) == "first") for request in requests]
        max_bid = _amounts([request.max_bid for request in requests])
        return Terms(bid, value, floor, max_bid, np.array(first))


def _amounts(amounts: list[float | None]) -> Floats | None:
    return None if amounts.count(None) == len(amounts) else np.array(amounts, dtype=np.float64)


def _listed(columns: Columns, name: str) -> Any:
    if name not in columns:
        return repeat(None)
    values = columns[name].tolist()
    return [None if value != value else value for value in values] if name in _NULLABLE else values
