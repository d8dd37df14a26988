"""The special cases of training, each on a log small enough to train in a second or two."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import bidsight
from bidsight_training.simulator import WORLDS, Simulator


def draw(world="informed", rows=20_000, **changes):
    """Auctions with outcomes frequent enough for a small log to show the bias."""
    return Simulator(replace(WORLDS[world], outcome_rate=0.08, **changes), seed=4).draw(rows)


def score(bundle, auctions, **options):
    return bidsight.Scorer(bundle).score(auctions.features, **options)


def test_the_same_seed_gives_the_same_files(tmp_path):
    log = draw(rows=5_000).log()
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        bidsight.train(log, tmp_path / name, seed=seed)
    a, b, c = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "abc")
    assert a == b
    assert a["model.onnx"] != c["model.onnx"]


@pytest.mark.parametrize("world", ["floors", "own-signal"])
def test_floors_and_our_own_signal_do_not_distort_the_correction(world):
    auctions = draw(world, 80_000)
    scores = bidsight.Scorer(bidsight.train(auctions.log())).score(auctions.log())
    assert scores["utility"].mean() == pytest.approx(auctions.rate.mean(), rel=0.12)
    assert scores["price_mean"].mean() == pytest.approx(auctions.price.mean(), rel=0.1)
    assert scores["support"].mean() == pytest.approx(auctions.log()["won"].mean(), abs=0.02)


@pytest.mark.parametrize("beats", [np.greater, np.greater_equal])
def test_ties_in_a_market_of_coarse_ticks_do_not_distort_the_prices(beats):
    auctions = draw(rows=30_000)
    bid, price = (np.ceil(amounts * 2) / 2 for amounts in (auctions.bid, auctions.price))
    won = beats(bid, price)
    log = auctions.log().with_columns(
        bid=bid, won=won, price=price * won, outcome=auctions.outcome * won
    )
    trained = bidsight.train(log)
    scores = bidsight.Scorer(trained).score(log)
    assert "in steps of 0.5" in trained.reading
    assert scores["price_mean"].mean() == pytest.approx(price.mean(), rel=0.07)
    assert scores["win_probability"].mean() == pytest.approx(won.mean(), abs=0.008)

    request = {"features": {}, "value": 0.1, "auction": "first"}
    bids = np.arange(0.5, 6, 0.02)
    for floor in (0, 1.5):
        curve = bidsight.Scorer(trained).score([request | {"floor": floor, "bid": b} for b in bids])
        surplus = [each["win_probability"] for each in curve] * (
            100 * np.array([each["utility_at_bid"] for each in curve]) - bids
        )
        assert curve[0]["expected_surplus"] == pytest.approx(surplus.max(), rel=0.04)
        assert np.interp(curve[0]["best_bid"], bids, surplus) > 0.99 * surplus.max()
    (worthless,) = bidsight.Scorer(trained).score([request | {"value": 0}])
    assert (worthless["best_bid"], worthless["expected_surplus"]) == (0, 0)


def test_wins_alone_are_not_debiased_unless_declared_complete():
    auctions = draw()
    wins = auctions.log().filter(won=1).drop("won")
    request = {"features": {}, "bid": 1, "value": 0.1}
    trained = bidsight.train(wins)
    (result,) = bidsight.Scorer(trained).score([request])
    assert "wins alone" in trained.summary
    assert result["debiased"] is False
    assert result["utility"] == pytest.approx(result["utility_won"])
    for name in ("support", "win_probability", "best_bid", "expected_surplus"):
        assert result[name] is None

    (result,) = bidsight.Scorer(bidsight.train(wins, complete=True)).score([request])
    assert result["debiased"] is True
    assert result["support"] > 0.95
    assert result["best_bid"] > 0
    with pytest.raises(bidsight.InputError, match="no bid was lost"):
        bidsight.train(auctions.log(), complete=True)


def test_without_prices_only_random_bids_show_the_bias():
    auctions = draw("first-price", 60_000)
    trained = bidsight.train(auctions.log())
    assert "--random-bids" in trained.summary
    assert trained.findings.correction == pytest.approx(1)
    assert not trained.manifest.debiased

    scores = score(bidsight.train(auctions.log(), random_bids=True), auctions)
    assert scores["debiased"].all()
    assert scores["utility"].mean() == pytest.approx(auctions.rate.mean(), rel=0.2)


def test_bids_that_hardly_vary_show_nothing_without_prices():
    auctions = draw("first-price")
    trained = bidsight.train(replace(auctions, bid=0 * auctions.bid + 2).log(), random_bids=True)
    assert "vary too little" in trained.summary
    assert not trained.manifest.debiased


def test_wins_that_ignore_the_bid_are_no_evidence():
    auctions = draw()
    won = pl.Series(np.random.default_rng(0).random(len(auctions.bid)) < 0.4)
    log = auctions.log().with_columns(
        won=won,
        bid=pl.lit(auctions.price.mean()),
        price=pl.when(won).then(pl.Series(auctions.price)),
        outcome=pl.when(won).then(pl.Series(auctions.outcome)),
    )
    trained = bidsight.train(log)
    assert "did not decide" in trained.summary
    assert trained.findings.correction == pytest.approx(1)


def test_a_lump_of_prices_is_learned():
    auctions = draw()
    lumpy = np.where(np.abs(auctions.rival - 1.5) < 0.5, 1.5, auctions.rival)
    scorer = bidsight.Scorer(bidsight.train(replace(auctions, rival=lumpy).log()))
    under, over = (
        scorer.score(auctions.features.with_columns(bid=bid))["win_probability"].mean()
        for bid in (1.49, 1.51)
    )
    assert over - under == pytest.approx(np.mean(lumpy == 1.5), rel=0.15)


def test_an_interaction_of_numbers_is_learned():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 60_000))
    rate = np.where(a * b > 0, 0.12, 0.02)
    log = pl.DataFrame({"a": a, "b": b, "bid": 2.0, "outcome": random.random(len(a)) < rate})
    corners = pl.DataFrame({"a": [1.0, -1, 1, -1], "b": [1.0, -1, -1, 1]})
    found = bidsight.Scorer(bidsight.train(log, auction="first")).score(corners)["utility"]
    assert found.to_list() == pytest.approx([0.12, 0.12, 0.02, 0.02], rel=0.35)


def test_a_category_that_is_new_in_the_latest_rows_is_learned():
    auctions = draw()
    late = np.arange(len(auctions.bid)) >= 0.92 * len(auctions.bid)
    features = auctions.features.with_columns(launch=np.where(late, "new", "old"))
    auctions = replace(auctions, features=features, rival=auctions.rival * np.where(late, 0.4, 1))
    prices = score(bidsight.train(auctions.log()), auctions)["price_mean"].to_numpy()
    assert prices[late].mean() == pytest.approx(auctions.price[late].mean(), rel=0.25)


def test_a_model_that_fails_its_checks_leaves_the_previous_one(tmp_path):
    log = draw().log()
    version = bidsight.train(log.head(3_000), tmp_path / "model").manifest.version
    late = pl.int_range(pl.len()) >= 0.9 * pl.len()
    broken = log.with_columns(outcome=pl.col("outcome") * ~late)
    with pytest.raises(bidsight.TrainingError, match="not calibrated"):
        bidsight.train(broken, tmp_path / "model")
    with pytest.raises(bidsight.TrainingError, match="effective sample size"):
        bidsight.train(log.head(3_000), tmp_path / "model", min_effective_share=0.99)
    assert bidsight.Scorer(tmp_path / "model").version == version


@pytest.mark.parametrize("rows", [2, 12, 300])
def test_a_tiny_log_gives_finite_scores_and_no_correction(rows):
    log = draw(rows=rows).log().drop("timestamp")
    first = pl.int_range(pl.len()) < 2
    log = log.with_columns(
        won=(pl.col("won") == 1) | first,
        outcome=pl.when(first).then(pl.int_range(pl.len())).otherwise("outcome"),
    )
    trained = bidsight.train(log)
    assert trained.findings.correction == pytest.approx(1, abs=0.1)
    assert np.isfinite(bidsight.Scorer(trained).score(log)["price_std"].to_numpy()).all()


def test_an_unknown_device_or_setting_is_named():
    log = draw(rows=2_000).log()
    with pytest.raises(bidsight.InputError, match="Device 'abacus'"):
        bidsight.train(log, device="abacus")
    with pytest.raises(bidsight.InputError, match="sead"):
        bidsight.train(log, sead=1)


def test_a_log_without_features_gives_one_answer_for_all():
    auctions = draw(rows=60_000)
    trained = bidsight.train(auctions.log().select("bid", "won", "price", "outcome"))
    (result,) = bidsight.Scorer(trained).score([{"features": {}}])
    assert result["utility"] == pytest.approx(auctions.rate.mean(), rel=0.25)


def test_a_pair_that_stands_out_is_found_in_a_small_log():
    auctions = draw(rows=8_000)
    pair = auctions.features.select((pl.col("creative") == "c-2") & (pl.col("region") == "r-1"))
    inside = pair.to_series().to_numpy()
    lucky = inside & (np.random.default_rng(0).random(len(inside)) < 0.6)
    auctions = replace(auctions, outcome=auctions.outcome | lucky)
    utility = score(bidsight.train(auctions.log()), auctions)["utility_won"].to_numpy()
    assert utility[inside].mean() > 0.45
    assert utility[~inside].mean() < 0.1


def test_a_short_log_is_still_checked_on_held_out_outcomes():
    log = draw(rows=6_000).log().with_columns(timestamp=1.7e9 + pl.int_range(pl.len()))
    trained = bidsight.train(log)
    assert "wins in the last 30m" in trained.reading
    assert trained.findings.held_out.observed > 3


def test_traffic_that_is_never_won_gets_a_warning():
    auctions = draw(rows=6_000)
    wanted = np.arange(6_000) % 2
    features = auctions.features.with_columns(wanted=wanted)
    log = replace(auctions, features=features, bid=auctions.bid * wanted).log()
    assert "of kinds that the log almost never won" in bidsight.train(log).summary


def test_coarsely_rounded_prices_keep_their_tail():
    auctions = draw()
    auctions = replace(auctions, rival=np.ceil(2 * auctions.rival), bid=2 * auctions.bid)
    scores = score(bidsight.train(auctions.log()), auctions)
    assert scores["price_mean"].mean() == pytest.approx(auctions.price.mean(), rel=0.2)


def test_traffic_that_was_never_bid_on_does_not_run_away():
    auctions = draw(rows=40_000)
    skipped = auctions.features["region"].is_in(["r-1", "r-3", "r-4"]).to_numpy()
    auctions = replace(auctions, bid=auctions.bid * ~skipped)
    utility = score(bidsight.train(auctions.log()), auctions)["utility"].to_numpy()
    assert utility[skipped].mean() == pytest.approx(auctions.rate[skipped].mean(), rel=0.4)


def test_prices_in_billions_are_learned_as_small_ones_are():
    auctions = draw(rows=3_000)
    dear = replace(auctions, bid=auctions.bid * 2**32, rival=auctions.rival * 2**32)
    scores = score(bidsight.train(dear.log()), dear)
    assert scores["price_mean"].mean() == pytest.approx(dear.price.mean(), rel=0.3)
    assert 0.3 < (scores["price_std"] / scores["price_mean"]).mean() < 1.5
