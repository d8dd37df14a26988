"""Weighs the explanations of a surprise by their Bayes factors.

Rows are weighted by their precision, so the noise variance is known to be 1: a diagonal entry of
`gram` is the information about that column, and `slope` is that of the log-likelihood. Column 0 is
the constant. Drift is a jump, where a few columns move far, or diffuse, where all move a little.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm
from scipy.linalg.lapack import dpotrf

from bidsight_models.arrays import Bools, Floats, Ints

JUMP_VARIANCE = 1.0
DIFFUSE_VARIANCE = 0.2**2
_LEAD = 3.0
"""The log-odds by which all traffic must lead a narrow segment, lest the others move with it."""
_SKEW = 1 / 6
"""With this much of the slope off the information, z² is close to a count's likelihood ratio."""
_TINY = 1e-12


class Prior(NamedTuple):
    """What is believed before the evidence. Odds are logarithms."""

    doubt: Floats
    """The variance of each coefficient if nothing has drifted."""
    jump_odds: Floats
    diffuse_odds: Floats | float
    narrow: Bools
    """The segments that leave out much of the traffic."""
    spread: Floats | float = DIFFUSE_VARIANCE
    """The variance that diffuse drift adds."""
    stay: Floats | float = 0.0
    """Odds on top for columns that are in use, which count only after the others have had a go."""


def explain(gram: Floats, slope: Floats, prior: Prior) -> tuple[Bools, bool]:
    """The likeliest story: which columns jumped, and whether there is diffuse drift."""
    odds, jumped = _best_jumps(gram, slope, prior.doubt, prior)
    diffuse_odds, beside = _best_jumps(gram, slope, prior.doubt + prior.spread, prior)
    return (beside, True) if diffuse_odds + prior.diffuse_odds > odds else (jumped, False)


def rough_odds(slope: Floats, information: Floats, prior: Prior) -> tuple[Floats, Floats]:
    """The odds of a jump in each column, and of diffuse drift, for any number of cases at once.

    Columns overlap, and these odds ignore it, so they only say where `explain` is worth its cost.
    """
    jumps = log_bayes_factor(slope, information, prior.doubt)
    small_moves = log_bayes_factor(slope, information, prior.doubt, DIFFUSE_VARIANCE)
    return jumps + prior.jump_odds, small_moves[..., 1:].sum(axis=-1) + prior.diffuse_odds


def log_bayes_factor(
    slope: Floats, information: Floats, doubt: Floats | float = 0.0, variance: float = JUMP_VARIANCE
) -> Floats:
    """For a move of this variance in each column alone, against its `doubt`."""
    calm = 1 + information * doubt
    moved = calm + information * variance
    skew = information / np.maximum(information - _SKEW * slope, information / 2 + _TINY)
    factor: Floats = (slope**2 * skew * variance / (calm * moved) - np.log(moved / calm)) / 2
    return factor


def given(gram: Floats, slope: Floats, fitted: Bools) -> tuple[Floats, Floats]:
    """Each column's slope and information once the other `fitted` columns have been fitted."""
    (kept,) = fitted.nonzero()
    information = gram.diagonal()
    if kept.size:
        rows = gram[kept]
        covariance = np.linalg.inv(rows[:, kept] + np.eye(kept.size) / JUMP_VARIANCE)
        theta = covariance @ slope[kept]
        slope, information = slope - theta @ rows, information - (covariance @ rows * rows).sum(0)
        slope[kept] = theta / covariance.diagonal()
        information[kept] = 1 / covariance.diagonal() - 1 / JUMP_VARIANCE
    return slope, np.maximum(information, 0)


def allow_for(
    gram: Floats, slope: Floats, columns: Ints | slice, precision: Floats
) -> tuple[Floats, Floats, float]:
    """Integrate out a random move of these columns, as a Kalman filter's time step does.

    Returns the `gram` and `slope` that are left, and the log Bayes factor of that move, less half
    the log-determinant of its precision.
    """
    rows = np.column_stack([gram[columns], slope[columns]]).astype(np.float64, copy=False)
    block = gram[columns][:, columns] + precision
    root, _ = dpotrf(block.astype(np.float64, copy=False), lower=True)
    solved = dtrsm(1.0, root, rows.T, side=1, lower=1, trans_a=1, overwrite_b=1)
    lost, explained = solved[:-1], solved[-1]
    evidence = float(explained @ explained / 2 - np.log(root.diagonal()).sum())
    return gram - lost @ lost.T, slope - lost @ explained, evidence


def _best_jumps(gram: Floats, slope: Floats, doubt: Floats, prior: Prior) -> tuple[float, Bools]:
    """Columns enter likeliest first, and those made needless leave. Returns their odds too."""
    # The constant's doubt is about the mean of all traffic, so a segment's doesn't add to it.
    shares = np.append(1, gram[0, 1:] / (gram[0, 0] + _TINY))
    precision = np.diag(np.append(0, 1 / doubt[1:])) + np.outer(shares, shares / doubt[0])
    gram, slope, total = allow_for(gram, slope, slice(None), precision)
    jumped = np.zeros(len(gram), bool)
    odds = log_bayes_factor(*given(gram, slope, jumped)) + prior.jump_odds
    for entering, stay in ((True, 0.0), (True, prior.stay), (False, prior.stay)):
        while True:
            gain = np.where(jumped == entering, 0, odds + stay if entering else -odds - stay)
            if entering and odds[0] - _LEAD < odds.max(
                where=prior.narrow & ~jumped, initial=-np.inf
            ):
                gain[0] = 0
            if not gain[best := gain.argmax()] > 0:
                break
            jumped[best] = entering
            total += odds[best] if entering else -odds[best]
            odds = log_bayes_factor(*given(gram, slope, jumped)) + prior.jump_odds
    return float(total + (prior.stay * jumped).sum() - np.log(doubt).sum() / 2), jumped
