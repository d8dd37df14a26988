"""Pairs of categories whose outcomes are far from what their separate effects give.

One advertiser may do very well with one audience. A log can show a few such pairs long before it
has outcomes enough to train a network, so they are searched for directly.
"""

import numpy as np
from scipy.special import expit, kl_div

from bidsight_models.arrays import Floats, Ints
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.effects import as_sampled
from bidsight_training.matrices import one_hot

MAX_CROSSES = 24
_CANDIDATES = 400
_MIN_ROWS = 5


def cross_columns(ids: Ints, crosses: Ints) -> Floats:
    """`[rows, crosses]`: 1 where a row has both table rows of a pair."""
    columns = np.ones((len(ids), len(crosses)))
    for column, pair in zip(columns.T, crosses, strict=True):
        for member in pair:
            column *= (ids == member).any(axis=1)
    return columns


def find_crosses(wins: BidLog, weight: Floats, log_odds: Floats, known: int) -> Ints:
    """Pairs of table rows, `[pairs, 2]`, to add to the `known` ones: each the best by deviance.

    The first must gain 2 ln(pairs tried), which chance alone seldom gives. A log that has one
    tends to have more, so the others need less. A row paired with itself is a category that stands
    out too far for its feature's shrinkage.
    """
    weight, sampling = as_sampled(weight, wins.outcome)
    weight *= weight.sum() / (weight @ weight)
    table = one_hot(wins)
    frequency = np.append(0, (weight @ table)[1:])
    candidates = np.argsort(-frequency, kind="stable")[: min(_CANDIDATES, np.sum(frequency > 0))]
    members, log_odds = table[:, candidates], log_odds + sampling

    def pair_sums(values: Floats, among: Ints) -> Floats:
        part = members[among]
        sums: Floats = (part.T @ part.multiply(values[:, None])).toarray()
        return sums

    used, hits = np.flatnonzero(weight), np.flatnonzero(weight * wins.outcome)
    count, observed = pair_sums(weight[used], used), pair_sums(weight[hits], hits)
    expected = pair_sums(weight[used] * expit(log_odds[used]), used)
    tried = np.triu(count >= _MIN_ROWS)
    luck = np.log(tried.sum() + 100)
    pairs: list[Ints] = []
    while known + len(pairs) < MAX_CROSSES and tried.any():
        missed = np.maximum(count - observed, 0), np.maximum(count - expected, 1e-9)
        deviance = 2 * (kl_div(observed, np.maximum(expected, 1e-9)) + kl_div(*missed)) * tried
        best = np.unravel_index(deviance.argmax(), deviance.shape)
        if deviance[best] < luck * (1.4 if known or pairs else 2):
            break
        tried[best] = False
        pairs.append(candidates[list(best)])
        inside = np.flatnonzero(cross_columns(wins.ids, pairs[-1][None])[:, 0])
        before = expit(log_odds[inside])
        odds = (observed[best] + 0.5) / (expected[best] + 0.5)
        log_odds[inside] += np.log(odds * (missed[1][best] + 0.5) / (missed[0][best] + 0.5))
        expected += pair_sums(weight[inside] * (expit(log_odds[inside]) - before), inside)
    return np.array(pairs, np.intp).reshape(-1, 2)
