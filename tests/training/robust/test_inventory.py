import cvxpy as cp
import numpy as np
import pytest

from bidsight_models.errors import InputError
from bidsight_training.robust.inventory import fit_poisson, forecast_inventory
from bidsight_training.robust.space import spline_basis
from tests.training.robust.worlds import area_counts

LINE = np.linspace(0, 1, 50)[:, None]


def covered(inventory, draw):
    points = np.array([area.location for area in inventory.areas])
    low, high = np.array([(area.low, area.high) for area in inventory.areas]).T
    counts = draw(points)
    return (low <= counts) & (counts <= high)


def test_the_fit_matches_cvxpy():
    counts, basis = area_counts(np.random.default_rng(0), LINE), spline_basis(LINE, 12)
    theta, dense = cp.Variable(13), basis.toarray()
    log_mean = theta[0] + dense @ theta[1:]
    penalty = 50**-0.499 * np.sqrt((dense**2).mean(axis=0)) @ cp.abs(theta[1:])
    objective = cp.sum(cp.exp(log_mean) - cp.multiply(counts, log_mean)) / 50 + penalty
    best = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    reference, theta.value = log_mean.value, fit_poisson(basis, counts)
    assert objective.value == pytest.approx(best, abs=1e-6)
    assert log_mean.value == pytest.approx(reference, abs=1e-3)


@pytest.mark.parametrize("dispersed", [False, True])
def test_intervals_cover_the_next_period(dispersed):
    rng = np.random.default_rng(1)

    def draw(points):
        return area_counts(rng, points, dispersed=dispersed)

    hits = [covered(forecast_inventory(LINE, draw(LINE), 0.8), draw) for _ in range(15)]
    assert 0.78 <= np.mean(hits) <= 0.93


def test_single_impressions_are_counted_on_a_grid_and_busy_cells_are_covered_too():
    rng = np.random.default_rng(2)
    inventory = forecast_inventory(rng.normal(size=(5000, 2)), None, 0.9)
    assert sum(area.observed for area in inventory.areas) == 5000
    assert sum(area.expected for area in inventory.areas) == pytest.approx(5000, rel=1e-3)

    def draw(centres):
        density = np.exp(-(centres**2).sum(axis=1) / 2) / (2 * np.pi)
        return rng.poisson(5000 * density * np.prod(inventory.cell_size), (50, len(centres)))

    assert covered(inventory, draw)[:, :50].mean() > 0.85


def test_a_lone_spike_is_inside_its_interval():
    counts = area_counts(np.random.default_rng(4), LINE)
    counts[40] = 10_000
    spike = max(forecast_inventory(LINE, counts, 0.9).areas, key=lambda area: area.observed)
    assert spike.low < 10_000 < 10_200 < spike.high


def test_a_count_column_and_repeated_rows_agree():
    counts = area_counts(np.random.default_rng(3), LINE) + 1
    rows = np.repeat(LINE, counts.astype(int), axis=0)
    assert forecast_inventory(rows, None, 0.9) == forecast_inventory(LINE, counts, 0.9)


@pytest.mark.parametrize(
    ("points", "counts", "confidence", "message"),
    [
        (LINE[:5], None, 0.9, "not enough data"),
        (np.ones((500, 2)), None, 0.9, "1 distinct location"),
        (LINE, np.ones(50), 0.99, "needs 99 areas"),
        (LINE, np.zeros(50), 0.9, "Every count is 0"),
    ],
)
def test_refusals(points, counts, confidence, message):
    with pytest.raises(InputError, match=message):
        forecast_inventory(points, counts, confidence)
