import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from bidsight_training.assessment import metrics


@pytest.mark.parametrize("seed", range(5))
def test_log_loss_and_auc_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    rate = random.random(500).round(1 + seed % 2)  # With ties, zeros and ones.
    outcome, weight = (random.random(500) < 0.1 + 0.6 * rate) * 1.0, random.lognormal(size=500)
    loss = metrics.mean(metrics.log_losses(outcome, rate), weight).value
    assert loss == pytest.approx(log_loss(outcome, rate, sample_weight=weight))
    area = roc_auc_score(outcome, rate, sample_weight=weight)
    assert metrics.auc(outcome, rate, weight) == pytest.approx(area)


def test_intervals_cover_the_truth_95_times_in_100():
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        rate, weight = random.beta(2, 30, 3000), random.lognormal(0, 0.5, 3000)
        outcome = (random.random(3000) < rate) * 1.0
        ratio, mean = (
            metrics.calibration(outcome, 0.7 * rate, weight),
            metrics.mean(outcome, weight),
        )
        covered.append([ratio.low < 0.7 < ratio.high, mean.low < 2 / 32 < mean.high])
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.02)


def test_without_outcomes_there_is_no_auc_and_no_calibration():
    zeros, ones = np.zeros(3), np.ones(3)
    assert metrics.auc(zeros, ones / 2, ones) is None
    assert metrics.calibration(zeros, ones / 2, ones) is None
