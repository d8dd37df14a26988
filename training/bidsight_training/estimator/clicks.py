"""The outcome models: the plain one for wins, η(x), and the one that sets the price apart, s(x).

Both are a shrunk additive part plus shared interactions. Both read the market network's summaries.
Those were learned from lost auctions too, so they tell dear traffic from cheap where the wins hold
too few outcomes to learn each category. How far that moves the mean rate is the *feature gap*. It
is part of the correction, so η is moved back to the mean that the wins alone give. But a fall that
goes with a clear bias stays in η: the less often we win, the worse the users whom we do win.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from bidsight_models.arrays import Bools, Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.calibration import calibrate
from bidsight_training.estimator.crosses import Crosses, fit_with_cells
from bidsight_training.estimator.effects import Effects
from bidsight_training.estimator.evidence import MAX_ERROR, SLOPES, PriceTerm, weigh_evidence
from bidsight_training.estimator.interactions import InteractionNetwork, fit_interactions
from bidsight_training.estimator.loop import Run, predict
from bidsight_training.estimator.prices import LOCATION, LOG_BID, SUPPORT
from bidsight_training.findings import Bias, HeldOut
from bidsight_training.matrices import one_hot

_BY_FEATURE = [LOCATION, LOG_BID, SUPPORT]
"""The summaries in which each feature's share gets a slope of its own."""
_BEYOND_WINS = 20
"""How much a summary's prior narrows as all traffic leaves the range that the wins have."""


class Rows(NamedTuple):
    """Rows of the log, and the market network's summaries of them."""

    log: BidLog
    summaries: Floats


@dataclass(frozen=True)
class LinearPart:
    """log-odds = Σ table[ids] + summaries · slopes + intercept + gain · interactions(ids)"""

    table: Floats
    slopes: Floats
    intercept: float
    gain: float = 1.0

    def log_odds(self, rows: Rows) -> Floats:
        """Without the interactions."""
        summed: Floats = one_hot(rows.log) @ self.table + rows.summaries @ self.slopes
        return summed + self.intercept

    def rescaled(self, slope: float, shift: float) -> LinearPart:
        """The part whose log-odds are `slope` times these, plus `shift`."""
        intercept = slope * self.intercept + shift
        return LinearPart(slope * self.table, slope * self.slopes, intercept, slope * self.gain)


@dataclass(frozen=True)
class OutcomeModels:
    """The fitted η and s, and what was found on the way."""

    won: LinearPart
    base: LinearPart
    crosses: Crosses
    interactions: InteractionNetwork | None
    bias: Bias | None
    held_out: HeldOut


class _Regression(Effects):
    """`Effects` with slopes on the standardised summaries, and on each feature's share of them."""

    def __init__(self, basis: Basis, wins: Rows, traffic: Rows, shares: Floats) -> None:
        inside = traffic.summaries.clip(wins.summaries.min(axis=0), wins.summaries.max(axis=0))
        least = np.maximum(_BEYOND_WINS * np.abs(traffic.summaries - inside).mean(axis=0), 0.1)
        self._centre = wins.summaries.mean(axis=0)
        self._spread = np.maximum(wins.summaries.std(axis=0), least)
        hints = basis.by_feature((shares / self._spread)[:, _BY_FEATURE])
        super().__init__(basis, wins.log, self.standardised(wins), hints)

    def standardised(self, rows: Rows) -> Floats:
        scores: Floats = (rows.summaries - self._centre) / self._spread
        return scores

    def part(self, coefficients: Floats) -> LinearPart:
        table, slopes = self.unpack(coefficients)
        scaled = slopes[:-1] / self._spread
        return LinearPart(table, scaled, slopes[-1] - self._centre @ scaled)


class _MeanRate:
    """The log of a regression's mean rate over all traffic, as far as its slopes can move it."""

    def __init__(self, regression: _Regression, traffic: Rows, offset: Floats) -> None:
        self._regression, self._traffic, self._offset = regression, traffic, offset
        chance, weight = self._chance(regression.part(regression.coefficients)), traffic.log.weight
        pull = weight * chance * (1 - chance) / (weight @ chance)
        covariates = np.append(pull @ regression.standardised(traffic), pull.sum())
        self._step, self.error = regression.lever(pull @ one_hot(traffic.log), covariates)

    def of(self, part: LinearPart) -> float:
        return float(np.log(self._traffic.log.weight @ self._chance(part)))

    def moved(self, start: Floats, change: float) -> LinearPart:
        """These coefficients with `change` added to it. A step that goes too far is cut short."""
        part, step = self._regression.part, change * self._step
        target = self.of(part(start)) + change

        def beyond(share: float) -> float:
            return (self.of(part(start + share * step)) - target) * change

        return part(start + step * (brentq(beyond, 0, 1, xtol=0.01) if beyond(1) > 0 else 1))

    def _chance(self, part: LinearPart) -> Floats:
        chance: Floats = expit(part.log_odds(self._traffic) + self._offset)
        return chance


def fit_outcomes(
    wins: Rows,
    held: Bools,
    traffic: Rows,
    shares: Floats,
    term: PriceTerm | None,
    basis: Basis,
    run: Run,
    *,
    timed: bool,
) -> OutcomeModels:
    """Fit η and, given the price `term`, s. `timed` says that the `held` wins are the latest.

    `shares` holds each table row's share of the summaries. Where no bias is found, one model
    serves as both, so that debiasing changes nothing.
    """
    run.report("Outcomes on wins", 0)
    log = wins.log
    # Held-out wins judge a first fit. The additive part and the crosses then learn from them too.
    held = held if log.outcome[~held].any() else np.zeros_like(held)
    regression = _Regression(basis, wins, traffic, shares)
    cells = fit_with_cells(regression, basis, log, log.weight * ~held)
    interactions = fit_interactions(log, held, regression.log_odds(), basis, run)
    added = predict(interactions.log_odds, log.ids) if interactions else np.zeros(len(log))
    unseen = regression.log_odds() + added
    regression.fit(log.weight, added)
    crosses = Crosses.of(regression, cells)
    if len(cells):
        added += crosses.log_odds(log)
        regression = _Regression(basis, wins, traffic, shares)
        regression.fit(log.weight, added)
    held_out, shift = calibrate(log, held, unseen, regression.log_odds() + added, timed=timed)

    fitted = regression.coefficients.copy()
    won = base = regression.part(fitted)
    bias = None
    if term is not None:
        run.report("Outcomes given the price", 0)
        mean = _MeanRate(regression, traffic, crosses.log_odds(traffic.log))
        gap = mean.of(won) - mean.of(_without_summaries(basis, wins, added))
        estimate, covariance = regression.fit_term(log.weight, added, term, SLOPES)
        if covariance[0, 0] < MAX_ERROR**2:
            bias = weigh_evidence(estimate, covariance, term.gamma, gap, mean.error)
            won = base = mean.moved(fitted, min(bias.kept_gap, 0) - gap)
        if bias and bias.found:
            regression.fit(log.weight, added + term(bias.slopes)[0])
            base = mean.moved(regression.coefficients, bias.kept_gap - gap)
    won, base = (part.rescaled(held_out.slope, shift) for part in (won, base))
    return OutcomeModels(won, base, crosses, interactions, bias, held_out)


def _without_summaries(basis: Basis, wins: Rows, offset: Floats) -> LinearPart:
    effects = Effects(basis, wins.log, wins.summaries[:, :0])
    effects.fit(wins.log.weight, offset)
    table, (intercept,) = effects.unpack(effects.coefficients)
    return LinearPart(table, np.zeros(wins.summaries.shape[1]), intercept)
