import msgspec
import numpy as np
from numpy.testing import assert_allclose

from bidsight_models.corrections import BOUND, Correction

CORRECTION = Correction(
    "v1", (0.1, -0.2), ((4, 5, 1.0, 0.0), (5, 9, 0.0, 0.5), (499_999, 500_000, 2.0, -3.0))
)


def test_a_row_gets_the_sum_of_its_segments_within_the_bound():
    ids = np.array([[3, 9], [4, 8], [5, 0], [4, 499_999]], np.int32)
    expected = [[0.1, -0.2], [1.1, 0.3], [0.1, 0.3], [BOUND, -BOUND]]
    assert_allclose(CORRECTION.shifts(ids), expected)


def test_an_empty_correction_is_false_and_shifts_nothing():
    assert CORRECTION
    assert not Correction("v1")
    assert not Correction("v1").shifts(np.ones((3, 2), np.int32)).any()


def test_it_survives_json_after_use():
    CORRECTION.shifts(np.ones((1, 2), np.int32))
    assert msgspec.json.decode(msgspec.json.encode(CORRECTION), type=Correction) == CORRECTION
