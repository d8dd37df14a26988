"""The Bayes factors against the normal densities that they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from bidsight_models import causes

RNG = np.random.default_rng(0)
ROWS = np.column_stack([np.ones(300), *(np.eye(k)[RNG.integers(k, size=300)] for k in (4, 12))])
GRAM, NOISE = ROWS.T @ ROWS, RNG.normal(size=300)


def test_allowing_for_a_move_integrates_it_out():
    moved, variances, targets = np.array([0, 3]), np.array([0.5, 2.0]), NOISE + ROWS[:, 3]
    gram, slope, evidence = causes.allow_for(GRAM, targets @ ROWS, moved, np.diag(1 / variances))
    covariance = np.eye(300) + ROWS[:, moved] * variances @ ROWS[:, moved].T
    weighted = np.linalg.solve(covariance, ROWS)
    assert_allclose(gram, ROWS.T @ weighted, atol=1e-9)
    assert_allclose(slope, targets @ weighted, atol=1e-9)
    calm, wide = (multivariate_normal(cov=c).logpdf(targets) for c in (np.eye(300), covariance))
    assert evidence - np.log(variances).sum() / 2 == pytest.approx(wide - calm)


@pytest.mark.parametrize(
    ("theta", "jumps", "diffuse"),
    [
        (np.zeros(17), [], False),
        (np.eye(17)[0], [0], False),
        (np.eye(17)[2] - np.eye(17)[9], [2, 9], False),
        (np.append(0, np.tile([0.15, -0.15], 8)), [], True),
    ],
)
def test_each_kind_of_drift_is_told_from_the_others(theta, jumps, diffuse):
    prior = causes.Prior(np.full(17, 0.03**2), np.full(17, -8.0), -6.0, np.arange(17) > 0)
    jumped, spread = causes.explain(10 * GRAM, 10 * GRAM @ theta + 10**0.5 * NOISE @ ROWS, prior)
    assert (jumped.nonzero()[0].tolist(), spread) == (jumps, diffuse)
