import numpy as np
import pytest
from scipy.special import ndtri

from bidsight_training.robust.conformal import conformal_limit
from tests.training.robust.worlds import reward


def test_the_check_values():
    scores = np.arange(9.0, 0, -1)
    assert conformal_limit(scores, 0.2) == 8
    assert conformal_limit(scores, 0.2, query_weight=3) == np.inf


def test_a_99_percent_limit_needs_99_scores():
    assert conformal_limit(np.arange(98.0), 0.01) == np.inf
    assert conformal_limit(np.arange(99.0), 0.01) == 98


@pytest.mark.parametrize(
    ("cut", "quartile", "decile"),
    [(0, 0.797, 0.166), (0.6, 1.096, -0.053), (0.5, 1.135, 0.197), (0.2, 1.009, 0.327)],
)
def test_weighted_limits_give_the_quantiles_of_example_3_4(cut, quartile, decile):
    rng = np.random.default_rng(0)
    x = rng.random(500_000)
    chance = 0.15 + 0.7 * x
    treated = rng.random(len(x)) < chance
    follows = treated == (x <= cut)
    costs = -reward(rng, x, treated)[follows]
    weights = 1 / np.where(treated, chance, 1 - chance)[follows]
    assert -conformal_limit(costs, 0.25, weights) == pytest.approx(quartile, abs=0.03)
    assert -conformal_limit(costs, 0.1, weights) == pytest.approx(decile, abs=0.03)


@pytest.mark.parametrize(("law", "gaussian_coverage"), [("normal", 0.99), ("laplace", 0.974)])
def test_example_3_6(law, gaussian_coverage):
    draws = getattr(np.random.default_rng(1), law)(10, 2, (200, 2000))
    seen, new = np.hsplit(np.abs(draws - draws[:, :1000].mean(axis=1, keepdims=True)), 2)
    gaussian = ndtri(0.995) * np.sqrt((seen**2).mean(axis=1))
    conformal = np.array([conformal_limit(scores, 0.01) for scores in seen])
    assert (gaussian >= new.T).mean() == pytest.approx(gaussian_coverage, abs=0.002)
    assert (conformal >= new.T).mean() == pytest.approx(0.99, abs=0.002)
