"""Weighted measures of predicted rates against outcomes of 0 and 1."""

import msgspec
import numpy as np

from bidsight_models.arrays import Floats

Z = 1.96
"""Standard errors to either side of a 95% interval."""
_EPSILON = float(np.finfo(np.float64).eps)


class Estimate(msgspec.Struct, frozen=True):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


def log_losses(outcome: Floats, rate: Floats) -> Floats:
    """Each row's log-loss. Given true rates for `outcome`, its expectation."""
    rate = rate.clip(_EPSILON, 1 - _EPSILON)
    losses: Floats = -outcome * np.log(rate) - (1 - outcome) * np.log1p(-rate)
    return losses


def mean(values: Floats, weight: Floats) -> Estimate:
    """The weighted mean of independent rows."""
    share = weight / weight.sum()
    value = float(share @ values)
    margin = Z * float(np.linalg.norm(share * (values - value)))
    return Estimate(value, value - margin, value + margin)


def calibration(outcome: Floats, rate: Floats, weight: Floats) -> Estimate | None:
    """Predicted over observed outcomes, or None if there were none."""
    observed = float(weight @ outcome)
    if not observed:
        return None
    ratio = float(weight @ rate) / observed
    error = np.linalg.norm(weight * (rate / max(ratio, _EPSILON) - outcome)) / observed
    factor = float(np.exp(Z * error))
    return Estimate(ratio, ratio / factor, ratio * factor)


def auc(outcome: Floats, rate: Floats, weight: Floats) -> float | None:
    """The chance that a 1 has a higher rate than a 0, with ties as half. None without both."""
    level = np.unique(rate, return_inverse=True)[1]
    ones, zeros = np.bincount(level, weight * outcome), np.bincount(level, weight * (1 - outcome))
    pairs = ones.sum() * zeros.sum()
    return float(ones @ (zeros.cumsum() - zeros / 2) / pairs) if pairs else None
