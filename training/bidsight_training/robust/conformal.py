"""The conformal quantile, on which the limits of `policy` and the intervals of `inventory` rest."""

import numpy as np

from bidsight_models.arrays import Floats


def conformal_limit(
    scores: Floats, miss: float, weights: Floats | None = None, query_weight: float = 1.0
) -> float:
    """The value that one more score exceeds with probability `miss` at most.

    The score to come counts as if it were infinite, so too few scores give an infinite limit.
    """
    order = np.argsort(scores)
    ordered = np.ones(len(scores)) if weights is None else weights[order]
    reached = np.append(ordered, query_weight).cumsum()
    rank = np.searchsorted(reached, (1 - miss) * reached[-1] * (1 - 1e-12))
    return float(np.append(scores[order], np.inf)[rank])
