"""Tells drift from noise, given covariance fits whose column 0 is the constant.

Rows are weighted by their precision, so the noise variance is known to be 1: a diagonal entry of
`gram` is the information about that column, and `moment - gram @ θ` is the likelihood's slope.
Drift is a jump, where a few columns move far, or diffuse, where all of them move a little.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import ndtri

from bidsight_models.arrays import Bools, Floats
from bidsight_models.predictor import CovarianceFit

_FALSE_ALARMS = 0.0003
"""The chance that one look at noise finds a jump in the constant, and again in any segment."""
_SMALLEST_STAKE = 0.01
_CHANGE_MARGIN = 1.1
"""Short windows are looked at more often, so they must show more."""
_SUSPECT_MARGIN = 0.5
"""A column that is in use, or has just jumped, needs less evidence, so that it doesn't flicker."""
_CLEAR_FALL, _FALLING_MARGIN = 0.25, 0.7
"""A coefficient that has fallen this far needs this share of the usual evidence to fall further."""
_DIFFUSE_Z, _DIFFUSE_Z_AFTER_JUMP, _DIFFUSE_Z_TO_STAY = 4.0, 2.0, 0.5
"""The z-score that diffuse drift needs on its own, beside a jump, and once it has been found."""
_DIFFUSE_VARIANCE = 0.2**2
_VARIANCE_LIMITS = (0.015, 0.25)
_JUMP_VARIANCE = 1.0
_RUNNER_UP = 0.6
"""A column with this share of the strongest one's z² may be the one that really jumped."""
_WOBBLE = 0.02
"""A coefficient may move this much, as a standard deviation, without counting as a change."""
_MAX_ERROR, _MAX_SLACK = 0.12, 0.06
"""However small the bundle's log was, a large move is drift. No more of the bundle's error than
this is allowed for when serving a coefficient, and when looking for a change."""
_PRIOR = 2.0
"""Information that holds a coefficient toward 0."""
_CAUTION_FADES = 200.0
"""The information at which a served rise is held back by half a standard error, not one."""
_SKEW = 1 / 6
"""With this much of the slope off the information, z² is close to a likelihood ratio test."""
_MANY_ROWS = 1e9


@dataclass(frozen=True)
class Estimate:
    """The coefficients of one correction."""

    working: Floats
    """The best guess, at which new evidence is judged."""
    served: Floats
    """A cautious guess, which leaves alone what the bundle's own error may explain."""
    diffuse: bool = False


@dataclass(frozen=True)
class Tolerance:
    """How far the evidence may be from the bundle without any drift."""

    error: Floats
    """The bundle's own error in each column, as a standard deviation."""
    limits: Floats
    """The z-score that each column needs."""
    usual_shift: float
    """The constant that the training log shows. A bidder's own may be anywhere from 0 to this."""

    @classmethod
    def of(cls, shares: Floats, information: float, misfit: float, usual: float) -> "Tolerance":
        """For segments with these shares of a log that held this much information in all.

        Large segments get more of the false alarms, because missing their drift costs more.
        """
        error = np.sqrt(misfit**2 + 1 / (1 + information * np.append(1, shares)))
        stakes = shares + _SMALLEST_STAKE
        chances = _FALSE_ALARMS * np.append(1, stakes / stakes.sum())
        return cls(error, -ndtri(chances / 2), usual)

    def beyond_usual(self, theta: Floats) -> Floats:
        """θ without the part of its constant that is usual."""
        usual = sorted([0.0, theta.item(0), self.usual_shift])[1]
        return np.append(theta[0] - usual, theta[1:])


class _Finding(NamedTuple):
    jumped: Bools
    variance: float
    """Of the other coefficients."""
    z: float
    """The evidence that this variance is above 0."""


def update(windows: Sequence[CovarianceFit], previous: Estimate, tolerance: Tolerance) -> Estimate:
    """The new estimate from windows of rising length, in which stale evidence is also dropped."""
    error, limits = tolerance.error, tolerance.limits.copy()
    jumped, diffuse = _drop_stale(windows, previous.working, _CHANGE_MARGIN * limits, error)
    suspect = jumped if previous.diffuse else jumped | (previous.served != 0)
    limits[suspect] *= _SUSPECT_MARGIN
    return _estimate(windows[-1], limits, tolerance, diffuse or previous.diffuse)


def _drop_stale(
    windows: Sequence[CovarianceFit], theta: Floats, limits: Floats, error: Floats
) -> tuple[Bools, bool]:
    """Find the shortest window that contradicts θ, and weaken all older evidence on what moved."""
    error = np.where(theta, _WOBBLE, error)
    slack = np.minimum(error, _MAX_SLACK)
    for place, recent in enumerate(windows[:-1]):
        noise = recent.weight_square / recent.weight if recent.weight else 1.0
        gram, slope = recent.gram / noise, (recent.moment - recent.gram @ theta) / noise
        # Rows from before a fall outweigh the fewer outcomes after it, so it is first seen in part.
        falling = (theta < -_CLEAR_FALL) & (slope < 0)
        margin = np.where(falling, _FALLING_MARGIN, 1) * np.sqrt(1 + gram.diagonal() * slack**2)
        jumped, variance, z = _find(gram, slope, limits * margin, error)
        # The shortest window holds too few outcomes for the test of diffuse drift.
        diffuse = place > 0 and z > (_DIFFUSE_Z_AFTER_JUMP if jumped.any() else _DIFFUSE_Z)
        if diffuse or jumped.any():
            # At first several columns explain a jump about as well, so later rows must choose.
            strength = slope**2 / (gram.diagonal() + _PRIOR)
            moved = jumped | jumped.any() & (strength > _RUNNER_UP * strength.max())
            variances = np.where(moved, _JUMP_VARIANCE, diffuse * max(variance, _DIFFUSE_VARIANCE))
            for longer in windows[place + 1 :]:
                loosen(longer, recent, variances)
            return jumped, diffuse
    return np.zeros(len(theta), bool), False


