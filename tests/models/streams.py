"""Simulated auctions as the online learner receives them."""

from dataclasses import dataclass, replace

import numpy as np

from bidsight_models.evidence import Auctions
from bidsight_models.frames import encode_frame


@dataclass(frozen=True)
class Stream:
    auctions: Auctions
    won: np.ndarray
    outcome: np.ndarray

    @classmethod
    def of(cls, scorer, drawn, *, start=0.0, bid=None):
        """What a bidder hears of `drawn`, at a thousand auctions a second."""
        bid = drawn.bid if bid is None else bid
        won = drawn.wins(bid)
        price = np.where(won & (drawn.world.auction == "second"), drawn.price, np.nan)
        # The simulator sorts by hour of the week, which a short stream would not show.
        order = np.random.default_rng(0).permutation(len(bid))
        ids = encode_frame(scorer.encoder, drawn.features)[order]
        time = start + np.arange(len(bid)) / 1000
        auctions = Auctions(ids, bid[order], drawn.floor[order], price[order], time)
        return cls(auctions, won[order], (won & (drawn.outcome == 1))[order])

    def __getitem__(self, rows):
        return Stream(self.auctions.take(rows), self.won[rows], self.outcome[rows])

    def batches(self, size):
        return [self[start : start + size] for start in range(0, len(self.won), size)]

    def without_outcomes(self, missing=True):
        return replace(self, outcome=self.outcome & ~np.asarray(missing))

    def teach(self, model):
        log_price = model.learn_prices(self.auctions, self.won)
        self.teach_outcomes(model, log_price)
        return model

    def teach_outcomes(self, model, log_price):
        won = self.won
        model.learn_outcomes(self.auctions.take(won), self.outcome[won], log_price[won])


def factors(model, ids):
    """The mean factors on the outcome's odds and on prices."""
    return np.exp(model.correction().shifts(ids)).mean(axis=0)
