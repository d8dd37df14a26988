"""The market's formulas against SciPy's log-normal and adaptive quadrature."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit

from bidsight_models.bidding import best_bid
from bidsight_models.market import BEND_SCORES, Market

LOG_KNOTS = np.concatenate([[-15], np.linspace(-4, 6, 60), [15]])


def log_normal(location, scale, base, kappa, bend=None):
    scores = (LOG_KNOTS[None] - location) / scale
    return Market(LOG_KNOTS, scores, np.array([base]), kappa, bend)


def one(number):
    return np.array([float(number)])


def cases(count):
    random = np.random.default_rng(0)
    low, high = [-0.5, 0.4, -7, -0.8], [1.5, 0.9, -1, 0.8]
    return random.uniform(low, high, (count, 4)).tolist()


@pytest.mark.parametrize(("location", "scale", "base", "kappa"), cases(8))
def test_prices_and_rates_match_the_log_normal(location, scale, base, kappa):
    market, rival = (
        log_normal(location, scale, base, kappa),
        stats.lognorm(scale, 0, np.exp(location)),
    )
    for share in (0.02, 0.4, 0.97):
        bid, top = one(rival.ppf(share)), stats.norm.ppf(share)
        clicks = integrate.quad(lambda r: expit(base + kappa * r) * stats.norm.pdf(r), -12, top)[0]
        assert market.win_probability(bid) == pytest.approx(share)
        assert market.slope(bid) == pytest.approx(1 / scale)
        assert market.outcome_below(bid) == pytest.approx(clicks / share, rel=1e-3)
    floor = rival.ppf(0.3)
    mean = rival.expect(lambda price: max(price, floor))
    variance = rival.expect(lambda price: (max(price, floor) - mean) ** 2)
    found = market.moments(one(floor))
    assert found[0] == pytest.approx(mean, rel=0.005)
    assert found[1] == pytest.approx(variance**0.5, rel=0.03)


def test_a_bend_moves_the_log_odds():
    market = log_normal(0, 1, -4, 0.5, bend=0.2 * np.abs(BEND_SCORES))
    assert market.outcome_at_price(one(np.e)) == pytest.approx(expit(-4 + 0.5 + 0.2))


def test_a_shift_scales_prices_and_odds():
    shifted = log_normal(0, 0.7, -4, 0.5).shifted(one(1), one(0.4))
    expected = log_normal(0.4, 0.7, -3, 0.5)
    assert shifted.win_probability(one(2)) == pytest.approx(expected.win_probability(one(2)))
    assert shifted.outcome_below(one(2)) == pytest.approx(expected.outcome_below(one(2)))


def test_no_bid_wins_under_the_floor_or_at_zero():
    market = log_normal(0, 1, -4, 0)
    assert market.win_probability(one(1), one(1.01)) == 0
    assert market.win_probability(one(1), one(1)) == pytest.approx(0.5)
    assert market.win_probability(one(0)) == 0


@pytest.mark.parametrize("first_price", [0, 1])
@pytest.mark.parametrize("floor_share", [0, 0.3])
@pytest.mark.parametrize(("location", "scale", "base", "kappa"), cases(6))
def test_the_best_bid_matches_brute_force(location, scale, base, kappa, floor_share, first_price):
    market = log_normal(location, scale, base, kappa)
    worth = 1.5 * np.exp(location) / expit(base)
    floor, ceiling = np.exp(location + scale * stats.norm.ppf([floor_share, 0.98]))
    scores = stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000)
    rivals = np.exp(location + scale * scores)
    bids = np.maximum(rivals, floor)
    gains = np.cumsum(worth * expit(base + kappa * scores))
    costs = bids * np.arange(1, len(bids) + 1) if first_price else np.cumsum(bids)
    surplus = (gains - costs) / len(bids)
    best = surplus[bids <= ceiling].max()

    (bid,), (expected,) = best_bid(market, one(worth), one(floor), one(ceiling), one(first_price))
    earned = surplus[np.searchsorted(rivals, bid) - 1]
    assert floor <= bid <= ceiling
    assert earned >= 0.995 * best
    assert expected == pytest.approx(earned, rel=0.02)
    assert bid <= 1.001 * bids[surplus[bids <= ceiling].argmax()]


@pytest.mark.parametrize(
    ("worth", "floor", "ceiling"), [(0, 0, 9), (10, 1, 9), (1e4, 3, 2), (1e4, 0, 0)]
)
def test_no_bid_is_made_without_a_profit(worth, floor, ceiling):
    market = log_normal(0, 0.6, -4, 0.3)
    assert best_bid(market, one(worth), one(floor), one(ceiling), one(0)) == (0, 0)


def test_the_bid_does_not_run_away_when_outcomes_outgrow_prices():
    (bid,), _ = best_bid(log_normal(0, 0.3, -4, 0.9), one(60), one(0), one(2.5), one(0))
    assert 0 < bid <= 2.5
