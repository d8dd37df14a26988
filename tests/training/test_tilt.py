import numpy as np
import pytest
from scipy.special import expit

import bidsight
from bidsight_training.tilt import Sample, classes_without_anchors, fit_tilt

THETA = np.array([[0.4, -0.3], [-0.2, 0.5]])
ALPHA = np.array([0.0, 0.6])
ROWS = 60_000


def population(log_odds, seed):
    """Normal statistics, with classes drawn by `log_odds`, and the true log weights of both."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(ROWS, 2))
    chance = expit(log_odds(x))
    outcome = (random.random(ROWS) < chance).astype(float)
    sample = Sample(x, np.column_stack([1 - chance, chance]), np.zeros((ROWS, 2)), np.ones(ROWS))
    return sample, outcome, x @ THETA + ALPHA


def separable(x):
    return 5 * (x[:, 0] + x[:, 1])


def rare(x):
    return x[:, 0] - 4.3


def own(log_weights, outcome):
    return np.where(outcome == 1, log_weights[:, 1], log_weights[:, 0])


def tilted_traffic(log_odds, seed):
    sample, outcome, true = population(log_odds, seed)
    return Sample(sample.statistics, sample.eta, sample.offset, np.exp(own(true, outcome)))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_published_form_recovers_theta_and_alpha_given_anchor_sets(seed):
    wins, outcome, true = population(separable, seed)
    tilt = fit_tilt(wins, outcome, tilted_traffic(separable, seed + 10), by_class=True)
    theta = tilt.theta / tilt.spread[:, None]
    normalised = ALPHA - np.log(np.exp(own(true, outcome)).mean())
    assert theta == pytest.approx(THETA, abs=0.05)
    assert tilt.alpha - tilt.centre @ theta == pytest.approx(normalised, abs=0.06)
    assert np.exp(own(tilt.log_weights(wins), outcome)).mean() == pytest.approx(1)


def test_the_anchored_form_keeps_the_class_gap_and_matches_the_traffic():
    wins, outcome, _ = population(rare, 0)
    other = population(rare, 1)[0]
    gap = np.tile([0, np.log(2)], (ROWS, 1))
    wins = Sample(wins.statistics, wins.eta, gap, wins.weight)
    traffic = Sample(other.statistics + np.array([0, 0.5]), other.eta, gap, other.weight)
    log_weights = fit_tilt(wins, outcome, traffic, by_class=False).log_weights(wins)
    assert np.diff(log_weights) == pytest.approx(np.log(2))
    reached = np.average(wins.statistics, axis=0, weights=np.exp(own(log_weights, outcome)))
    assert reached == pytest.approx(traffic.statistics.mean(axis=0), abs=1e-3)


def test_the_anchor_check_names_the_classes_without_an_anchor_set():
    assert classes_without_anchors(population(separable, 0)[0]) == []
    assert classes_without_anchors(population(rare, 0)[0]) == [1]
    assert classes_without_anchors(population(lambda x: x[:, 0] / 5, 0)[0]) == [0, 1]


def test_an_anchor_set_on_which_a_statistic_is_constant_identifies_nothing():
    wins = population(separable, 0)[0]
    wins.statistics[wins.eta[:, 1] > 0.5, 1] = 1
    assert classes_without_anchors(wins) == [1]


def test_the_published_form_is_a_setting_and_warns_on_clicks(auctions, tmp_path):
    config = tmp_path / "published.toml"
    config.write_text(
        'min_effective_share = 0\n[tilt]\nform = "published"\nstatistics = ["price_mean"]'
    )
    bundle = bidsight.train(auctions.log().head(20_000), config=config)
    assert "not identified: no anchor set holds outcome 1" in bundle.summary
    scores = bidsight.Scorer(bundle).score(auctions.features.head(1000))
    for name in ("weight_negative", "weight_positive"):
        correlation = np.corrcoef(np.log(scores[name]), np.log(scores["price_mean"]))[0, 1]
        assert abs(correlation) > 0.999
