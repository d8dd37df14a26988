import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import bidsight
from bidsight_training.simulator import WORLDS, Simulator


@pytest.fixture(scope="module")
def log(auctions):
    """With a model of the user's, and no timestamps, so that every win counts."""
    return auctions.log().with_columns(mine=auctions.rate).drop("timestamp").head(60_000)


def test_figures_agree_with_scikit_learn_on_the_scored_weights(bundle_path, log):
    log = log.with_columns(sample_weight=np.random.default_rng(0).integers(1, 5, len(log)))
    result = bidsight.evaluate(bundle_path, log, predictions="mine")
    wins = log.filter(won=1)
    scores = bidsight.Scorer(bundle_path).score(wins).with_columns(wins["mine"])
    outcome, weight = wins["outcome"], wins["sample_weight"]
    assert (result.rows, result.wins, result.outcomes) == (len(log), len(wins), outcome.sum())
    for models, w in ((result.on_wins, weight), (result.all_traffic, weight * scores["weight"])):
        assert list(models) == ["mine", "utility", "utility_won"]
        for name, accuracy in models.items():
            rate = scores[name]
            assert accuracy.log_loss == pytest.approx(log_loss(outcome, rate, sample_weight=w))
            assert accuracy.auc == pytest.approx(roc_auc_score(outcome, rate, sample_weight=w))
            assert accuracy.calibration.value == pytest.approx(w.dot(rate) / w.dot(outcome))


def test_a_model_that_is_right_for_all_traffic_is_too_high_on_the_wins(bundle_path, log):
    result = bidsight.evaluate(bundle_path, log, predictions="mine")
    assert result.on_wins["mine"].calibration.low > 1.2
    assert result.all_traffic["mine"].calibration.value == pytest.approx(1, abs=0.25)
    assert result.debiased
    assert result.notes == []


def test_predictions_may_have_the_name_of_a_score(bundle_path, log):
    result = bidsight.evaluate(bundle_path, log.rename({"mine": "utility"}), predictions="utility")
    assert list(result.on_wins) == ["utility (column)", "utility", "utility_won"]


def test_predictions_are_needed_on_the_wins_alone(bundle_path, log):
    sparse = log.with_columns(mine=pl.when(won=1).then("mine"))
    full, partial = (bidsight.evaluate(bundle_path, f, predictions="mine") for f in (log, sparse))
    assert full == partial


@pytest.mark.parametrize(("value", "said"), [(1.5, "1.5"), (-0.1, "-0.1"), (None, "empty")])
def test_a_prediction_that_is_no_probability_is_refused(bundle_path, log, value, said):
    row = log["won"].arg_max()
    wrong = log.with_columns(log["mine"].clone().scatter(row, value))
    with pytest.raises(bidsight.InputError, match=f"'mine'.*row {row + 1} .* {said}"):
        bidsight.evaluate(bundle_path, wrong, predictions="mine")


def test_a_log_without_wins_is_refused_and_one_without_outcomes_is_not(bundle_path, log):
    with pytest.raises(bidsight.InputError, match="no win with a known outcome"):
        bidsight.evaluate(bundle_path, log.filter(won=0))
    result = bidsight.evaluate(bundle_path, log.filter(outcome=0).head(50))
    assert result.on_wins["utility"].auc is None
    assert "With 0 outcomes" in result.notes[0]


def test_a_change_of_bidding_is_pointed_out(bundle_path, log):
    halved = pl.concat([log.filter(won=0), log.filter(won=1).gather_every(2)])
    assert "today's bidding" in bidsight.evaluate(bundle_path, halved).notes[0]


def test_the_log_is_read_as_the_training_log_was(auctions):
    log = auctions.log().head(10_000).filter(won=1).rename({"outcome": "sale"})
    bundle = bidsight.train(log, columns={"outcome": "sale"}, attribution_window="2h")
    result = bidsight.evaluate(bundle, log)
    assert result.wins == bundle.manifest.wins < len(log)
    assert bidsight.evaluate(bundle, log, attribution_window="0s").wins == len(log)
    assert result.all_traffic is None
    assert "not debiased: it was trained on wins alone" in result.notes[0]


def test_a_bundle_that_could_not_measure_the_bias_says_so():
    log = Simulator(WORLDS["first-price"]).draw(10_000).log()
    result = bidsight.evaluate(bidsight.train(log), log)
    assert not result.debiased
    assert result.all_traffic is not None
    assert "not debiased" in result.notes[0]
