"""Robust risk minimisation (paper I): fit a model while weighting down the rows that fit worst.

    minimise  sum_i π_i loss_i(θ)  over θ and π,   with  entropy(π) ≥ ln((1 - ε) n)

ε is an upper bound on the corrupted share. Rare honest rows have high losses too, so this must
never see raw click labels: it would erase the clicks.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import entr, softmax

from bidsight_models.arrays import Floats

_MAX_ROUNDS = 100
_SETTLED = 1e-4
"""The share of the weight that may still move in the last round."""


def entropy_weights(losses: Floats, corrupted: float) -> Floats:
    """The best π for fixed losses: `exp(-loss / T)`, with T as low as the entropy bound allows."""
    excess = losses - losses.min()
    kept = (1 - corrupted) * len(losses)
    even = (excess == 0) | (corrupted == 0)
    if even.sum() >= kept:
        return np.asarray(even / even.sum())

    def spare_entropy(log_temperature: float) -> float:
        return float(entr(softmax(-excess / np.exp(log_temperature))).sum() - np.log(kept))

    coldest, hottest = np.log(excess[~even].min()) - 7, np.log(excess.max()) + 20
    return np.asarray(softmax(-excess / np.exp(brentq(spare_entropy, coldest, hottest))))


def robust_fit[Model](
    fit: Callable[[Floats], Model], losses: Callable[[Model], Floats], rows: int, corrupted: float
) -> tuple[Model, Floats]:
    """Alternate `fit(weights)` with the best weights, from the ordinary fit. Returns both."""
    weights: Floats = np.full(rows, 1 / rows)
    for _ in range(_MAX_ROUNDS):
        model = fit(weights)
        weights, previous = entropy_weights(losses(model), corrupted), weights
        if np.abs(weights - previous).sum() < _SETTLED:
            break
    return model, weights
