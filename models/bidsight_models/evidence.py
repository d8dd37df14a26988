"""What one auction says about a correction: its log-likelihood's slope and curvature there."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, expit, logit, ndtr

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.market import Market

AUCTIONS_PER_TICK = 32
"""Learning keeps time in ticks: one expected outcome, or this many auctions."""
_FARTHEST_SCORE = 4.0
"""One absurd price counts for no more than an unusual one."""


@dataclass(frozen=True)
class Auctions:
    """Resolved auctions, the oldest first. Amounts are CPM, and NaN where unknown."""

    ids: Ints
    bid: Floats
    floor: Floats
    price: Floats
    """The market price of a win. A first-price payment is not one."""
    time: Floats
    """When the request was scored, in seconds."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Ints | Bools | slice) -> "Auctions":
        """These rows alone."""
        return Auctions(*(column[rows] for column in vars(self).values()))

    def reached_floor(self) -> Bools:
        """Which bids tell anything about rivals: those that are known, and not under the floor."""
        return (self.bid > 0) & ~(self.bid < self.floor)

    def rival_when_won(self, market: Market) -> tuple[Floats, Bools]:
        """What a win tells of the top rival bid: its amount (True), or an upper bound (False)."""
        floor = np.fmax(self.floor, 0)
        exact = (self.price > floor) & ~(self.price >= self.bid)
        at_floor = (self.price <= floor) & (floor > 0)
        return np.select([exact, at_floor], [self.price, floor], market.reach(self.bid)), exact


class Evidence(NamedTuple):
    """One entry for each auction, worked out at the shift that it now has."""

    slope: Floats
    information: Floats
    ticks: Floats
    happened: Bools
    """Whether the outcome followed, or the bid won."""
    chance: Floats
    """How likely that was, with the shift."""
    unshifted: Floats
    """How likely the bundle alone thought it."""


def expected_outcomes(market: Market, wins: Auctions) -> Floats:
    """P(outcome) of each win at its own price, or below its bid. NaN where it has neither."""
    rival, exact = wins.rival_when_won(market)
    known = np.nan_to_num(rival, nan=1.0)
    rate = market.outcome_at_price(known)
    if not exact.all():
        rate = np.where(exact, rate, market.outcome_below(known))
    return np.where(rival > 0, rate, np.nan)


def outcome_evidence(rate: Floats, outcome: Bools, shift: Floats) -> Evidence:
    """Evidence about the log-odds of wins for which the bundle expected `rate`.

    The information is the mean of the expected and the seen squared slope. With the expected one
    alone, wins judged before a threefold change would point to factors of 7.4 and 0.51. With the
    mean they point to 2.7 and 0.37, so they need not be judged again.
    """
    chance = expit(logit(rate) + shift)
    slope = outcome - chance
    return Evidence(slope, (chance * (1 - chance) + slope**2) / 2, chance, outcome, chance, rate)


def price_evidence(market: Market, auctions: Auctions, won: Bools, shift: Floats) -> Evidence:
    """Evidence about the log price, from bids that reached the floor.

    The rival's normal score is standard normal if the market is as thought, so the evidence is
    its expected value: the score itself for a seen price, and a tail's mean for a bound.
    """
    unshifted = market.win_probability(auctions.bid)
    market = replace(market, log_price=shift)
    rival, exact = auctions.rival_when_won(market)
    reach = market.reach(auctions.bid)
    score, at_bid = market.normal_score(np.stack([np.where(won, rival, reach), reach]))
    score = score.clip(-_FARTHEST_SCORE, _FARTHEST_SCORE)
    side = np.where(won, -1.0, 1.0)
    tail_mean = side * np.sqrt(2 / np.pi) / erfcx(side * score / np.sqrt(2))
    seen = won & exact
    steepness = _steepness(market)
    return Evidence(
        slope=steepness * np.where(seen, score, tail_mean),
        information=steepness**2 * np.where(seen, 1.0, tail_mean * (tail_mean - score)),
        ticks=np.full(len(won), 1 / AUCTIONS_PER_TICK),
        happened=won,
        chance=ndtr(at_bid),
        unshifted=unshifted,
    )


def _steepness(market: Market) -> Floats:
    """The normal score gained for each unit of log price, over the whole distribution.

    The slope at the price itself would do for a smooth distribution, but real prices are lumpy,
    and a weight that depends on the price would bias the estimate.
    """
    scores = market.scores[:, 1:-1].astype(np.float64)
    density = np.exp(-0.5 * scores**2) / np.sqrt(2 * np.pi)
    spread = np.asarray(np.trapezoid(density, market.log_knots[1:-1]))
    return 1 / np.maximum(spread, 0.1)
