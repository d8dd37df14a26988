"""The join's rules, on a stream whose times the test chooses."""

from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest
import zstandard

from bidsight_models.encoder import Encoder
from bidsight_models.features import Feature
from bidsight_service.learning.auctions import resolve
from bidsight_service.learning.entries import (
    DECISIONS,
    Decision,
    Layout,
    pack_events,
    read_decisions,
    unpack,
)
from bidsight_service.learning.events import Event
from bidsight_service.learning.join import Join
from bidsight_service.learning.waits import Waits
from tests.service.learning.parts import entry_of

START = 1_800_000_000
WINDOW = 1800


class Story:
    """Tell it what happens at which second, and read off what the join made of it."""

    def __init__(self, waits=Waits.of(WINDOW), auction="second"):  # noqa: B008
        self.join = Join(waits, 1000)
        self.layout = Layout((("site", "category"),), auction)
        self.priced, self.closed, self.filed, self.late = [], [], [], []

    def score(self, second, id="a", site="x", bid=None, floor=None):
        self._add(second, entry_of(self.layout, [Decision(id, bid, floor, None, [site])]))

    def send(self, second, type, id="a", **fields):
        self._add(second, pack_events([Event(id, type, **fields)]))

    def wait(self, second=10**5):
        while settled := self.join.settle(START + second):
            self.late += settled.late.tolist()
            for rows, seen in zip(settled, (self.priced, self.closed, self.filed), strict=False):
                for row in resolve(self.join, rows).log().to_dicts() if len(rows) else ():
                    seen.append({**row, "second": self.join.clock - START})

    def counts(self):
        return +Counter({k: v for k, v in self.join.counts.items() if k not in KINDS})

    def _add(self, second, packed):
        self.wait(int(second))
        self.join.absorb([(START + second, unpack({packed.field: packed.payload}))])


KINDS = ("decision", "bid", "win", "loss", "outcome")


@pytest.fixture
def story():
    story = Story()
    story.score(0.5, bid=2.0)
    return story


