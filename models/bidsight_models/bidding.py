"""The bid that maximises expected profit.

    surplus(b) = ∫₀ᵇ (worth · P(outcome | x, m) − pay) dF(m | x),   floor ≤ b ≤ ceiling

where pay is b at first price and max(m, floor) at second price. Bidding worth · utility is best
only at second price with κ = 0.
"""

import numpy as np
from scipy.special import ndtr

from bidsight_models.arrays import Floats
from bidsight_models.market import TINY_PRICE, Market

TOLERANCE = 0.01
"""The bid is the lowest within this share of the best surplus, whose top is often very flat."""
_SPAN = 1e-3
"""The search reaches from the highest sensible bid down to this share of it."""
_GRID = np.linspace(1, 0, 56)[:, None] ** 1.5
"""Where the candidates lie between the highest (0) and the lowest (1), on the log scale."""


def best_bid(
    market: Market, worth: Floats, floor: Floats, ceiling: Floats, first_price: Floats
) -> tuple[Floats, Floats]:
    """Each row's best bid and its expected surplus, or two zeros where no bid makes a profit.

    `worth` is 1000 × the value of an outcome, and `first_price` is 1 or 0.
    """
    # No bid pays that exceeds the worth of the best impression that it could win.
    dearest = market.normal_score(ceiling) if market.kappa > 0 else market.scores[:, 1]
    highest = np.minimum(ceiling, worth * market.outcome_at_score(dearest))
    highest = np.maximum(np.maximum(highest, floor), TINY_PRICE)
    top = np.log(highest)
    log_bids = top - _GRID * (top - np.log(np.maximum(floor, highest * _SPAN)))
    bids = np.exp(log_bids)
    surplus = surplus_curve(market, bids, market.score_of_log(log_bids), worth, first_price)

    target = (1 - TOLERANCE) * surplus.max(axis=0)
    rows = np.arange(len(worth))
    above = (surplus >= target).argmax(axis=0)
    below = np.maximum(above - 1, 0)
    reached, short = surplus[above, rows], surplus[below, rows]
    back = (reached - target) * (above > 0) / np.maximum(reached - short, 1e-300)
    bid = bids[above, rows] * (1 - back) + bids[below, rows] * back
    pays = (target > 0) & (floor <= ceiling) & (ceiling > 0)
    return (
        np.where(pays, np.minimum(np.maximum(bid, floor), ceiling), 0),
        np.where(pays, reached - back * (reached - short), 0),
    )


def surplus_curve(
    market: Market, bids: Floats, scores: Floats, worth: Floats, first_price: Floats
) -> Floats:
    """The surplus of rising `[candidates, rows]` bids. Rival bids under the first pay the first."""
    wins = ndtr(scores)
    gained = np.empty_like(wins)
    gained[0] = wins[0] * (worth * market.outcome_below_score(scores[0]) - bids[0])
    margin = worth * market.outcome_at_score((scores[1:] + scores[:-1]) / 2)
    margin -= (bids[1:] + bids[:-1]) / 2
    gained[1:] = (wins[1:] - wins[:-1]) * margin
    # At first price a higher bid also costs more on all that a lower one would have won.
    gained[1:] -= first_price / 2 * (bids[1:] - bids[:-1]) * (wins[1:] + wins[:-1])
    return gained.cumsum(axis=0)
