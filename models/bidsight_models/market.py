"""What the bundle says of an auction: how the top rival bid m is spread, and outcomes with it.

    P(m < price | x) = Φ(r),  with the normal score r linear in ln(price) between fixed knots
    logit P(outcome | x, m) = base_log_odds + κ r + bend(r)

The market price is the greater of m and the floor. Every method works on all rows at once.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

from bidsight_models.arrays import Floats

TINY_PRICE = 1e-30
BEND_SCORES = np.linspace(-3, 3, 25)
TAIL = 3e-5
"""Moments leave out this share of the dearest prices: float32 can't resolve a thinner tail."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_NODES = (1 - _NODES) / 2
_REACH = 5.5
"""Normal scores further out than this carry no weight worth integrating."""


def price_levels(log_knots: Floats) -> Floats:
    """The price that stands for each gap between knots.

    The outer knots lie very far out, so that any bid has a score. Their gaps count at the inner
    knot, which keeps the moments finite although the upper tail is never seen.
    """
    middles = (log_knots[1:] + log_knots[:-1]) / 2
    middles[0], middles[-1] = log_knots[1], log_knots[-2]
    levels: Floats = np.exp(middles)
    return levels


def price_effect(score: Floats, kappa: float, bend: Floats | None) -> Floats:
    """κ r + bend(r), where `bend` holds the values at `BEND_SCORES`."""
    return kappa * score if bend is None else kappa * score + np.interp(score, BEND_SCORES, bend)


def win_chance(score: Floats, bid: Floats, floor: Floats | None) -> Floats:
    """P(win) of a bid with this normal score. A bid of 0, or one under the floor, never wins."""
    chance: Floats = ndtr(score) * (bid > 0 if floor is None else (bid > 0) & (bid >= floor))
    return chance


@dataclass(slots=True)
class Market:
    """The auctions of several requests, one for each row of `scores`."""

    log_knots: Floats
    scores: Floats
    base_log_odds: Floats
    kappa: float
    bend: Floats | None = None
    log_price: Floats | float = 0.0
    """How far rival bids have moved since training."""
    tie_edge: float = 0.0
    """As in the manifest."""

    def shifted(self, log_odds: Floats, log_price: Floats) -> Market:
        """The market with outcome odds times exp(`log_odds`) and prices times exp(`log_price`)."""
        odds, price = self.base_log_odds + log_odds, self.log_price + log_price
        return Market(
            self.log_knots, self.scores, odds, self.kappa, self.bend, price, self.tie_edge
        )

    def reach(self, bid: Floats) -> Floats:
        """The rival bid up to which ours wins."""
        return bid + self.tie_edge if self.tie_edge else bid

    def normal_score(self, price: Floats) -> Floats:
        """r for one price a row, or for a `[prices, rows]` array."""
        log_price = np.log(np.maximum(price, TINY_PRICE))
        rows, knots = self.scores.shape
        places = np.arange(rows * knots, dtype=np.float64)
        place = np.interp(log_price - self.log_price, self.log_knots, places[:knots])
        place += places[::knots]
        # Transposed, the places rise, which makes the look-up several times quicker.
        score: Floats = np.interp(place.T, places, self.scores.ravel()).T
        return score

    def slope(self, price: Floats) -> Floats:
        """dr / d ln(price)."""
        log_price = np.log(np.maximum(price, TINY_PRICE)) - self.log_price
        gap = np.searchsorted(self.log_knots[1:-1], log_price, side="right")
        rows = np.arange(len(self.scores))
        rise = self.scores[rows, gap + 1] - self.scores[rows, gap]
        slope: Floats = rise / np.diff(self.log_knots)[gap]
        return slope

    def win_probability(self, bid: Floats, floor: Floats | None = None) -> Floats:
        """P(win)."""
        return win_chance(self.normal_score(self.reach(bid)), bid, floor)

    def outcome_at_price(self, price: Floats) -> Floats:
        """P(outcome | x, m = price)."""
        return self.outcome_at_score(self.normal_score(price))

    def outcome_below(self, bid: Floats) -> Floats:
        """P(outcome | x, m < bid): the rate among the wins of that bid."""
        return self.outcome_below_score(self.normal_score(bid))

    def outcome_at_score(self, score: Floats) -> Floats:
        """P(outcome | x, r = score)."""
        base = self.base_log_odds.astype(score.dtype, copy=False)
        rate: Floats = expit(base + price_effect(score, self.kappa, self.bend))
        return rate

    def outcome_below_score(self, score: Floats) -> Floats:
        """P(outcome | x, r < score), by Gauss-Legendre quadrature."""
        top = np.maximum(np.minimum(score, _REACH), -_REACH)
        nodes = top - _NODES[:, None] * (np.maximum(top, 0) + _REACH)
        density = np.exp(-0.5 * nodes * nodes)
        rate: Floats = (_WEIGHTS @ (density * self.outcome_at_score(nodes))) / (_WEIGHTS @ density)
        return rate

    def moments(self, floor: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of the market price, max(m, floor)."""
        below = np.minimum(ndtr(self.scores, dtype=np.float64) + TAIL, 1)
        below[:, 0], below[:, -1] = 0, 1
        mass = below[:, 1:] - below[:, :-1]
        levels = np.multiply.outer(np.exp(self.log_price), price_levels(self.log_knots))
        prices = np.maximum(levels, floor[:, None])
        mean = np.vecdot(mass, prices)
        return mean, np.sqrt(np.abs(np.vecdot(mass, (prices - mean[:, None]) ** 2)))
