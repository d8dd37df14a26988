import cvxpy as cp
import numpy as np
import pytest
from scipy.special import logit, ndtr, xlogy

from bidsight_models.errors import InputError
from bidsight_models.market import Market
from bidsight_training.robust.contexts import (
    MULTIPLIERS,
    choose_multiplier,
    mix_radius,
    multiplier_surplus,
    pool_contexts,
    worst_mix,
    worst_regrets,
)


def test_the_worst_mix_matches_the_check_values_and_cvxpy():
    shares, regrets = np.array([0.7, 0.2, 0.1]), np.array([0.0, 1, 3])
    mix = worst_mix(shares, regrets, 0.1)
    assert mix == pytest.approx([0.526255, 0.198443, 0.275303], abs=1e-6)
    p = cp.Variable(3)
    bounds = [cp.sum(p) == 1, cp.sum(cp.rel_entr(shares, p)) <= 0.1]
    best = cp.Problem(cp.Maximize(regrets @ p), bounds).solve(cp.CLARABEL)
    assert [mix @ regrets, best] == pytest.approx([1.024351] * 2, abs=1e-6)


def test_the_radius_holds_the_true_mix():
    radius = mix_radius(2, 1000, 0.95)
    assert radius == pytest.approx(0.0168, abs=1e-4)
    seen = np.random.default_rng(0).multinomial(1000, [0.9, 0.1], 2000) / 1000
    assert (xlogy(seen, seen / [0.9, 0.1]).sum(axis=1) <= radius).mean() >= 0.95


@pytest.mark.parametrize(
    ("periods", "expected"), [(10, 37.27), (50, 25.22), (100, 23.15), (1e3, 21.28), (1e5, 20.77)]
)
def test_example_3_5(periods, expected):
    stock = np.append(np.linspace(expected - 1, expected + 1, 201), [20, 30, 45, 60])[:, None]
    medians = np.array([20, 60])
    score = np.log(stock / medians) / 0.25
    sold = stock * ndtr(-score) + medians * np.exp(0.25**2 / 2) * ndtr(score - 0.25)
    worst = worst_regrets(stock - 2 * sold, np.array([0.9, 0.1]), mix_radius(2, periods, 0.95))
    assert stock[worst.argmin(), 0] == pytest.approx(expected, abs=0.02)


def surplus_at(medians, first_price, floor=0.0, value=0.3):
    """Rivals bid log-normally with a spread of 0.5, and 1% of impressions are clicked."""
    knots, ones = np.linspace(-6, 6, 25), np.ones(len(medians))
    market = Market(knots, (knots - np.log(medians)[:, None]) / 0.5, logit(0.01) * ones, 0.0)
    return multiplier_surplus(
        market, 0.01 * ones, value, floor * ones, 99 * ones, first_price * ones
    )


@pytest.mark.parametrize("first_price", [0, 1])
def test_surplus_matches_simulated_auctions(first_price):
    price = np.maximum(np.random.default_rng(1).lognormal(np.log(2), 0.5, 50_000), 1.2)
    bids = 3 * MULTIPLIERS[:, None]
    simulated = ((bids >= price) * (3 - (bids if first_price else price))).mean(axis=1)
    assert surplus_at([2.0], first_price, 1.2)[0] == pytest.approx(simulated, abs=0.02)


def test_few_periods_guard_the_rare_context_and_many_follow_the_mix():
    arguments = (surplus_at([0.3, 1.5], 1), np.array([950, 50]), ["cheap", "dear"])
    few, many = (choose_multiplier(*arguments, periods, 0.95) for periods in (1, 10**7))
    cheap, dear = few.contexts
    assert cheap.best_multiplier <= few.usual_multiplier < few.multiplier < dear.best_multiplier
    assert cheap.regret == pytest.approx(dear.regret, rel=0.1)
    assert few.worst_regret < few.usual_worst_regret
    assert many.multiplier == pytest.approx(many.usual_multiplier, rel=0.02)


def test_second_price_without_hidden_signals_is_best_bid_truthfully():
    advice = choose_multiplier(surplus_at([1.5, 3], 0), np.array([50, 50]), "ab", 1, 0.95)
    assert advice.multiplier == pytest.approx(1, abs=0.02)


def test_small_contexts_are_pooled():
    codes, names = pool_contexts(np.repeat([0, 1, 2, 3], [5, 40, 2, 30]), "abcd")
    assert dict(zip(names, np.bincount(codes), strict=True)) == {"b": 40, "d": 30, "(other)": 7}
    with pytest.raises(InputError, match="not enough data"):
        pool_contexts(np.repeat([0, 1], [500, 5]), "ab")


def test_a_value_that_buys_nothing_is_refused():
    with pytest.raises(InputError, match="out of line with the prices"):
        choose_multiplier(surplus_at([1, 2], 1, 1, value=1e-6), np.array([50, 50]), "ab", 1, 0.95)
