import numpy as np
import pytest
from scipy import stats

from bidsight_models.grid import PriceGrid, find_grid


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
    grid = find_grid(bid.astype(np.float32).astype(float), price)
    assert (grid.tick, grid.ties_won) == (tick, pytest.approx(ties_won, abs=0.12))


@pytest.mark.parametrize(("tick", "bid_tick"), [(1e-5, 1e-5), (0.001, 0.001), (0.1, 1e-5)])
def test_fine_prices_or_bids_have_no_grid(tick, bid_tick):
    assert find_grid(*auctions(tick, 0, bid_tick)) is None


@pytest.mark.parametrize("ties_won", [0, 1])
def test_a_bid_reaches_as_far_as_it_beats_rounded_rivals(ties_won):
    rival = stats.lognorm(0.6)
    rounded = np.round(rival.ppf((np.arange(100_000) + 0.5) / 100_000), 1)
    bids = np.array([0, 0.3, 0.7, 0.71, 0.79, 0.8, 2.3])
    beaten = [np.mean(rounded <= bid if ties_won else rounded < bid) for bid in bids]
    assert rival.cdf(PriceGrid(0.1, ties_won).reach(bids)) == pytest.approx(beaten, abs=1e-4)
