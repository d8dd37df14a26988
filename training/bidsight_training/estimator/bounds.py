"""What each row of a bid log says about the top rival bid, and the prices worth resolving."""

from dataclasses import dataclass

import numpy as np

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_training.bidlog import BidLog

_QUANTILE_KNOTS = 18
_WIDEST_GAP = 0.4
_MAX_SPACED_KNOTS = 26
_MAX_LUMPS = 8
_LUMP_SHARE, _LUMP_WIDTH = 0.02, 0.004
_MIN_ROUNDED_VALUES = 4
_TAIL = np.log([1.6, 3, 6, 14])
_FAR = np.log(1e4)


@dataclass(frozen=True)
class Bounds:
    """The rival bid was `exact`ly `price`, or `under` it, or `over` it; or the row is silent."""

    price: Floats
    exact: Floats
    side: Floats
    """1 for under, −1 for over, else 0."""

    @classmethod
    def of(cls, log: BidLog) -> Bounds:
        """Read a log's rows.

        A price at or under the floor only shows that rivals bid less than the floor. A price of 0
        shows that they bid less than we did, and a bid under the floor shows nothing.
        """
        seen = (log.price > 0) & (log.won | (log.price > log.bid))
        at_floor = seen & (log.price <= log.floor * (1 + 1e-6))
        reach = (log.bid + log.facts.tie_edge) * (log.bid > 0)
        price = np.where(at_floor, log.floor, np.where(seen, log.price, reach))
        outbid = ~log.won & (log.bid >= log.floor)
        side = np.where(at_floor, 1, np.where(seen, 0, log.won * 1 - outbid)) * (price > 0)
        exact = (seen & ~at_floor).astype(np.float64)
        return cls(np.where(price > 0, price, 1), exact, side.astype(np.float64))


def choose_knots(log: BidLog) -> tuple[Floats, Floats]:
    """The log prices at which the price model may bend, and the share of lumps in each gap.

    Knots follow the quantiles of prices and bids, and bracket any single price that is frequent,
    since real prices are lumpy. They go on well past the highest bid.
    """
    bounds = Bounds.of(log)
    told = np.log(bounds.price[(bounds.exact > 0) | (bounds.side != 0)])
    told = told if len(told) else np.zeros(1)
    low, high = np.quantile(told, [0.001, 0.9995])
    count = min(int((high - low) / _WIDEST_GAP) + 2, _MAX_SPACED_KNOTS)
    values, counts = np.unique(bounds.price[bounds.exact > 0], return_counts=True)
    rounded = _one_tick_apart(values)
    lumps = _lumps(values, counts, rounded)
    chosen = [value + side for value in lumps for side in (-_LUMP_WIDTH, _LUMP_WIDTH)]
    quantiles = np.quantile(told, np.linspace(0.02, 0.98, _QUANTILE_KNOTS))
    for candidates, room in ((quantiles, 0.04), (np.linspace(low, high, count), _WIDEST_GAP / 2)):
        for knot in candidates:
            # A rounded price stands for those around it, so knots go halfway between such prices.
            gap = np.searchsorted(values, np.exp(knot)) - 1
            if 0 <= gap < len(rounded) and rounded[gap]:
                knot = np.log(values[gap : gap + 2].mean())
            if all(abs(knot - other) > room for other in chosen):
                chosen.append(knot)
    inner = np.unique(np.round(chosen, 6))
    below, above = np.array([_FAR, _TAIL[2], _TAIL[0]]), np.append(_TAIL, _FAR)
    edges = np.concatenate([inner[0] - below, inner, inner[-1] + above])
    shares = np.zeros(len(edges) - 1)
    for value, share in lumps.items():
        shares[np.searchsorted(edges, value) - 1] = share
    return edges, shares


def _one_tick_apart(values: Floats) -> Bools:
    """Which neighbours among sorted distinct prices are as close as their rounding allows."""
    steps = np.diff(values)
    tick = steps.min() if len(values) >= _MIN_ROUNDED_VALUES else 0
    close: Bools = steps < 1.5 * tick
    return close


def _lumps(values: Floats, counts: Ints, rounded: Bools) -> dict[float, float]:
    """The log and the share of each price that is frequent, and not just through rounding."""
    neighbours = np.maximum(np.append(counts[1:] * rounded, 0), np.append(0, counts[:-1] * rounded))
    return {
        float(np.log(values[at])): counts[at] / counts.sum()
        for at in np.argsort(-counts, kind="stable")[:_MAX_LUMPS]
        if counts[at] >= max(_LUMP_SHARE * counts.sum(), 20, 2 * neighbours[at])
    }
