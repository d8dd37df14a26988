import numpy as np
import pytest

from bidsight_models.errors import InputError
from bidsight_training.robust.locate import locate_client
from tests.training.robust.worlds import ANCHORS, CLIENT, timings

RANGES = np.linalg.norm(ANCHORS - CLIENT, axis=1)


@pytest.mark.parametrize(
    ("differences", "plain", "robust"), [(False, 1.0, 0.05), (True, 4.07, 0.07)]
)
def test_median_errors_match_the_check_values(differences, plain, robust):
    rng = np.random.default_rng(0)
    found = [locate_client(**timings(rng, differences=differences), delayed=0.2) for _ in range(20)]
    errors = np.linalg.norm([[at.plain_position, at.position] - CLIENT for at in found], axis=2)
    assert np.median(errors, axis=0) == pytest.approx([plain, robust], rel=0.5)


def test_an_anchor_that_is_always_late_loses_its_weight():
    found = locate_client(ANCHORS + 5e6, RANGES + 20 * (np.arange(8) == 2))
    assert found.position == pytest.approx(CLIENT + 5e6, abs=0.01)
    worst = min(found.anchors, key=lambda anchor: anchor.weight)
    assert worst.location == (ANCHORS[2] + 5e6).tolist()


def test_on_the_globe():
    # Paris, from London, Berlin, Madrid and Rome by their published great-circle distances.
    cities = np.array([[51.507, -0.128], [52.52, 13.405], [40.417, -3.704], [41.903, 12.496]])
    found = locate_client(cities, np.array([344e3, 878e3, 1053e3, 1105e3]), on_globe=True)
    assert found.position == pytest.approx([48.857, 2.352], abs=0.03)


@pytest.mark.parametrize(
    ("anchors", "distances", "message"),
    [
        (ANCHORS[:3], RANGES[:3], "not enough data"),
        (ANCHORS[::2], RANGES[::2], "one line"),
        (ANCHORS, RANGES * 1000, "Check the units"),
        (ANCHORS, RANGES / 1e6, "Check the units"),
    ],
)
def test_refusals(anchors, distances, message):
    with pytest.raises(InputError, match=message):
        locate_client(anchors, distances)
