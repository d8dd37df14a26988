import numpy as np
import pytest

from bidsight_models.errors import InputError
from bidsight_training.robust.lift import lift_over_regions, lift_over_space
from tests.training.robust.worlds import confounded


@pytest.mark.parametrize(("effect", "naive"), [(0, 0.8), (0.5, 1.3)])
def test_example_3_2_and_the_coverage_of_its_interval(effect, naive):
    rng = np.random.default_rng(0)
    lifts = [lift_over_space(*confounded(rng, 400, effect), 0.95) for _ in range(200)]
    assert np.mean([lift.naive_effect for lift in lifts]) == pytest.approx(naive, abs=0.01)
    assert np.mean([lift.effect for lift in lifts]) == pytest.approx(effect, abs=0.006)
    assert 0.92 <= np.mean([lift.low <= effect <= lift.high for lift in lifts]) <= 0.99


def test_the_map_follows_an_effect_that_changes_over_space():
    lift = lift_over_space(*confounded(np.random.default_rng(1), 3000, 1, axes=2, slope=0.2), 0.99)
    assert lift.low < 1 < lift.high < lift.low + 0.1
    errors = [area.effect - 0.2 * area.location[0] for area in lift.local]
    assert np.abs(errors).mean() < 0.06


def test_repeated_coordinates_lose_a_confounder_that_is_not_smooth():
    rng = np.random.default_rng(2)
    city = rng.integers(300, size=3000)
    wealth = rng.normal(size=300)[city]
    exposure = wealth + rng.normal(0, 0.3, 3000)
    outcome = 3 * wealth + rng.normal(0, 0.3, 3000)
    lift = lift_over_space(exposure, outcome, rng.random((300, 2))[city], 0.99)
    assert -0.1 < lift.low < 0 < lift.high < 0.1


def test_regions_count_by_their_rows_and_not_by_how_much_their_exposure_varies():
    rng = np.random.default_rng(3)
    region = np.arange(3000) % 3
    exposure = region + rng.normal(size=3000) * np.array([3, 1, 0])[region]
    outcome = np.array([1, 3, 0])[region] * exposure + 5 * region + rng.normal(0, 0.1, 3000)
    lift = lift_over_regions(exposure, outcome, region, ["a", "b", "c"], 0.95)
    assert lift.effect == pytest.approx(2, abs=0.02)
    assert {area.location: area.effect for area in lift.local} == pytest.approx(
        {"a": 1, "b": 3, "c": None}, abs=0.03
    )


def test_units_and_origins_do_not_matter():
    exposure, outcome, points = confounded(np.random.default_rng(4), 500, 0.5, axes=2)
    lift = lift_over_space(exposure, outcome, points, 0.95)
    moved = lift_over_space(1e6 * exposure + 1e8, outcome + 1e4, points / 1e3 + 50, 0.95)
    assert [1e6 * moved.low, 1e6 * moved.high] == pytest.approx([lift.low, lift.high], rel=1e-4)


def test_refusals():
    exposure, outcome, points = confounded(np.random.default_rng(5), 400, 0.5, axes=2)
    for arguments, message in [
        ((exposure[:20], outcome[:20], points[:20]), "not enough data"),
        ((0 * exposure, outcome, points), "exposure has no variation"),
        ((exposure, 0 * outcome, points), "outcome has no variation"),
        ((exposure, 1.0 * (np.arange(400) < 3), points), "all rows but 3"),
        ((exposure, outcome, 0 * points), "location has no variation"),
        ((np.sin(points[:, 0] / 2) + points[:, 1], outcome, points), "within a location"),
    ]:
        with pytest.raises(InputError, match=message):
            lift_over_space(*arguments, 0.95)
