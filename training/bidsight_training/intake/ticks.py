"""Markets that trade in whole ticks, such as cents, where a bid often ties with a rival's."""

from typing import NamedTuple

import numpy as np

from bidsight_models.arrays import Floats

_SLACK = 1e-3
"""Of a tick. Amounts are stored as floats, and so miss the grid a little."""
_STRAY = 0.02
"""Of the commonest price's count. A rarer price may be a slip, and has no say in the tick."""
_FINEST_TICK = 0.005
"""Of the median price. Ties matter too little on a finer grid."""
_ON_GRID = 0.9
_MIN_WINS = 100
_MOST_TIES = 1.3
"""Over the wins by one tick. More than this are payments of the bid, at first price."""


class Ticks(NamedTuple):
    """The step of a market's bids and prices, and the share of ties that go to us."""

    size: float
    ties_won: float

    @property
    def edge(self) -> float:
        """How far past its amount a bid wins, if each price stands for half a tick both ways."""
        return (self.ties_won - 0.5) * self.size


def find_ticks(bid: Floats, price: Floats) -> Ticks | None:
    """The ticks of wins with these bids and market prices, if they are coarse enough to matter.

    Rivals bid our amount about as often as one tick less, so the two counts tell who wins ties.
    """
    if len(price) < _MIN_WINS:
        return None
    values, counts = np.unique(price, return_counts=True)
    common = values[counts > _STRAY * counts.max()]
    size = float(f"{np.diff(common, prepend=0).min():.4g}")
    if size < _FINEST_TICK * np.median(price):
        return None
    if not (_are_whole(bid / size) and _are_whole(price / size)):
        return None
    margin = np.round((bid - price) / size)
    ties = float((np.sum(margin == 0) + 1) / (np.sum(margin == 1) + 2))
    return Ticks(size, round(min(ties, 1.0), 3)) if ties < _MOST_TIES else None


def _are_whole(ticks: Floats) -> bool:
    return bool(np.mean(np.abs(ticks - np.round(ticks)) < _SLACK) >= _ON_GRID)