def _estimate(
    memory: CovarianceFit, limits: Floats, tolerance: Tolerance, diffuse: bool
) -> Estimate:
    """Gate the columns, then refit those that pass. All others are exactly 0."""
    gate, information = limits.copy(), memory.gram.diagonal() + _PRIOR
    if abs(tolerance.usual_shift) > tolerance.error[0]:
        gate[0] = 0  # Or a large segment would be blamed for it.
    jumped, variance, z = _find(memory.gram, memory.moment, gate, tolerance.error)
    working = _refit(memory, np.where(jumped, _PRIOR, np.inf))
    doubt = np.hypot(np.minimum(tolerance.error, _MAX_ERROR), information**-0.5)
    sure = np.abs(tolerance.beyond_usual(working)) > limits * doubt

    needed = _DIFFUSE_Z_TO_STAY if diffuse else _DIFFUSE_Z_AFTER_JUMP if sure.any() else _DIFFUSE_Z
    diffuse = z > needed
    others = 1 / np.clip(variance, *_VARIANCE_LIMITS) if diffuse else np.inf
    prior = np.where(jumped, _PRIOR, others)
    rises = sure & (working > 0)  # Held back, because too high a rise makes the bidder overpay.
    served = _refit(memory, prior, rises / (1 + information / _CAUTION_FADES))
    if diffuse:
        working = _refit(memory, prior)
    return Estimate(working, np.where(sure | diffuse, tolerance.beyond_usual(served), 0.0), diffuse)


def _refit(memory: CovarianceFit, prior: Floats, penalties: Floats | None = None) -> Floats:
    """Solve with `prior` added to each column's information. An infinite prior holds it at 0."""
    theta = np.zeros(len(prior))
    (kept,) = np.isfinite(prior).nonzero()
    if kept.size:
        fit = CovarianceFit(kept.size, penalty=0.0 if penalties is None else penalties[kept])
        fit.gram = memory.gram[np.ix_(kept, kept)] + np.diag(prior[kept])
        fit.moment = memory.moment[kept]
        fit.square = fit.weight = fit.weight_square = _MANY_ROWS  # Fixes the noise variance at 1.
        theta[kept] = fit.solve()
    return theta


def _find(gram: Floats, slope: Floats, limits: Floats, error: Floats) -> _Finding:
    """The columns that explain `slope`, taken strongest first, and the spread of the rest."""
    jumped = np.zeros(len(gram), bool)
    while True:
        information = np.maximum(gram.diagonal(), 0) + _PRIOR
        noise = np.maximum(information - _SKEW * slope, information / 2)
        margin = np.where(jumped, 0, slope**2 / noise - limits**2)
        if margin.max() <= 0:
            break
        jumped[k := int(margin.argmax())] = True
        gram, slope = _explain_by(k, gram, slope)
    gram, slope = _explain_by(0, gram, slope)
    return _Finding(jumped, *_spread(gram, slope, error))


def _explain_by(column: int, gram: Floats, slope: Floats) -> tuple[Floats, Floats]:
    """What is left for the other columns once this one has been fitted."""
    share = gram[column] / (gram[column, column] + _PRIOR)
    return gram - np.outer(share, gram[column]), slope - share * slope[column]


def _spread(gram: Floats, slope: Floats, error: Floats) -> tuple[float, float]:
    """The coefficients' variance beyond `error`, by the method of moments, and its z-score."""
    information = np.maximum(gram.diagonal(), 0)
    inflation = 1 + information * error**2
    noise = information * inflation
    weight = 1 / (1 + _DIFFUSE_VARIANCE * noise)
    # No one column counts for more than four standard errors.
    excess = float(weight / inflation @ (np.minimum(slope**2, 16 * (noise + 1)) - noise))
    if excess <= 0 or not information.any():
        return 0.0, 0.0
    # The second term allows for the heavy tails of small counts.
    doubt = 2 * weight @ gram**2 @ weight + 10 * (weight / inflation) ** 2 @ information
    return excess / float(weight / inflation @ information**2), excess / sqrt(doubt)


def loosen(fit: CovarianceFit, recent: CovarianceFit, variances: Floats) -> None:
    """Allow for a move of the coefficients, of these variances, just before the `recent` rows.

    This is a Kalman filter's time step on the older rows of `fit`: they lose their say on what
    moved, and keep it on everything else.
    """
    (moved,) = variances.nonzero()
    gram, moment = (fit.gram - recent.gram)[moved], (fit.moment - recent.moment)[moved]
    root = cholesky(gram[:, moved] + np.diag(1 / variances[moved]), lower=True)
    lost = solve_triangular(root, gram, lower=True)
    fit.gram -= lost.T @ lost
    fit.moment -= lost.T @ solve_triangular(root, moment, lower=True)