def fields(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_clicked_and_unclicked_wins_wait_out_the_same_window(story):
    story.score(0.5, "b", bid=2.0)
    story.send(1.5, "win", price=1.2)
    story.send(1.5, "win", "b")
    story.send(2.5, "outcome")
    story.wait(WINDOW + 1)
    assert (story.closed, story.join.open_wins) == ([], 2)
    story.wait()
    assert fields(story.closed, "id", "outcome", "price", "second") == [
        ("a", 1, 1.2, WINDOW + 2),
        ("b", 0, None, WINDOW + 2),
    ]
    assert (story.filed, story.join.open_wins, story.counts()) == ([], 0, {})


def test_late_billing_loss_notices_and_silence_give_price_evidence_together(story):
    for id in "bcd":
        story.score(0.5, id)
    story.send(1, "bid", "b", bid=1.0)
    story.send(1, "loss", "c", bid=1.5)
    story.send(1, "bid")
    story.send(29 * 60, "win")
    story.wait()
    assert fields(story.priced, "id", "won", "bid", "second") == [
        ("a", True, 2.0, 1801),
        ("b", False, 1.0, 1801),
        ("c", False, 1.5, 1801),
    ]
    assert fields(story.filed, "id", "outcome") == [("b", None), ("c", None)]
    assert story.counts() == {"expired_bid": 1}


def test_under_a_long_window_losses_are_logged_no_sooner_than_wins():
    story = Story(Waits.of(86_400))
    story.score(0.5, bid=1.0)
    story.send(1, "loss")
    story.wait()
    assert (story.priced[0]["second"], story.filed[0]["second"]) == (1801, 86_401)


def test_duplicates_count_once_also_after_learning(story):
    for second in (1, 1, 2, 1700):
        story.send(second, "win")
        story.send(second, "outcome")
    story.send(2000, "outcome")
    story.send(2000, "win")
    story.wait()
    assert fields(story.closed, "outcome") == [(1,)]
    assert story.counts() == {"duplicate": 7, "too_old": 1}


def test_an_outcome_may_come_before_its_win(story):
    story.send(1, "outcome")
    story.send(600, "win")
    story.wait()
    assert fields(story.closed, "outcome") == [(1,)]


@pytest.mark.parametrize("delay", [0.1, 1.5, 60])
def test_events_may_overtake_their_decision(delay):
    story = Story(Waits.of(2))
    story.send(0.2, "win", bid=2.0)
    story.send(0.3, "outcome")
    story.score(0.3 + delay)
    story.wait()
    assert fields(story.closed, "site", "outcome") == [("x", 1)]
    assert len(story.priced) == 1


def test_a_late_outcome_is_counted_and_not_learned(story):
    story.send(1, "win")
    story.send(WINDOW + 100, "outcome")
    story.wait()
    assert fields(story.closed, "outcome") == [(0,)]
    assert (story.counts(), story.late) == ({"late_outcome": 1}, [START + 0.5])


def test_every_discard_has_a_reason(story):
    story.score(1, "clicked only")
    story.score(1, "blocked", bid=1.0)
    story.send(1, "win", "never scored")
    story.send(1, "outcome", "never scored")
    story.send(1, "outcome", "clicked only")
    story.send(1, "bid", "blocked")
    story.send(1, "loss", "blocked", loss_code=203)
    story.send(1, "win")
    story.send(2, "loss")
    story.wait()
    story.join.forget(story.join.table.end, story.join.entries)
    assert fields(story.priced + story.filed, "id", "won") == [("a", True)]
    assert story.counts() == {
        "unknown_id": 2,
        "outcome_without_win": 1,
        "not_outbid": 1,
        "loss_after_win": 1,
    }
    assert story.join.table.nbytes == 0


def test_a_win_after_its_bid_expired_still_teaches_its_outcome():
    story = Story(Waits.of(2))
    story.score(0, bid=1.0)
    story.send(0, "bid")
    story.send(30, "win")
    story.wait()
    assert (len(story.priced), len(story.closed)) == (1, 1)
    assert story.counts() == {"expired_bid": 1, "win_after_expiry": 1}


def test_the_last_score_before_the_bid_counts(story):
    story.score(0.7, site="rescored")
    story.send(1, "win")
    story.score(1.2, site="too late")
    story.wait()
    assert fields(story.closed, "site") == [("rescored",)]
    assert story.counts() == {"rescored": 2}


@pytest.mark.parametrize("stamp", [0, -1, 1e300, START * 1000, datetime.max, datetime.min])
def test_impossible_timestamps_move_no_window(story, stamp):
    story.send(1, "win", timestamp=stamp)
    story.send(2, "outcome", timestamp=stamp)
    story.wait()
    assert fields(story.closed, "outcome", "second") == [(1, WINDOW + 1)]
    assert story.counts() == {"bad_timestamp": 2}


@pytest.mark.parametrize(("clicked", "outcome"), [(WINDOW, 1), (WINDOW + 2, 0)])
def test_timestamps_decide_whether_a_delayed_outcome_was_in_time(story, clicked, outcome):
    story.send(600, "win", timestamp=datetime.fromtimestamp(START + 1, UTC))
    story.send(WINDOW + 500, "outcome", timestamp=START + clicked)
    story.wait()
    assert fields(story.closed, "outcome") == [(outcome,)]
    assert len(story.late) == 1 - outcome


@pytest.mark.parametrize(
    ("auction", "type", "given", "bid", "price"),
    [
        ("second", "win", {"paid": 1.2}, 2.0, 1.2),
        ("first", "win", {"paid": 1.9}, 1.9, None),
        ("first", "win", {"paid": 2.0, "min_to_win": 1.2}, 2.0, 1.2),
        (None, "win", {"paid": 1.2}, 2.0, 1.2),
        ("second", "win", {"bid": 3.0, "price": 2.5}, 3.0, 2.5),
        ("second", "win", {"price": 2.5}, 2.0, None),
        ("first", "loss", {"min_to_win": 2.5, "loss_code": 102}, 2.0, 2.5),
        ("second", "loss", {"min_to_win": 2.5, "paid": 2.4}, 2.0, None),
        ("second", "loss", {"price": 0}, 2.0, None),
    ],
)
def test_only_a_market_price_is_taken_for_one(auction, type, given, bid, price):
    story = Story(auction=auction)
    story.score(0, bid=2.0)
    story.send(1, type, **given)
    story.wait()
    assert fields(story.priced, "bid", "price") == [(bid, price)]


def test_another_model_reads_what_it_can_of_a_decision():
    story = Story()
    story.layout = Layout((("size", "category"), ("Site", "category"), ("bid", "list")), None)
    story._add(0, entry_of(story.layout, [Decision(1, 1.0, None, None, ["big", 7, [1]])]))
    encoder = Encoder(
        [
            Feature("site", "category", values=("7",)),
            Feature("size", "number", edges=(1.0,), centres=(0.0, 2.0)),
            Feature("new", "category"),
        ]
    )
    resolved = resolve(story.join, np.array([0]))
    assert resolved.encode(encoder).ids.tolist() == [encoder.encode(["7", None, None])]
    assert resolved.log().select("bid", "Site", "feature_bid").row(0) == (1.0, "7", "[1]")


def test_an_entry_reads_the_same_with_and_without_its_keys():
    """The first release wrote none, and reads an entry as any Zstandard decoder does."""
    text = b'[[["site","category"]],null]\n["a",1.5,null,null,["x"]]\n[7,null,0.5,"first",[3]]\n'
    bare = zstandard.compress(text)
    keyed = entry_of(*read_decisions(bare, [0, 1])).payload
    assert zstandard.decompress(keyed) == text
    first, second = (unpack({DECISIONS: payload}).keys.tolist() for payload in (bare, keyed))
    assert first == second
    assert len(set(first)) == 2
