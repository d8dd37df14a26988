"""Tells drift from noise, given the statistics of a fit whose column 0 is the constant.

Rows are weighted by their precision, so the noise variance is known to be 1: a diagonal entry of
`gram` is the information about that column, and `moment - gram @ θ` is the likelihood's slope.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import ndtri

from bidsight_models.arrays import Bools, Floats
from bidsight_models.predictor import CovarianceFit

PRIOR = 4.0
"""Information that holds every coefficient toward 0: about four expected outcomes."""
FALSE_ALARMS = 0.002
"""The chance that one look at pure noise finds drift in the constant, and again in a segment."""
_DIFFUSE_Z = 4.0
_TYPICAL_VARIANCE = 0.2**2
_MAX_ERROR = 0.12
_MANY_ROWS = 1e9


class Finding(NamedTuple):
    """What stands out from noise."""

    columns: Bools
    """Those that moved beyond doubt, each on its own."""
    variance: float
    """The variance of small moves shared by all the others, or 0."""


def thresholds(columns: int) -> Floats:
    """The z-score that each column must reach."""
    chance = np.full(columns, FALSE_ALARMS / columns)
    chance[0] = FALSE_ALARMS
    z: Floats = -ndtri(chance / 2)
    return z


def find(gram: Floats, slope: Floats, limits: Floats, error: Floats) -> Finding:
    """The columns that explain `slope`, taken one at a time with the strongest first.

    `error` is how far each coefficient may be off without any drift, as a standard deviation.
    """
    left, slope = gram + PRIOR * np.eye(len(gram)), slope.copy()
    information = left.diagonal().copy()
    found = np.zeros(len(gram), bool)
    factors = np.zeros((0, len(gram)))
    while True:
        margin = np.where(found, -1, slope**2 / information - limits**2)
        k = int(margin.argmax())
        if margin[k] <= 0:
            break
        factor = (left[k] - factors[:, k] @ factors) / sqrt(information[k])
        slope -= factor * slope[k] / factor[k]
        information -= factor**2
        information[k], found[k] = 1.0, True
        factors = np.vstack([factors, factor])
    rest = (gram - factors.T @ factors)[~found][:, ~found]
    return Finding(found, _shared_variance(rest, slope[~found], error[~found]))


def _shared_variance(gram: Floats, slope: Floats, error: Floats) -> float:
    """The variance of the coefficients by the method of moments, if it is surely above 0."""
    information = np.maximum(gram.diagonal(), 0) + 1
    weight = 1 / (1 + _TYPICAL_VARIANCE * information) / information
    weight *= information
    noise = information * (1 + information * error**2)
    scale = weight * information / noise
    excess = scale @ (np.minimum(slope**2, 9 * noise) - noise)
    overlap = gram**2
    if excess <= _DIFFUSE_Z * sqrt(2 * weight @ overlap @ weight) or not excess:
        return 0.0
    return float(excess / (scale @ information**2))


def estimate(memory: CovarianceFit, previous: Floats, error: Floats) -> Floats:
    """The coefficients to serve: exactly 0 but where the evidence is beyond doubt."""
    # A column that is already in use stays on less evidence, so that it doesn't flicker.
    limits = thresholds(len(previous)) * np.where(np.abs(previous) > 0.3, 0.6, 1.0)
    found, variance = find(memory.gram, memory.moment, limits, error)
    if variance:
        return refit(memory, np.where(found, PRIOR, max(1 / variance, PRIOR)), np.zeros(len(found)))
    if not found.any():
        return np.zeros(len(found))
    prior = np.full(len(found), PRIOR)
    theta = refit(memory, prior, np.where(found, 0.0, np.inf))
    sure = theta**2 > limits**2 * np.minimum(error, _MAX_ERROR) ** 2
    return np.where(sure, theta, 0.0)


def refit(memory: CovarianceFit, prior: Floats, penalties: Floats) -> Floats:
    """Solve the covariance fit with `prior` added to the information, and noise of variance 1."""
    fit = CovarianceFit(len(prior))
    fit.penalties, fit.gram, fit.moment = penalties, memory.gram + np.diag(prior), memory.moment
    fit.square = fit.weight = fit.weight_square = _MANY_ROWS
    return fit.solve()


def loosen(fit: CovarianceFit, recent: CovarianceFit, variances: Floats) -> None:
    """Let the coefficients have moved by `variances` since the rows of `fit` before `recent`."""
    (moved,) = variances.nonzero()
    gram, moment = (fit.gram - recent.gram)[moved], (fit.moment - recent.moment)[moved]
    root = cholesky(gram[:, moved] + np.diag(1 / variances[moved]), lower=True)
    lost = solve_triangular(root, gram, lower=True)
    fit.gram -= lost.T @ lost
    fit.moment -= lost.T @ solve_triangular(root, moment, lower=True)
