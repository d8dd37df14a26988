from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.segments import MAX_SEGMENTS, choose_segments

ROWS = 20_000


def log_of(**features):
    rng = np.random.default_rng(0)
    roles = {
        "bid": np.full(ROWS, 2.0),
        "price": rng.random(ROWS),
        "outcome": rng.random(ROWS) < 0.1,
    }
    return load_log(pl.DataFrame(features | roles), Config())


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(1)
    return log_of(
        site=rng.choice(["big", "small", "tiny"], ROWS, p=[0.967, 0.03, 0.003]),
        hour=rng.integers(24, size=ROWS),
        age=rng.normal(40, 10, ROWS),
        tags=[["news", "sport"] if chance < 0.2 else ["news"] for chance in rng.random(ROWS)],
    )


def shares(log, feature):
    return {s.label: s.share for s in choose_segments(log) if s.feature == feature}


def test_a_value_with_a_few_percent_of_traffic_is_a_segment(log):
    expected = {"(unseen)": 0, "big": 0.967, "small": 0.03}
    assert shares(log, "site") == pytest.approx(expected, abs=0.005)
    assert sum(share > 0.03 for share in shares(log, "hour").values()) == 24


def test_a_list_item_is_a_segment_unless_every_row_has_it(log):
    assert shares(log, "tags") == pytest.approx({"sport": 0.2}, abs=0.01)


def test_a_number_is_cut_into_a_few_ranges_that_cover_it(log):
    ranges = shares(log, "age")
    assert 5 <= len(ranges) <= 9
    assert sum(ranges.values()) == pytest.approx(1, abs=1e-3)


def test_segments_are_disjoint_and_hold_the_share_that_they_state(log):
    segments = choose_segments(log)
    assert all(one.stop <= other.start for one, other in pairwise(segments))
    for segment in segments:
        inside = ((segment.start <= log.ids) & (log.ids < segment.stop)).any(axis=1)
        assert inside.mean() == pytest.approx(segment.share, abs=1e-4)


def test_a_wide_log_keeps_its_largest_segments():
    rng, values = np.random.default_rng(2), [f"v{k}" for k in range(40)]
    chances = [0.22] + [0.02] * 39
    segments = choose_segments(
        log_of(**{f"f{k}": rng.choice(values, ROWS, p=chances) for k in range(10)})
    )
    assert len(segments) == MAX_SEGMENTS
    assert sum(segment.label == "v0" for segment in segments) == 10
