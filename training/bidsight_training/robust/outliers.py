"""Which traffic sources are corrupted, by click fraud or by a broken price feed.

The rows are summed up for each source first, since weighting single rows would erase the clicks.
Three residuals are screened: the click rate and the price level, each against what the source's
other features predict, and how much its prices vary. Robust risk minimisation (paper I) then weighs
the sources, and takes its bound on the corrupted share from that screening.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.sparse import hstack
from scipy.special import expit, logit

from bidsight_models.arrays import Bools, Floats
from bidsight_models.errors import InputError
from bidsight_models.features import PADDING
from bidsight_models.spelling import fold
from bidsight_training.bidlog import BidLog
from bidsight_training.matrices import sparse_rows
from bidsight_training.robust.entropy import entropy_weights
from bidsight_training.robust.screening import OFFSETS, corruption_odds
from bidsight_training.robust.space import with_constant

_MIN_SOURCES = 5
_MIN_WINS = 10
_MIN_CLICKS = 10
_EFFECT_VARIANCE = 0.25
_STUCK = 0.01
"""Log prices that vary by less than this count as not varying."""


class Source(msgspec.Struct, frozen=True):
    """One source. Its ratios are to the typical source with the same features."""

    source: str
    weight: float
    """Near 0 for a corrupted source. The mean is 1."""
    finding: str | None
    """Why the source is more likely corrupted than not."""
    rows: int
    wins: int
    clicks: int
    click_ratio: float | None
    price_ratio: float | None


class Outliers(msgspec.Struct, frozen=True):
    """Every source, the most trusted first."""

    sources: list[Source]


class _Evidence(NamedTuple):
    """One residual of every source, as a ratio to the usual, and the odds of corruption."""

    ratio: Floats
    odds: Floats


def source_weights(log: BidLog, column: str) -> Floats:
    """For each row, its source's weight from 0 to 1, and exactly 0 for a corrupted source.

    The source is usually a feature too, so any weight at all would let a model learn its fraud.
    Without its rows, the model treats it as an ordinary source.
    """
    odds = np.sum([evidence.odds for evidence in _screen(log, column).values()], axis=0)
    weights = np.where(odds > 1, 0, _weights(odds))[log.extra[column].astype(np.int64)]
    if np.mean(weights[log.won] == 0) > 0.5:
        raise InputError(
            f"The values of {column!r} that look corrupted hold most of the wins, which is too "
            "much to leave out unasked. See `bidsight analyze outliers`, and filter the log."
        )
    return np.asarray(weights / weights.max())


def rank_sources(log: BidLog, column: str) -> Outliers:
    """Weigh the sources whose numbers are in `log.extra[column]`."""
    screened = _screen(log, column)
    odds = np.array([evidence.odds for evidence in screened.values()])
    total = odds.sum(axis=0)
    findings = np.where(total > 1, odds.argmax(axis=0), -1)
    source = np.asarray(log.extra[column], dtype=np.int64)
    counts = [
        np.bincount(source[rows], minlength=len(total)) for rows in (log.won, log.outcome > 0)
    ]
    sizes = np.bincount(source)
    columns = [
        (len(total) * _weights(total)).tolist(),
        [[*screened, None][index] for index in findings],
        *(count.tolist() for count in (sizes, *counts)),
        *(
            [None if np.isnan(ratio) else ratio for ratio in screened[name].ratio.tolist()]
            for name in ("click rate", "price level")
        ),
    ]
    sources = list(map(Source, log.labels[column], *columns))
    return Outliers([sources[index] for index in np.argsort(total)])


def _weights(odds: Floats) -> Floats:
    """Paper I's weights, with the surprise at a source being honest as its loss."""
    # The bound stays just above 0 so that the weights still rank the sources of a clean log.
    return entropy_weights(np.log1p(odds), max(float(np.sum(odds > 1)), 1e-6) / len(odds))


def _screen(log: BidLog, column: str) -> dict[str, _Evidence]:
    source = np.asarray(log.extra[column], dtype=np.int64)
    labelled = ~np.isnan(log.outcome)
    # A price at the floor is the seller's, and says nothing of the feed.
    priced = log.won & ~np.isnan(log.price) & ((log.price != log.floor) | (log.price == 0))
    judged = np.count_nonzero(np.bincount(source[log.won]) >= _MIN_WINS)
    if judged < _MIN_SOURCES:
        raise InputError(
            f"There is not enough data to compare sources: it takes {_MIN_SOURCES} values of "
            f"{column!r} with {_MIN_WINS} wins or more, and the log has {judged}."
        )
    labelled &= _MIN_CLICKS <= log.outcome[labelled].sum() < labelled.sum()
    priced &= np.count_nonzero(log.price[priced]) >= _MIN_WINS * _MIN_SOURCES
    if not labelled.any() and not priced.any():
        raise InputError(
            "There is not enough data to compare sources: the log has too few clicks, and too few "
            "market prices."
        )
    clicks = _Rows(log, column, labelled, log.outcome[labelled])
    prices = log.price[priced].astype(np.float64)
    if priced.any():
        prices[prices == 0] = np.exp(np.log(prices[prices > 0]).mean()) / 100
    log_prices = _Rows(log, column, priced, np.log(prices))
    return {
        "click rate": clicks.screen(_click_rates),
        "price level": log_prices.screen(_price_levels),
        "price spread": log_prices.screen(_price_spreads),
    }


