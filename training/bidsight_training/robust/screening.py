"""Which sources lie too far from the others to be honest.

Each source has a true offset on a log scale, which its rows tell more or less exactly. Honest
offsets are normal, with an unknown centre and spread. Robust risk minimisation (paper I) picks the
first honest set. Each source is then judged against the other honest ones until the set settles.
"""

import numpy as np
from scipy.special import softmax

from bidsight_models.arrays import Floats, Ints
from bidsight_training.robust.entropy import robust_fit

OFFSETS = np.linspace(-9, 9, 181)
"""The offsets at which likelihoods are given."""

_CENTRES, _SPREADS = np.reshape(
    np.meshgrid(np.linspace(-2.5, 2.5, 41), np.geomspace(0.25, 2.5, 10)), (2, -1)
)
_HONEST = softmax(-0.5 * ((OFFSETS[:, None] - _CENTRES) / _SPREADS) ** 2, axis=0)
"""Every candidate for the honest sources' distribution, `[offsets, candidates]`."""
_LEAST_OFFSET = np.log(3)
"""A source within this of the centre is never corrupted, however exactly that is known."""
_MAX_CORRUPTED = 0.2
_FALSE_ALARMS = 0.02
"""The corrupted sources that a log is expected to have, before any is found."""
_SMALL = 50
"""A source with fewer rows needs ever stronger evidence against it."""
_ROUNDS = 30
_TINY = 1e-100


def corruption_odds(log_likelihoods: Floats, rows: Ints, *, both_sides: bool) -> Floats:
    """The odds that each source is corrupted, from `[sources, OFFSETS]` log-likelihoods."""
    likelihoods = softmax(log_likelihoods, axis=1)
    fits = likelihoods @ _HONEST + _TINY
    losses = np.log(fits.max(axis=1, keepdims=True) / fits)
    _, start = robust_fit(
        lambda weights: (weights @ losses).argmin(),
        lambda candidate: losses[:, candidate],
        len(rows),
        _MAX_CORRUPTED,
    )
    honest = start > start.max() / 100
    surprises = 1 / fits
    caution = np.minimum(rows / _SMALL, 1) ** 3
    found = np.zeros(len(rows))
    for _ in range(_ROUNDS):
        belief = softmax(-(honest @ losses))
        # The harmonic mean takes an honest source's own rows back out of the belief.
        as_honest = np.where(honest, 1 / (surprises @ belief), fits @ belief)
        distance = OFFSETS - belief @ _CENTRES
        distance = np.abs(distance) if both_sides else distance
        corrupted = np.where(distance > _LEAST_OFFSET, np.exp(-distance / 2), _TINY)
        # Corrupted sources come in groups: each one found makes the next more likely.
        share = np.minimum((found.sum() - found + _FALSE_ALARMS) / len(rows), _MAX_CORRUPTED)
        odds: Floats = caution * share * (likelihoods @ corrupted) / corrupted.sum() / as_honest
        found, honest = odds / (1 + odds), odds < 1
    return odds
