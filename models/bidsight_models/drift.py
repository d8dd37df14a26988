"""Decides which coefficients the evidence supports, and how much of them to serve."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np

from bidsight_models import causes
from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.causes import DIFFUSE_VARIANCE, JUMP_VARIANCE, Prior
from bidsight_models.manifest import Segment
from bidsight_models.novelty import unseen_segments
from bidsight_models.predictor import CovarianceFit

DRIFT_ODDS = 0.003
"""The prior odds that the constant is off, again that any segment is, and again that all are."""
_IN_USE = -2.0
"""The prior log-odds of drift that is already served, so that it doesn't flicker."""
_CERTAIN = 50.0
_SMALLEST_STAKE = 0.01
_NARROW = 2 / 3
_MAX_ERROR = 0.12
"""However small the bundle's log was, a large move is drift."""
_STRANGE_SPREAD = 0.1**2
_STRANGE_ODDS = log(2)
"""In strange traffic the bundle is likelier wrong than right."""
_FAR_OFF = -2.0
"""With rough log-odds below this, the exact ones are not worked out."""
_ROUNDS = 3
_OVERSHOOT, _CAUTION = 0.2, 3.0
"""A jump is held back until it would take this many standard errors to overshoot by 20%."""
_IN_HAND = 0.07
"""The part of that kept for what wins can't show: their odds move further than all traffic's."""
_MANY_ROWS = 1e9


@dataclass(frozen=True)
class Estimate:
    """The coefficients of one correction."""

    working: Floats
    """The best guess, at which new evidence is judged."""
    served: Floats
    """A cautious guess, which leaves alone what the bundle's own error may explain."""
    diffuse: bool = False

    @property
    def jumps(self) -> Bools:
        """The columns that are known to have jumped. Diffuse drift hides them."""
        jumps: Bools = (self.served != 0) & (not self.diffuse)
        return jumps


@dataclass(frozen=True)
class Tolerance:
    """What the bundle's log says of each column before any evidence."""

    error: Floats
    """The bundle's own error, as a standard deviation."""
    stakes: Floats
    """The log of its share of the prior odds."""
    narrow: Bools
    unseen: Bools
    """Whether it holds values that the log never had, nor any like them."""
    features: Ints
    """The number of its feature, or 0 where it shares a variance with no other column."""
    usual_shift: float
    """The constant that the training log shows. A bidder's own may be anywhere from 0 to this."""

    @classmethod
    def of(
        cls, segments: Sequence[Segment], information: float, misfit: float, usual: float
    ) -> Tolerance:
        """For the segments of a log that held this much information in all.

        Large segments get more of the odds, because missing their drift costs more.
        """
        shares, unseen = np.array([each.share for each in segments]), unseen_segments(segments)
        _, features = np.unique([each.feature for each in segments], return_inverse=True)
        stakes = np.where(unseen, 1, (shares + _SMALLEST_STAKE) / (shares + _SMALLEST_STAKE).sum())
        return cls(
            error=np.sqrt(misfit**2 + 1 / (1 + information * np.append(1, shares))),
            stakes=np.log(np.append(1, stakes)),
            narrow=np.append(False, ~unseen & (shares < _NARROW)),
            unseen=np.append(False, unseen),
            features=np.append(0, np.where(unseen, 0, 1 + features)),
            usual_shift=usual,
        )

    def beyond_usual(self, theta: Floats) -> Floats:
        """θ without the part of its constant that is usual."""
        usual = sorted([0.0, theta.item(0), self.usual_shift])[1]
        return np.append(theta[0] - usual, theta[1:])

    def strange_spread(self) -> Floats:
        """The variance of the coefficients in a market that is mostly of unseen values."""
        spread = np.where(self.unseen, JUMP_VARIANCE / 2, _STRANGE_SPREAD)
        spread[0] = JUMP_VARIANCE / 2
        return spread


def estimate(
    fit: CovarianceFit, previous: Estimate, tolerance: Tolerance, strange: bool, noise: float
) -> Estimate:
    """Refit the columns that have drifted. All others are exactly 0.

    A standard error is `noise` over the root of the information.
    """
    doubt = np.minimum(tolerance.error, _MAX_ERROR) ** 2
    odds = tolerance.stakes + log(DRIFT_ODDS)
    stay = (_IN_USE - odds) * previous.jumps
    spread = tolerance.strange_spread() if strange else DIFFUSE_VARIANCE
    diffuse_odds = _STRANGE_ODDS if strange else _IN_USE if previous.diffuse else log(DRIFT_ODDS)
    # A usual shift is always fitted, or a large segment would be blamed for it.
    usual = abs(tolerance.usual_shift) > tolerance.error[0]
    jump_odds = np.append(_CERTAIN, odds[1:]) if usual else odds
    prior = Prior(doubt, jump_odds, diffuse_odds, tolerance.narrow, spread, stay)
    if not (strange or usual or previous.working.any()):
        rough = causes.rough_odds(fit.moment, np.abs(fit.gram.diagonal()), prior)
        if np.append(*rough).max() < _FAR_OFF:
            return previous
    jumped, diffuse = causes.explain(fit.gram, fit.moment, prior)

    variances = np.where(jumped, JUMP_VARIANCE, diffuse * (spread + doubt))
    if diffuse:
        variances = _by_feature(fit, variances, np.where(jumped, 0, tolerance.features))
    working = _refit(fit, variances)
    _, information = causes.given(fit.gram, fit.moment, jumped)
    if usual:
        slope = tolerance.beyond_usual(working) * information
        jumped[0] = (causes.log_bayes_factor(slope, information, doubt) + odds + stay)[0] > 0
    room = np.abs(np.log1p(np.copysign(_OVERSHOOT, working))) - _IN_HAND
    held_back = np.maximum(_CAUTION * noise - room * np.sqrt(information + 1 / JUMP_VARIANCE), 0)
    served = _refit(fit, variances, jumped * held_back) if held_back[jumped].any() else working
    return Estimate(working, np.where(jumped | diffuse, tolerance.beyond_usual(served), 0), diffuse)


def _by_feature(fit: CovarianceFit, variances: Floats, features: Ints) -> Floats:
    """Scale each feature's variances to how far its segments have moved. Feature 0 keeps its own.

    This is MacKay's update for empirical Bayes, in which the prior counts as one known segment.
    """
    scaled = variances
    for _ in range(_ROUNDS):
        covariance = np.linalg.inv(fit.gram + np.diag(1 / scaled))
        moves = np.bincount(features, (covariance @ fit.moment) ** 2 / variances)
        known = np.bincount(features, 1 - covariance.diagonal() / scaled)
        scaled = variances * np.where(features, ((moves + 1) / (known + 1))[features], 1)
    return scaled


def _refit(whole: CovarianceFit, variances: Floats, penalties: Floats | None = None) -> Floats:
    """Solve with a prior of these variances. A penalty takes off so many standard errors."""
    theta = np.zeros(len(variances))
    (kept,) = variances.nonzero()
    if kept.size:
        fit = CovarianceFit(kept.size, penalty=0.0 if penalties is None else penalties[kept])
        fit.gram = whole.gram[np.ix_(kept, kept)] + np.diag(1 / variances[kept])
        fit.moment = whole.moment[kept]
        fit.square = fit.weight = fit.weight_square = _MANY_ROWS  # Fixes the noise variance at 1.
        theta[kept] = fit.solve()
    return theta