class _Rows:
    """The rows that tell one quantity, with their sources numbered afresh."""

    def __init__(self, log: BidLog, column: str, rows: Bools, values: Floats) -> None:
        self.values = values
        self.sources = int(log.extra[column].max()) + 1
        self.present, self.source, self.sizes = np.unique(
            log.extra[column][rows].astype(np.int64), return_inverse=True, return_counts=True
        )
        self.members = sparse_rows(self.source[:, None], len(self.present))
        features = sparse_rows(log.ids[rows], log.encoder.rows)
        # A value that only a few sources have could take the blame for them.
        shared = ((self.members.T @ features) > 0).sum(axis=0) >= _MIN_SOURCES
        shared[PADDING] = False
        for feature, start in zip(log.encoder.features, log.encoder.offsets, strict=True):
            shared[start : start + feature.size] &= fold(feature.name) != fold(column)
        self.features = features[:, shared]

    def screen(self, measure: Callable[[_Rows, Bools], _Evidence]) -> _Evidence:
        """Measure every source, and again without the corrupted ones in the baseline."""
        ratio, odds = np.full(self.sources, np.nan), np.zeros(self.sources)
        if len(self.present) >= _MIN_SOURCES:
            evidence = measure(self, np.ones(len(self.source), dtype=bool))
            if (evidence.odds > 1).any():
                evidence = measure(self, evidence.odds[self.source] <= 1)
            ratio[self.present], odds[self.present] = evidence
        return _Evidence(ratio, odds)

    def mean(self, values: Floats) -> Floats:
        return np.asarray(self.members.T @ values / self.sizes)

    def variance(self, values: Floats) -> Floats:
        """Each source's variance, on which one wild value has a bounded effect."""
        return self.mean((values - self.mean(values)[self.source]).clip(-3, 3) ** 2)

    def baseline(self, trusted: Bools, *, binary: bool) -> Floats:
        """What the features predict for a typical source: a log-odds if `binary`, or else a mean.

        It is a ridge regression with a term for each source, which is left out of the prediction.
        """
        shared = with_constant(self.features)
        design = hstack([shared, self.members], format="csr")[trusted]
        y = self.values[trusted]
        variance = y.var() + _STUCK**2
        level = logit(np.clip(float(y.mean()), 1e-6, 1 - 1e-6)) if binary else y.mean()
        ridge = np.append(0, np.full(design.shape[1] - 1, 1 / _EFFECT_VARIANCE))
        scale = 1 / np.sqrt(design.sum(axis=0) * (variance if binary else 1) + ridge)

        def objective(steps: Floats) -> tuple[float, Floats]:
            theta = steps * scale
            fitted = level + design @ theta
            errors = (expit(fitted) if binary else fitted) - y
            loss = np.logaddexp(0, fitted).sum() - y @ fitted if binary else errors @ errors / 2
            return loss + ridge @ theta**2 / 2, (errors @ design + ridge * theta) * scale

        best = minimize(objective, 0 * scale, jac=True, method="L-BFGS-B", options={"ftol": 1e-7})
        return np.asarray(level + shared @ (best.x * scale)[: shared.shape[1]])


def _click_rates(rows: _Rows, trusted: Bools) -> _Evidence:
    """Too many clicks count against a source. Too few are a fact that a bidder should learn."""
    usual = rows.mean(expit(rows.baseline(trusted, binary=True)))
    rates = rows.mean(rows.values)
    log_odds = logit(usual)[:, None] + OFFSETS
    likelihoods = rows.sizes[:, None] * (rates[:, None] * log_odds - np.logaddexp(0, log_odds))
    return _Evidence(rates / usual, corruption_odds(likelihoods, rows.sizes, both_sides=False))


def _price_levels(rows: _Rows, trusted: Bools) -> _Evidence:
    residuals = rows.values - rows.baseline(trusted, binary=False)
    levels, variances = rows.mean(residuals), rows.variance(residuals)
    noise = np.maximum(variances, np.average(variances, weights=rows.sizes)) + _STUCK**2
    likelihoods = -0.5 * (rows.sizes / noise)[:, None] * (levels[:, None] - OFFSETS) ** 2
    return _Evidence(np.exp(levels), corruption_odds(likelihoods, rows.sizes, both_sides=True))


def _price_spreads(rows: _Rows, trusted: Bools) -> _Evidence:
    variances = rows.variance(rows.values) + _STUCK**2
    ratios = variances / np.median(variances[rows.source[trusted]])
    # Real prices are lumpy, so that a row tells less of their spread than a normal one would.
    freedom = (rows.sizes[:, None] - 1) / 4
    likelihoods = -freedom * (OFFSETS + ratios[:, None] * np.exp(-2 * OFFSETS) / 2)
    return _Evidence(np.sqrt(ratios), corruption_odds(likelihoods, rows.sizes, both_sides=True))
