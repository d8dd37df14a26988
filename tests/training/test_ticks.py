import numpy as np
import pytest

from bidsight_training.intake.ticks import find_ticks


def auctions(tick, ties_won, bid_tick=None):
    random = np.random.default_rng(0)
    price, bid = random.lognormal(0, 0.6, (2, 40_000))
    price, bid = (np.round(x / step) * step for x, step in ((price, tick), (bid, bid_tick or tick)))
    won = (bid > price) | ((bid == price) & (random.random(len(bid)) < ties_won))
    return bid[won & (price > 0)], price[won & (price > 0)]


@pytest.mark.parametrize("ties_won", [0, 0.5, 1])
@pytest.mark.parametrize("tick", [0.01, 0.05, 0.1])
def test_the_tick_and_the_tie_rule_are_found_despite_stray_prices(tick, ties_won):
    bid, price = auctions(tick, ties_won)
    price[:5] *= 0.9871
    found = find_ticks(bid.astype(np.float32).astype(float), price)
    assert found == (tick, pytest.approx(ties_won, abs=0.12))


@pytest.mark.parametrize(("tick", "bid_tick"), [(1e-5, 1e-5), (0.001, 0.001), (0.1, 1e-5)])
def test_fine_prices_or_bids_have_no_ticks(tick, bid_tick):
    assert find_ticks(*auctions(tick, 0, bid_tick)) is None


def test_first_price_payments_are_not_taken_for_ties():
    bid, price = auctions(0.01, 0)
    price[::10] = bid[::10]
    assert find_ticks(bid, price) is None
