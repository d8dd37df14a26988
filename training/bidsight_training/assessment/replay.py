"""Replaying lower bids over wins with known prices and outcomes gives a log with a known truth."""

from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import lsqr

from bidsight_models.arrays import Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.matrices import one_hot

WIN_RATE = 0.4
JITTER = 0.5
"""The standard deviation of the replayed log bids around the usual ones."""
_PRIOR_ROWS = 30


def usual_bids(log: BidLog) -> Floats:
    """What the log tends to bid for each row's features, by ridge regression.

    A row's own bid won't do as the base of a replay: among wins it goes with the price, because
    only the high bids won the dear auctions.
    """
    features, log_bids = one_hot(log), np.log1p(1000 * log.bid)  # Finite for a bid of 0.
    effects = lsqr(features, log_bids - log_bids.mean(), damp=_PRIOR_ROWS**0.5, iter_lim=30)[0]
    usual: Floats = np.exp(log_bids.mean() + features @ effects) / 1000
    return usual


def replay(wins: BidLog, usual: Floats, random: np.random.Generator) -> BidLog:
    """The log of a bidder who bids around a fraction of `usual`, and wins `WIN_RATE` of `wins`.

    Given the features, the bids are pure chance. The prices set only their common level.
    """
    price = np.maximum(wins.price, wins.floor)
    bid = usual * random.lognormal(0, JITTER, len(wins))
    bid *= np.quantile((price / bid)[price > 0], WIN_RATE)
    won = bid > price
    return replace(
        wins,
        facts=replace(wins.facts, ticks=None),
        bid=bid,
        won=won,
        time=None,  # The judged rows come from all of the log, so no model may follow its end.
        price=np.where(won, wins.price, np.nan),
        outcome=np.where(won, wins.outcome, np.nan),
    )
