from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import bidsight
from bidsight_training.assessment.backtest import Method, judge
from bidsight_training.assessment.methods import BIDSIGHT, FINE_TUNED, PLAIN
from bidsight_training.assessment.metrics import Estimate
from bidsight_training.assessment.replay import replay, usual_bids
from bidsight_training.assessment.rows import sample_classes
from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.simulator import WORLDS, Simulator


@pytest.fixture
def _one_replay(monkeypatch):
    monkeypatch.setattr("bidsight_training.assessment.backtest.ENOUGH_OUTCOMES", 1000)


def many_clicks(name, rows):
    return Simulator(replace(WORLDS[name], outcome_rate=0.3), seed=5).draw(rows).log()


def test_replayed_bids_follow_the_features_but_not_the_price(auctions, log_path):
    log = load_log(log_path, Config())
    known = log.outcome >= 0
    wins = log.take(known)
    replayed = replay(wins, usual_bids(wins), np.random.default_rng(0))
    assert replayed.won.mean() == pytest.approx(0.4, abs=0.001)
    assert np.array_equal(replayed.won, replayed.bid > wins.price)
    assert np.isnan([replayed.price[~replayed.won], replayed.outcome[~replayed.won]]).all()
    assert np.corrcoef(np.log(replayed.bid), auctions.location[known])[0, 1] > 0.3

    def link_to_price(bid):
        controls = np.column_stack([np.ones(len(wins)), auctions.location[known]])
        controls = np.column_stack([controls, np.log(usual_bids(wins))])
        both = np.log([bid, wins.price]).T
        return np.corrcoef((both - controls @ np.linalg.lstsq(controls, both)[0]).T)[0, 1]

    assert link_to_price(wins.bid) > 0.3
    assert abs(link_to_price(replayed.bid)) < 0.02


def test_a_sample_of_each_class_keeps_the_weighted_counts(log_path):
    log = load_log(log_path, Config())
    sample = sample_classes(log, 5000, np.random.default_rng(0))
    assert len(sample) == 10_000 + np.count_nonzero(log.outcome == 1)
    assert sample.weight.sum() == pytest.approx(len(log))
    assert sample.weight @ (sample.outcome == 0) == pytest.approx(np.sum(log.outcome == 0))


@pytest.mark.usefixtures("_one_replay")
def test_debiasing_helps_where_rivals_know_something(tmp_path):
    result = bidsight.backtest(many_clicks("informed", 80_000), report=tmp_path / "page.html")
    methods = {method.name: method for method in result.methods}
    assert result.verdict == "helps"
    assert {method.name for method in result.methods[:2]} == {BIDSIGHT, FINE_TUNED}
    assert result.replays == 1
    assert methods[PLAIN].calibration.high < 0.9
    for name in (BIDSIGHT, FINE_TUNED):
        assert methods[name].calibration.value == pytest.approx(1, abs=0.08)
    assert "Debiasing helps here" in (tmp_path / "page.html").read_text()


@pytest.mark.usefixtures("_one_replay")
def test_it_makes_no_difference_where_they_know_nothing():
    wins = many_clicks("unbiased", 60_000).filter(won=1).drop("won")
    assert bidsight.backtest(wins).verdict == "no difference"


def test_a_tiny_log_is_too_small_to_tell(auctions, tmp_path):
    log = auctions.log().head(3000).drop("timestamp")
    log = log.with_columns(price=pl.when(pl.int_range(pl.len()) >= 100).then("price"))
    result = bidsight.backtest(log, report=tmp_path / "page.html")
    assert (result.verdict, result.methods) == ("too small to tell", [])
    unpriced = log.head(100)["won"].sum()
    assert f"Counted: {unpriced} wins with no market price (not replayed)" in result.notes
    assert "too small to tell" in (tmp_path / "page.html").read_text()


def test_a_log_without_market_prices_cannot_be_replayed():
    with pytest.raises(bidsight.InputError, match=r"can't be replayed.*minimum to win"):
        bidsight.backtest(many_clicks("first-price", 3000))


@pytest.mark.parametrize(
    ("gain", "calibration", "outcomes", "verdict"),
    [
        ((0.01, 0.002, 0.02), (0.7, 0.6, 0.8), 200, "helps"),
        ((-0.01, -0.02, -0.002), (1.0, 0.9, 1.1), 200, "hurts"),
        ((0.01, -0.002, 0.02), (0.7, 0.6, 0.8), 200, "too small to tell"),
        ((0, 0, 0), (1.0, 0.8, 1.25), 80, "too small to tell"),
        ((1e-9, 1e-9, 1e-9), (1.0, 0.93, 1.07), 800, "no difference"),
        ((0, 0, 0), (0.8, 0.78, 0.82), 9000, "no difference"),
    ],
)
def test_the_verdict_follows_the_intervals(gain, calibration, outcomes, verdict):
    ratio = Estimate(*calibration)
    methods = [Method(name, 0.1, Estimate(*gain), ratio, 0.7) for name in (BIDSIGHT, PLAIN)]
    assert judge(methods, outcomes)[0] == verdict
