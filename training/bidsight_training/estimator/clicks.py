"""The outcome models: the plain one for wins, η(x), and the one that sets the price apart, s(x).

Both are a shrunk additive part plus a shared network for interactions. s also reads the market
network's summaries. Those were learned from lost auctions too, so they tell dear traffic from cheap
where the wins hold too few outcomes to learn each category.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.calibration import calibrate
from bidsight_training.estimator.crosses import cross_columns, find_crosses
from bidsight_training.estimator.effects import Effects
from bidsight_training.estimator.evidence import MAX_ERROR, SLOPES, PriceTerm, weigh_evidence
from bidsight_training.estimator.interactions import InteractionNetwork, fit_interactions
from bidsight_training.estimator.loop import Run, predict
from bidsight_training.estimator.prices import SUMMARIES
from bidsight_training.findings import Bias, HeldOut

_CROSS_UNIT = 1 / 3
"""A cross stood out, so its prior is three times as wide as that of a summary."""
_CROSS_ROUNDS = 3
_BEYOND_WINS = 20
"""How much a covariate's prior narrows as all traffic leaves the range that the wins have."""


class Rows(NamedTuple):
    """Rows of the log, and their covariates: the market network's summaries, then any crosses."""

    log: BidLog
    covariates: Floats

    def crossed(self, crosses: Ints) -> "Rows":
        """The rows with a covariate for each of these crosses."""
        columns = cross_columns(self.log.ids, crosses)
        return Rows(self.log, np.hstack([self.covariates[:, :SUMMARIES], columns]))


@dataclass(frozen=True)
class LinearPart:
    """log-odds = Σ table[ids] + covariates · slopes + intercept + gain · interactions(ids)"""

    table: Floats
    slopes: Floats
    intercept: float
    gain: float = 1.0

    def log_odds(self, rows: Rows) -> Floats:
        """Without the interactions."""
        summed: Floats = self.table[rows.log.ids].sum(axis=1)
        return summed + rows.covariates @ self.slopes + self.intercept

    def rescaled(self, slope: float, shift: float) -> "LinearPart":
        """The part whose log-odds are `slope` times these, plus `shift`."""
        intercept = slope * self.intercept + shift
        return LinearPart(slope * self.table, slope * self.slopes, intercept, slope * self.gain)


@dataclass(frozen=True)
class OutcomeModels:
    """The fitted η and s, and what was found on the way."""

    won: LinearPart
    base: LinearPart
    crosses: Ints
    interactions: InteractionNetwork | None
    bias: Bias | None
    held_out: HeldOut


class _Regression(Effects):
    """`Effects` with slopes on the standardised covariates."""

    def __init__(self, basis: Basis, wins: Rows, least: Floats | float = 0.1) -> None:
        self.centre = wins.covariates.mean(axis=0)
        self.spread = np.full(len(self.centre), _CROSS_UNIT)
        self.spread[:SUMMARIES] = np.maximum(wins.covariates[:, :SUMMARIES].std(axis=0), least)
        super().__init__(basis, wins.log, (wins.covariates - self.centre) / self.spread)

    def part(self) -> LinearPart:
        slopes = self.slopes[:-1] / self.spread
        return LinearPart(self.table, slopes, self.slopes[-1] - self.centre @ slopes)


def fit_outcomes(
    wins: Rows,
    held: Bools,
    traffic: Rows,
    term: PriceTerm | None,
    basis: Basis,
    run: Run,
    *,
    timed: bool,
) -> OutcomeModels:
    """Fit η and, given the price `term`, s. `timed` says that the `held` wins are the latest.

    Where no bias is found, one model serves as both, so that debiasing changes nothing.
    """
    run.report("Outcomes on wins", 0)
    log = wins.log
    # Held-out wins judge a first fit. The additive part then learns from them too.
    held = held if log.outcome[~held].any() else np.zeros_like(held)
    inside = traffic.covariates.clip(wins.covariates.min(axis=0), wins.covariates.max(axis=0))
    least = np.maximum(_BEYOND_WINS * np.abs(traffic.covariates - inside).mean(axis=0), 0.1)
    regression, crosses = _fit_with_crosses(basis, wins, log.weight * ~held, least)
    wins, traffic = wins.crossed(crosses), traffic.crossed(crosses)
    interactions = fit_interactions(log, held, regression.log_odds(), basis, run)
    added = predict(interactions.log_odds, log.ids) if interactions else np.zeros(len(log))
    unseen = regression.log_odds() + added
    regression.fit(log.weight, added, tune=True)
    held_out, shift = calibrate(log, held, unseen, regression.log_odds() + added, timed=timed)

    won = base = regression.part()
    bias = None
    if term is not None:
        run.report("Outcomes given the price", 0)
        crossed = np.arange(SUMMARIES + len(crosses)) >= SUMMARIES
        plain = _Regression(basis, Rows(log, wins.covariates * crossed))
        plain.fit(log.weight, added, tune=True)
        gap, direction = _feature_gap(regression, plain.part(), wins, traffic)
        gap_error = regression.slope_error(direction)
        estimate, covariance = regression.fit_term(log.weight, added, term, SLOPES)
        if covariance[0, 0] < MAX_ERROR**2:
            bias = weigh_evidence(estimate, covariance, term.gamma, gap, gap_error)
            regression.fit(log.weight, added + term(bias.slopes)[0], tune=True)
            _move_mean(regression, direction, bias.kept_gap - gap, traffic)
            base = regression.part()
            won = plain.part() if bias.found else base
    won, base = (part.rescaled(held_out.slope, shift) for part in (won, base))
    return OutcomeModels(won, base, crosses, interactions, bias, held_out)


def _fit_with_crosses(
    basis: Basis, wins: Rows, weight: Floats, least: Floats
) -> tuple[_Regression, Ints]:
    """Fit, add the crosses that the fit misses, and repeat."""
    crosses = np.zeros((0, 2), np.intp)
    for rounds_left in reversed(range(_CROSS_ROUNDS)):
        regression = _Regression(basis, wins.crossed(crosses), least)
        regression.fit(weight, tune=True)
        if not rounds_left:
            break
        found = find_crosses(wins.log, weight, regression.log_odds(), len(crosses))
        if not len(found):
            break
        crosses = np.vstack([crosses, found])
    return regression, crosses


def _move_mean(regression: _Regression, direction: Floats, change: float, traffic: Rows) -> None:
    """Add `change` to the log of the mean rate. A step that goes too far is taken back in part."""

    def log_mean() -> float:
        return float(np.log(traffic.log.weight @ expit(regression.part().log_odds(traffic))))

    before = log_mean()
    regression.nudge(direction, change)
    if abs(moved := log_mean() - before) > abs(change):
        regression.nudge(direction, change * (abs(change / moved) - 1))


def _feature_gap(
    informed: _Regression, plain: LinearPart, wins: Rows, traffic: Rows
) -> tuple[float, Floats]:
    """ln of the factor by which the summaries alone move the mean rate, and its gradient."""
    outcomes = traffic.log.weight * expit(informed.part().log_odds(traffic))
    gap = np.log(outcomes.sum() / (traffic.log.weight @ expit(plain.log_odds(traffic))))
    apart = np.average(traffic.covariates, axis=0, weights=outcomes)
    apart -= np.average(wins.covariates, axis=0, weights=wins.log.weight * wins.log.outcome)
    apart[SUMMARIES:] = 0
    return float(gap), apart / informed.spread
