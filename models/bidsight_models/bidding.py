"""The bid that maximises expected profit.

    surplus(b) = ∫₀ᵇ (worth · P(outcome | x, m) − pay) dF(m | x),   floor ≤ b ≤ ceiling

where pay is b at first price and max(m, floor) at second price. Bidding worth · utility is best
only at second price with κ = 0.

The gaps between the market's knots are cut into cells, across each of which the surplus is taken
to be straight. No cell straddles a lump, and all rows share them, so one product scores them all.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from bidsight_models.arrays import Floats
from bidsight_models.market import Market

TOLERANCE = 0.001
"""The bid is the lowest within this share of the best surplus, whose top is often very flat.

Each bundle keeps the share that it was trained with, so that an upgrade doesn't raise its bids.
"""
_CELL_WIDTH = 0.08
_MOST_CELLS, _MOST_OUTER_CELLS = 10, 3
_OUTER_GAPS = [0, -4, -3, -2, -1]
"""These lie beyond all but a stray price of the log."""
_NEVER = np.array(1e-24, np.float32)
"""A smaller chance counts as none, since the smallest floats are slow on some processors."""
_ZERO, _TINY = (np.array(each, np.float32) for each in (0, 1e-20))
"""NumPy takes arrays more quickly than Python's numbers."""


class Curve(NamedTuple):
    """The surplus of rising bids from the floor on, as `[cells, rows]` in units of `level`."""

    level: Floats
    """Each row's factor on the training log's prices."""
    bids: Floats
    surplus: Floats
    slope: Floats
    """Of the surplus, in the cell under each bid."""
    gain: Floats
    """What an impression won in that cell is worth."""


class _Cells(NamedTuple):
    """The first cell is empty. It stands for all bids up to the floor."""

    at_edges: Floats
    """Each knot's weight in the score of each edge."""
    at_middles: Floats
    edges: Floats
    middles: Floats
    widths: Floats
    summing: Floats


def best_bid(
    market: Market,
    worth: Floats,
    floor: Floats | None,
    ceiling: Floats,
    first_price: Floats | None,
    tolerance: float = TOLERANCE,
) -> tuple[Floats, Floats]:
    """Each row's best bid and its surplus: 0 where no bid makes a profit, NaN where `worth` is."""
    level, bids, surplus, slope, gain = surplus_curve(market, worth, floor, ceiling, first_price)
    target = (1 - tolerance) * np.maximum.reduce(surplus)
    excess = surplus - target
    lowest = (excess >= _ZERO).argmax(0), np.arange(len(worth))
    bid = (bids - excess / np.maximum(slope, _TINY))[lowest]
    # No bid pays that exceeds the worth of the best impression that it could win.
    bid = np.minimum(level * np.minimum(bid, np.maximum.reduce(gain)), ceiling)
    if floor is None and not market.tie_edge:
        return bid, level * target
    floor = 0 * worth if floor is None else floor
    bid = np.maximum(bid, floor)
    pays, none = (np.minimum(target, bid) > 0) & (floor <= ceiling), 0 * worth
    expected = level * np.maximum(target, surplus[0])
    return np.where(pays, bid, none), np.where(pays, expected, none)


def surplus_curve(
    market: Market, worth: Floats, floor: Floats | None, ceiling: Floats, first_price: Floats | None
) -> Curve:
    """`worth` is 1000 × the value of an outcome, and `first_price` 1 or 0. None stands for 0s."""
    cells, scores = _cells(market.log_knots.tobytes()), market.scores.T
    level: Any = np.exp(market.log_price)
    if edge := market.tie_edge:  # The search is over the rival bids that ours reach.
        ceiling = np.maximum(ceiling + edge, 0)
        floor = None if floor is None else np.maximum(floor + edge, 0) * (floor > 0)
    worth, ceiling = (worth / level).astype(np.float32), (ceiling / level).astype(np.float32)
    wins = np.maximum(ndtr(cells.at_edges.dot(scores)), _NEVER)
    gain = worth * market.outcome_at_score(cells.at_middles.dot(scores))
    if edge and first_price is not None:
        gain = gain + first_price * edge / level
    slope = (wins[1:] - wins[:-1]) * (gain - cells.middles) / cells.widths
    bids = np.minimum(cells.edges, ceiling)
    if floor is not None or first_price is not None:
        # Where the bid itself is paid, raising it also costs more on all that was won already.
        raised = (wins[1:] + wins[:-1]) / 2
    if floor is not None:
        floor = (floor / level).astype(np.float32)
        under, bids = np.minimum(cells.edges, floor), np.maximum(bids, floor)
        at_floor = np.add.reduce((slope - raised) * (under[1:] - under[:-1]))
    if first_price is not None:
        slope -= first_price.astype(np.float32) * raised
    gained = slope * (bids[1:] - bids[:-1])
    if floor is not None:
        gained[0] = at_floor
    if edge:
        bids = bids - edge / level
    return Curve(level, bids[1:], cells.summing.dot(gained), slope, gain)


@lru_cache(maxsize=8)
def _cells(log_knots: bytes) -> _Cells:
    knots = np.frombuffer(log_knots)
    counts = np.minimum(np.ceil(np.diff(knots) / _CELL_WIDTH), _MOST_CELLS).astype(int)
    counts[_OUTER_GAPS] = np.minimum(counts[_OUTER_GAPS], _MOST_OUTER_CELLS)
    places = np.concatenate([[0, 0], np.repeat(1 / counts, counts).cumsum()])
    at_edges = np.maximum(1 - np.abs(places[:, None] - np.arange(len(knots))), 0)
    edges = np.exp(at_edges @ knots[:, None])
    edges[:2], widths = 0, np.diff(edges, axis=0)
    widths[0] = 1
    middles = [(each[1:] + each[:-1]) / 2 for each in (at_edges, edges)]
    parts = at_edges, middles[0], edges, middles[1], widths, np.tri(len(widths))
    return _Cells(*(part.astype(np.float32) for part in parts))
