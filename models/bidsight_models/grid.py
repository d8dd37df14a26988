"""Markets that trade in whole ticks, such as cents, where a bid often ties with a rival's."""

import msgspec
import numpy as np

from bidsight_models.arrays import Bools, Floats

_SLACK = 1e-3
"""Of a tick. Amounts are stored as floats, and so miss the grid a little."""
_STRAY = 0.02
"""Of the commonest price's count. A rarer price may be a slip, and has no say in the tick."""
_FINEST_TICK = 0.005
"""Of the median price. Ties matter too little on a finer grid."""
_ON_GRID = 0.9
_MIN_WINS = 100


class PriceGrid(msgspec.Struct, frozen=True):
    """The price model is smooth, so each price on the grid stands for half a tick to both sides."""

    tick: float
    ties_won: float
    """The share of ties that go to us."""

    def reach(self, bid: Floats) -> Floats:
        """The smooth price up to which a bid wins."""
        ticks = bid / self.tick
        reach = np.floor(ticks + _SLACK) + 0.5 - _is_whole(ticks) * (1 - self.ties_won)
        return np.where(bid > 0, self.tick * reach, bid)


def find_grid(bid: Floats, price: Floats) -> PriceGrid | None:
    """The grid of wins with these bids and market prices, if it is coarse enough to matter.

    Rivals bid our amount about as often as one tick less, so the two counts tell who wins ties.
    """
    if len(price) < _MIN_WINS:
        return None
    values, counts = np.unique(price, return_counts=True)
    common = values[counts > _STRAY * counts.max()]
    tick = float(f"{np.diff(common, prepend=0).min():.4g}")
    if tick < _FINEST_TICK * np.median(price):
        return None
    if min(_is_whole(amounts / tick).mean() for amounts in (bid, price)) < _ON_GRID:
        return None
    margin = np.round((bid - price) / tick)
    tied, next_lower = np.count_nonzero(margin == 0), np.count_nonzero(margin == 1)
    return PriceGrid(tick, round(min(int(tied + 1) / int(next_lower + 2), 1.0), 3))


def _is_whole(ticks: Floats) -> Bools:
    whole: Bools = np.abs(ticks - np.round(ticks)) < _SLACK
    return whole
