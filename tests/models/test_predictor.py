import doctest

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, random_array

from bidsight_models import predictor
from bidsight_models.errors import InputError
from bidsight_models.predictor import CovarianceFit, laplace_basis

TIGHT = {"solver": "CLARABEL", "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}


def problem(seed=0, rows=200, columns=20):
    """Columns of unequal scale after a constant, of which a few matter."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 3, columns)
    features[:, 0] = 1
    return features, features[:, :4] @ [2, 1, -0.5, 0.3] + rng.normal(size=rows)


def fitted(features, targets, free=(0,), penalty=1.0, **weights):
    fit = CovarianceFit(features.shape[1], free=free, penalty=penalty)
    fit.add(features, targets, **weights)
    return fit


def penalties(features, count=None):
    return np.append(0, np.linalg.norm(features[:, 1:], axis=0)) / np.sqrt(count or len(features))


def criterion(features, targets, theta):
    return np.linalg.norm(targets - features @ theta) + penalties(features) @ np.abs(theta)


def by_cvxpy(features, targets, weights):
    theta = cp.Variable(features.shape[1])
    cp.Problem(cp.Minimize(cp.norm(targets - features @ theta) + weights @ cp.abs(theta))).solve(
        **TIGHT
    )
    return theta.value


def test_the_docstring_example_runs():
    result = doctest.testmod(predictor)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize(("targets", "theta"), [([1, 2, 3, 6], 1.9198765503), ([1, -2, 3, -1], 0)])
def test_values_worked_by_hand(targets, theta):
    assert_allclose(fitted(np.ones((4, 1)), targets, free=()).solve(), [theta], rtol=1e-10)


@pytest.mark.parametrize(("seed", "penalty"), [(0, 1), (1, 1), (2, 3.4)])
def test_matches_a_convex_solver(seed, penalty):
    features, targets = problem(seed)
    expected = by_cvxpy(features, targets, penalty * penalties(features))
    assert_allclose(fitted(features, targets, penalty=penalty).solve(), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_meets_the_optimality_conditions(seed):
    features, targets = problem(seed, rows=600, columns=20 * (seed + 1))
    features[:, 2:] += features[:, [1]] * (seed % 3)
    theta = fitted(features, targets).solve()
    residual, weights = targets - features @ theta, penalties(features)
    slope, active = features.T @ residual / np.linalg.norm(residual), theta != 0
    assert_allclose(slope[active], (np.sign(theta) * weights)[active], atol=1e-9)
    assert (np.abs(slope) <= weights + 1e-9).all()


@pytest.mark.parametrize("rows", [4, 8, 25, 500])
def test_collinear_columns_and_too_few_rows_reach_the_minimum(rows):
    rng = np.random.default_rng(rows)
    blocks = [np.eye(levels)[rng.integers(levels, size=rows)] for levels in (2, 5, 12)]
    features = np.column_stack([np.ones(rows), *blocks, blocks[0]])
    targets = features @ rng.normal(size=features.shape[1]) + rng.normal(size=rows)
    best = criterion(features, targets, by_cvxpy(features, targets, penalties(features)))
    found = criterion(features, targets, fitted(features, targets).solve())
    assert found == pytest.approx(best, rel=1e-6)


def test_noiseless_data_is_fitted_exactly():
    features, _ = problem()
    truth = np.append([2, 1, -3], np.zeros(17))
    assert_allclose(fitted(features, features @ truth).solve(), truth, atol=1e-6)


def test_no_data_and_unseen_columns_give_zeros():
    assert not CovarianceFit(3, free=[0]).solve().any()
    features, targets = problem()
    features[:, [0, 5]] = 0
    assert not fitted(features, targets).solve()[[0, 5]].any()


def test_a_coefficient_leaves_when_its_column_is_barred_or_forgotten():
    features, targets = problem()
    fit, without = fitted(features, targets), fitted(np.delete(features, 1, 1), targets)
    assert fit.solve()[1]
    fit.penalties[1] = np.inf
    assert_allclose(fit.solve(), np.insert(without.solve(), 1, 0))
    fit.forget(0)
    assert not fit.solve().any()


def test_row_by_row_equals_one_batch():
    features, targets = problem()
    fit = CovarianceFit(20, free=[0])
    for row, target in zip(features, targets, strict=True):
        fit.add([row], [target])
        fit.solve()
    assert_allclose(fit.solve(), fitted(features, targets).solve(), atol=1e-9)


def test_is_the_best_linear_predictor_under_its_fitted_covariance():
    features, targets = problem()
    theta, random = fitted(features, targets).solve(), features[:, 1:]
    noise = np.linalg.norm(targets - features @ theta) / np.sqrt(200)
    variances = np.abs(theta[1:]) / np.linalg.norm(random, axis=0)
    precision = np.linalg.inv(noise * np.eye(200) + random * variances @ random.T)
    mean = precision.sum(axis=0) @ targets / precision.sum()
    kriged = variances * (random.T @ precision @ (targets - mean))
    assert_allclose(np.append(mean, kriged), theta, atol=1e-9)


def test_minimises_the_covariance_criterion():
    features, targets = problem(rows=30, columns=6)
    noise, variances = cp.Variable(nonneg=True), cp.Variable(6, nonneg=True)
    covariance = noise * np.eye(30) + features @ cp.diag(variances) @ features.T
    cp.Problem(cp.Minimize(cp.matrix_frac(targets, covariance) + cp.trace(covariance))).solve(
        solver="CLARABEL"
    )
    expected = variances.value * (features.T @ np.linalg.solve(covariance.value, targets))
    assert_allclose(fitted(features, targets, free=()).solve(), expected, atol=1e-3)


def test_the_criterion_is_the_worst_case_over_errors_in_the_features():
    features, targets = problem()
    theta = fitted(features, targets).solve()
    residual = targets - features @ theta
    errors = -np.outer(residual / np.linalg.norm(residual), np.sign(theta) * penalties(features))
    worst = np.linalg.norm(targets - (features + errors) @ theta)
    assert worst == pytest.approx(criterion(features, targets, theta), abs=1e-9)


def test_units_do_not_matter():
    features, targets = problem()
    units = np.logspace(-6, 6, 20)
    rescaled = fitted(features * units, 1e3 * targets).solve()
    assert_allclose(rescaled * units / 1e3, fitted(features, targets).solve(), atol=1e-9)


def test_single_precision_features_lose_little():
    features, targets = problem()
    single = fitted(features.astype(np.float32), targets)
    assert_allclose(single.solve(), fitted(features, targets).solve(), atol=1e-5)


@pytest.mark.parametrize("kind", ["one-hot", "repeated", "ragged", "full", "weighted"])
def test_sparse_rows_equal_dense_ones(kind):
    rng = np.random.default_rng(0)
    places = rng.integers(20, size=(500, 3)) + ([0, 0, 0] if kind == "repeated" else [0, 20, 40])
    rows = csr_array((np.ones(1500), places.ravel(), np.arange(0, 1501, 3)), (500, 60))
    if kind in ("ragged", "full"):
        rows = random_array((500, 60), density=0.05 if kind == "ragged" else 0.5, rng=rng)
    targets, dense = rng.normal(size=500), rows.toarray()
    weights = {"precision": rng.random(500)} if kind == "weighted" else {}
    fit, expected = fitted(rows, targets, **weights), fitted(dense, targets, **weights)
    assert_allclose(fit.gram, expected.gram, atol=1e-12)
    assert_allclose(fit.moment, expected.moment, atol=1e-12)
    assert_allclose(fit.predict(rows), expected.predict(dense), atol=1e-6)


def test_merged_shards_equal_one_fit():
    features, targets = problem()
    whole = CovarianceFit(20, free=[0])
    for shard in range(4):
        whole.merge(fitted(features[shard::4], targets[shard::4]))
    assert_allclose(whole.solve(), fitted(features, targets).solve(), atol=1e-12)


def test_repeats_equal_repeated_rows():
    features, targets = problem()
    repeats = np.arange(200) % 4
    repeated = fitted(features.repeat(repeats, axis=0), targets.repeat(repeats))
    assert_allclose(
        fitted(features, targets, repeats=repeats).solve(), repeated.solve(), atol=1e-12
    )


def test_forgetting_matches_a_convex_solver():
    features, targets = problem()
    fit = CovarianceFit(20, free=[0])
    for rows in np.split(np.arange(200), 10):
        fit.forget(0.8)
        fit.add(features[rows], targets[rows])
    weight = 0.8 ** (9 - np.arange(200) // 20)
    scaled, count = features * np.sqrt(weight)[:, None], weight.sum() ** 2 / (weight**2).sum()
    expected = by_cvxpy(scaled, targets * np.sqrt(weight), penalties(scaled, count))
    assert fit.count == pytest.approx(count)
    assert_allclose(fit.solve(), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["repeats", "importance", "precision"])
def test_a_third_of_noise_columns_are_active_with_each_kind_of_weight(kind):
    rng, active = np.random.default_rng(0), []
    for _ in range(40):
        weight = np.ones(2000) if kind == "repeats" else rng.lognormal(size=2000)
        noise = rng.normal(size=2000) / np.sqrt(weight if kind == "precision" else 1)
        active.append(fitted(rng.normal(size=(2000, 20)), noise, (), **{kind: weight}).solve() != 0)
    assert np.mean(active) == pytest.approx(0.32, abs=0.05)


def test_the_laplace_basis_follows_its_formula_and_vanishes_outside_its_box():
    basis = laplace_basis([[0.5, -1], [9, 0]], [2, 4], terms=3)
    expected = np.sin(np.pi * 2 * 2.5 / 4) / np.sqrt(2) * np.sin(np.pi * 3 * 3 / 8) / 2
    assert basis.shape == (2, 9)
    assert basis[0, 5] == pytest.approx(expected)
    assert_allclose(basis[1], 0, atol=1e-12)


def test_the_laplace_basis_learns_a_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 1000)
    features = np.column_stack([np.ones(1000), laplace_basis(x, 4, terms=12)])
    fit = fitted(features, np.sin(2 * x) + 0.3 * rng.normal(size=1000))
    assert np.std(fit.predict(features) - np.sin(2 * x)) < 0.06


@pytest.mark.parametrize(
    ("features", "targets", "weights", "message"),
    [
        ([[1, np.nan]], [1], {}, "finite"),
        ([[1, 2]], [np.inf], {}, "finite"),
        ([[1, 2, 3]], [1], {}, r"\[rows, 2\]"),
        ([[1, 2]], [1, 2], {}, "one target a row"),
        ([[1, 2]], [1], {"importance": [-1]}, "`importance`"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(features, targets, weights, message):
    fit = CovarianceFit(2)
    with pytest.raises(InputError, match=message):
        fit.add(features, targets, **weights)
    assert not fit.count
    assert not fit.gram.any()
