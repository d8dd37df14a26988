import cvxpy as cp
import numpy as np
import pytest
from scipy.special import entr

from bidsight_training.robust.entropy import entropy_weights, robust_fit


def test_weights_match_the_check_values():
    weights = entropy_weights(np.array([0.0, 1, 2, 10]), 0.25)
    assert weights == pytest.approx([0.460038, 0.314574, 0.215105, 0.010282], abs=1e-6)


@pytest.mark.parametrize("corrupted", [0.05, 0.4])
def test_weights_match_cvxpy(corrupted):
    losses = np.random.default_rng(0).exponential(size=30)
    weights = cp.Variable(30)
    bounds = [cp.sum(weights) == 1, cp.sum(cp.entr(weights)) >= np.log((1 - corrupted) * 30)]
    problem = cp.Problem(cp.Minimize(losses @ weights), bounds)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    assert entropy_weights(losses, corrupted) == pytest.approx(weights.value, abs=1e-6)


def test_ties_and_a_zero_bound_give_even_weights():
    assert entropy_weights(np.array([1.0, 1, 1, 9]), 0.25).tolist() == [1 / 3] * 3 + [0]
    assert entropy_weights(np.array([1.0, 2, 3, 9]), 0).tolist() == [0.25] * 4


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_entropy_bound_is_met_at_any_scale(scale):
    losses = scale * np.random.default_rng(1).lognormal(0, 6, 200)
    assert entr(entropy_weights(losses, 0.3)).sum() == pytest.approx(np.log(140))


def fit_example_3_1(rng, corrupted):
    clean = rng.multivariate_normal([4, 60], [[1, 2.4], [2.4, 9]], 50)
    corrupt = np.repeat([[6, 56], [2, 64]], 5, axis=0) + rng.normal(size=(10, 2)) * [0.25, 0.5]
    x, y = np.vstack([clean, corrupt]).T
    objectives = []

    def fit(weights):
        line = np.polyfit(x, y, 1, w=np.sqrt(weights))
        objectives.append(weights @ losses(line))
        return line

    def losses(line):
        return (y - np.polyval(line, x)) ** 2

    line, _ = robust_fit(fit, losses, 60, corrupted)
    assert (np.diff(objectives) < 1e-9).all()
    return line[0]


@pytest.mark.parametrize(("corrupted", "slope"), [(0, 0.44), (0.2, 2.4), (0.3, 2.4)])
def test_example_3_1(corrupted, slope):
    rng = np.random.default_rng(2)
    slopes = [fit_example_3_1(rng, corrupted) for _ in range(40)]
    assert np.median(slopes) == pytest.approx(slope, abs=0.2)
