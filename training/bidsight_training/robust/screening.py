"""The odds that a source lies too far from the others to be honest.

Each source has a true offset on a log scale, which its rows tell more or less exactly. Honest
offsets are normal, and corrupted ones lie anywhere far from their centre. That centre, the honest
spread and the corrupted share are unknown, so the odds are averaged over a grid of all three.
"""

import numpy as np
from scipy.special import softmax

from bidsight_models.arrays import Floats, Ints

OFFSETS = np.linspace(-9, 9, 181)
"""The offsets at which likelihoods are given."""

_CENTRES = np.linspace(-2.5, 2.5, 41)
_SPREADS = np.geomspace(0.25, 2.5, 10)
_SPREAD_PRIOR = np.exp(-0.5 * (np.log(_SPREADS / 0.35) / 0.45) ** 2)[:, None]
_SHARES = np.array([1e-5, 0.003, 0.02, 0.06, 0.2])
_SHARE_PRIOR = np.array([0.55, 0.05, 0.15, 0.2, 0.05])
_LEAST_OFFSET = np.log(3)
"""A source within this of the centre is never corrupted, however exactly that is known."""
_USUAL_OFFSET = np.log(8)
_SMALL = 50
"""A source with fewer rows needs ever stronger evidence against it."""
_MAX_JUDGES = 2000
"""The largest sources, which set the standard for all."""
_TINY = 1e-100


def corruption_odds(log_likelihoods: Floats, rows: Ints, *, both_sides: bool) -> Floats:
    """The odds for each source, from `[sources, OFFSETS]` log-likelihoods and its rows."""
    # The axes are offset (or source), spread and centre.
    distance = OFFSETS[:, None, None] - _CENTRES
    honest = softmax(-0.5 * (distance / _SPREADS[:, None]) ** 2, axis=0)
    distance = np.abs(distance) if both_sides else distance
    corrupted = (distance > _LEAST_OFFSET) / (1 + (distance - _USUAL_OFFSET) ** 2)
    corrupted /= corrupted.sum(axis=0)
    likelihoods = softmax(log_likelihoods, axis=1)
    as_honest = np.tensordot(likelihoods, honest, 1) + _TINY
    as_corrupted = np.tensordot(likelihoods, corrupted, 1) + _TINY

    judges = np.argsort(-rows, kind="stable")[:_MAX_JUDGES]
    evidence = [
        np.log(prior * _SPREAD_PRIOR)
        + np.log((1 - share) * as_honest[judges] + share * as_corrupted[judges]).sum(axis=0)
        for share, prior in zip(_SHARES, _SHARE_PRIOR, strict=True)
    ]
    against, in_favour = np.zeros((2, len(rows)))
    for share, belief in zip(_SHARES, softmax(evidence), strict=True):
        good, bad = (1 - share) * as_honest, share * as_corrupted
        weights = belief / (good + bad)
        against += (weights * bad).sum(axis=(1, 2))
        in_favour += (weights * good).sum(axis=(1, 2))
    return np.asarray(np.minimum(rows / _SMALL, 1) ** 3 * against / in_favour)
