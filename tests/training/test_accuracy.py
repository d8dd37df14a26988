"""The accuracy benchmark's checks on smaller logs, with more clicks to make up for their size.

A fifth of the rows leaves each model noisier, so these limits are looser than the benchmark's.
"""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import bidsight
from bidsight_training.assessment.metrics import log_losses
from bidsight_training.simulator import WORLDS, Auctions, Simulator

IPINYOU = Path(__file__).parents[3] / "shared" / "data" / "ipinyou"
ROWS = 200_000
WITHIN = {"informed": 0.1, "first-price": 0.15, "own-signal": 0.15}
"""A little wider than the benchmark's limits, which are for the mean of three seeds."""


@dataclass
class Run:
    simulator: Simulator
    log: pl.DataFrame
    scorer: bidsight.Scorer
    fresh: Auctions
    scores: dict

    def excess(self, field):
        truth = self.fresh.rate
        return np.mean(log_losses(truth, self.scores[field]) - log_losses(truth, truth))

    def weights(self):
        wins = self.log.filter(won=1)
        return wins["outcome"].to_numpy(), self.scorer.score(wins)["weight"].to_numpy()


@cache
def trained(name):
    simulator = Simulator(replace(WORLDS[name], outcome_rate=0.08), seed=31)
    log, fresh = simulator.draw(ROWS).log(), simulator.draw(30_000)
    scorer = bidsight.Scorer(bidsight.train(log, random_bids=name == "first-price"))
    scores = scorer.score(fresh.features, value=simulator.value)
    return Run(simulator, log, scorer, fresh, {each.name: each.to_numpy() for each in scores})


@pytest.mark.parametrize("name", WITHIN)
def test_the_debiased_rate_is_right_and_beats_the_model_on_wins(name):
    run = trained(name)
    truth = run.fresh.rate.mean()
    outcome, weight = run.weights()
    assert run.scores["utility"].mean() == pytest.approx(truth, rel=WITHIN[name])
    assert np.average(outcome, weights=weight) == pytest.approx(truth, rel=WITHIN[name])
    assert run.excess("utility") < 0.8 * run.excess("utility_won")


def test_the_weighted_wins_have_the_rate_that_the_utility_gives():
    run = trained("informed")
    outcome, weight = run.weights()
    utility = run.scorer.score(run.log)["utility"].mean()
    assert np.average(outcome, weights=weight) == pytest.approx(utility, rel=0.01)


@pytest.mark.parametrize("name", WITHIN)
def test_best_bids_earn_most_of_what_is_possible_and_price_intervals_cover(name):
    run = trained(name)
    fresh, value = run.fresh, run.simulator.value
    best = fresh.profit(fresh.best_bids(value), value)
    assert fresh.profit(run.scores["best_bid"], value) > 0.7 * best
    inside = (run.scores["price_low"] <= fresh.price) & (fresh.price <= run.scores["price_high"])
    assert inside.mean() == pytest.approx(0.9, abs=WITHIN[name] / 3)


@pytest.mark.parametrize("name", WITHIN)
def test_the_reweighted_log_loss_is_near_the_true_one(name):
    run = trained(name)
    evaluation = bidsight.evaluate(run.scorer.bundle, run.simulator.draw(ROWS).log())
    true = log_losses(run.fresh.rate, run.scores["utility"]).mean()
    assert evaluation.all_traffic["utility"].log_loss == pytest.approx(true, rel=WITHIN[name])


def test_without_bias_debiasing_costs_nothing():
    run = trained("unbiased")
    assert run.scores["utility"].mean() == pytest.approx(run.fresh.rate.mean(), rel=0.05)
    assert run.excess("utility") < 1.1 * run.excess("utility_won")


def test_wins_drawn_at_random_have_weights_near_one():
    low, high = np.quantile(trained("random-wins").weights()[1], [0.01, 0.99])
    assert 0.85 < low < 1 < high < 1.15


def test_sampling_down_the_non_clicks_leaves_the_rates_alone():
    run = trained("informed")
    weight = np.where(run.log["outcome"].to_numpy() == 0, 50, 1)
    kept = weight * np.random.default_rng(0).random(ROWS) < 1
    bundle = bidsight.train(run.log.with_columns(sample_weight=weight).filter(kept))
    scores = bidsight.Scorer(bundle).score(run.fresh.features)
    for field in ("utility", "utility_won"):
        assert scores[field].mean() == pytest.approx(run.scores[field].mean(), rel=0.12)


@pytest.mark.skipif(not IPINYOU.is_dir(), reason="needs the iPinYou logs")
def test_on_real_auctions_debiasing_predicts_the_lost_clicks_better():
    log = pl.read_csv(IPINYOU / "campaigns-replayed.csv.gz", infer_schema_length=None)
    clicks = pl.read_csv(IPINYOU / "campaigns.csv.gz", columns=["click"])["click"].to_numpy()
    scores, lost = bidsight.Scorer(bidsight.train(log)).score(log), log["won"].to_numpy() == 0
    ours, plain = (scores[field].to_numpy() for field in ("utility", "utility_won"))
    assert ours.sum() == pytest.approx(clicks.sum(), rel=0.15)
    assert log_losses(clicks, ours)[lost].mean() < log_losses(clicks, plain)[lost].mean()
