"""What a log can show of the selection bias and, where it can't, why not."""

from dataclasses import dataclass, replace

import numpy as np

from bidsight_models.errors import InputError
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Config

MIN_PRICES = 30
MIN_PRICED_SHARE = 0.05
MAX_DISORDER = 0.05
"""The share of wins whose price may lie well above the bid before prices stop being evidence."""
MIN_BID_VARIATION = 0.1
"""The least standard deviation of the log bid, given the features, that can reveal the bias."""


@dataclass(frozen=True)
class Design:
    """The kind of experiment that a log amounts to."""

    losses_known: bool
    prices_seen: bool
    own_signal: bool
    """Whether to allow for our bids having used a signal that the log lacks."""
    unmeasured: str | None = None
    """Why the bias can't be measured."""

    def failing(self, reason: str) -> Design:
        """The design with this reason, unless it has one already."""
        return replace(self, unmeasured=self.unmeasured or reason)

    def given_bid_variation(self, variation: float) -> Design:
        """Without prices, only the variation of our own bids can show the bias."""
        if self.prices_seen or variation >= MIN_BID_VARIATION:
            return self
        return self.failing(
            f"the log has no market prices, and for the same features our bids vary too little "
            f"(by {variation:.0%}). Add random jitter of 30% or more to some of them"
        )


def assess(log: BidLog, sample: BidLog, config: Config) -> Design:
    """Judge a log from a `sample` of its rows."""
    all_won = bool(log.won.all())
    if config.complete and not all_won:
        lost = np.count_nonzero(~log.won)
        raise InputError(f"--complete says that no bid was lost, but {lost:,} were. Leave it out.")
    priced = sample.won & (sample.price > sample.floor)
    prices_seen = priced.sum() >= max(MIN_PRICES, MIN_PRICED_SHARE * sample.won.sum())
    design = Design(
        losses_known=config.complete or not all_won,
        prices_seen=bool(prices_seen),
        own_signal=bool(prices_seen) and not config.random_bids,
    )
    disorder = np.mean(sample.price[priced] > 1.05 * sample.bid[priced]) if prices_seen else 0
    if not design.losses_known:
        return design.failing(
            "the log holds wins alone. Its rates are still biased and its prices are cut off at "
            "our bids. Add the lost bids, or pass --complete if none was lost"
        )
    if disorder > MAX_DISORDER:
        return design.failing(
            f"the price is above the bid on {disorder:.0%} of the wins, so bids did not decide "
            "these auctions. Check that `price` is the market price, without fees"
        )
    if not prices_seen and not config.random_bids:
        return design.failing(
            "the log has too few market prices or none, so what rivals knew can't be told from "
            "what our own bids knew. Log the minimum to win as `price`, or pass --random-bids if, "
            "for the same features, the bids varied only at random"
        )
    return design
