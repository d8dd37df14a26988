import numpy as np
import pytest

from bidsight_models.manifest import Segment
from bidsight_models.novelty import Novelty, unseen_segments


def watch(novelty, share, rows):
    for part in np.split(np.random.default_rng(0).random(rows) < share, rows // 100):
        novelty.watch(part)
        novelty.turn()
    return novelty.strange


@pytest.mark.parametrize(
    ("strange", "share", "after"),
    [(False, 0.4, False), (False, 0.7, True), (True, 0.4, True), (True, 0.1, False)],
)
def test_traffic_is_strange_from_half_unseen_until_a_quarter(strange, share, after):
    assert watch(Novelty(strange), share, 20_000) == after


def test_a_long_calm_does_not_delay_the_turn():
    novelty = Novelty()
    assert not watch(novelty, 0, 20_000)
    assert watch(novelty, 1, 100)


def test_new_values_in_a_long_tail_are_expected():
    labels = {"day": ["mon"], "site": ["a", "(rare)"], "user": []}
    segments = [
        Segment(feature, label, 0, 1, 0.3 * (label != "(unseen)"))
        for feature, known in labels.items()
        for label in [*known, "(unseen)"]
    ]
    assert unseen_segments(segments).nonzero()[0].tolist() == [1]


def test_bursts_of_unseen_values_soon_stop_counting():
    novelty = Novelty()
    turns = [(watch(novelty, 1, 500), watch(novelty, 0, 2000)) for _ in range(8)]
    assert turns == [(True, False)] * 3 + [(False, False)] * 5
