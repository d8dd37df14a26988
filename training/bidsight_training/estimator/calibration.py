"""Calibrating the outcome models on held-out wins, as far as those surely call for it."""

import numpy as np
from scipy.special import expit

from bidsight_models.arrays import Bools, Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.evidence import shrink
from bidsight_training.findings import HeldOut

MIN_HELD_OUTCOMES = 50
"""With fewer, held-out wins can't tell whether a slope is off or interactions help."""


def calibrate(
    wins: BidLog, held: Bools, unseen: Floats, final: Floats, *, timed: bool
) -> tuple[HeldOut, float]:
    """What the `held` wins show, and the shift of the log-odds that goes with its slope.

    `unseen` are the log-odds of a fit without the held-out wins, and `final` those of a fit with
    them. The level follows the held-out wins only if they are the latest (`timed`): otherwise all
    wins together tell it better.
    """
    judged, slope, shift, drift = wins.take(held), 1.0, 0.0, 0.0
    if judged.outcome.sum() >= MIN_HELD_OUTCOMES:
        columns = np.array([unseen[held] - unseen[held].mean(), np.ones(len(judged))])
        (change, _), (error, _) = _regress(judged, columns, unseen[held])
        slope += float(np.clip(shrink(change, error, spread=0.15, odds=0.01), -0.5, 0.5))
    if slope != 1:
        shift = _level(wins, slope * final)[0]
    if timed and judged.outcome.any():
        drift = shrink(*_level(judged, slope * final[held] + shift), spread=0.3, odds=0.1)
    # In units of one logged outcome, so that the counts have a Poisson's noise.
    unit = wins.weight[wins.outcome == 1].mean()
    predicted, observed = judged.weight @ expit(unseen[held]), judged.weight @ judged.outcome
    return HeldOut(float(predicted / unit), float(observed / unit), slope, drift), shift + drift


def _level(wins: BidLog, log_odds: Floats) -> tuple[float, float]:
    """What to add to the log-odds so that they give the outcomes seen, and its standard error."""
    (level,), (error,) = _regress(wins, np.ones((1, len(wins))), log_odds)
    return level, error


def _regress(wins: BidLog, columns: Floats, offset: Floats) -> tuple[Floats, Floats]:
    """A small logistic regression: its coefficients and their sandwich standard errors."""
    coefficients = np.zeros(len(columns))
    for _ in range(12):
        chance = expit(offset + coefficients @ columns)
        hessian = (columns * wins.weight * chance * (1 - chance)) @ columns.T
        influence = np.linalg.pinv(hessian) @ columns * (wins.weight * (wins.outcome - chance))
        coefficients += influence.sum(axis=1).clip(-1, 1)
    return coefficients, np.sqrt(np.square(influence).sum(axis=1)) + 1e-6
