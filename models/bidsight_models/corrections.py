"""The online correction as the scorer applies it: two shifts for each segment that has moved."""

from functools import cached_property
from math import log

import msgspec
import numpy as np
from numpy.typing import NDArray

from bidsight_models.arrays import Floats, Ints

BOUND = log(10)
"""No request's outcome odds or prices move by more than a factor of 10."""


class Correction(msgspec.Struct, frozen=True, dict=True):
    """Shifts of the outcome's log-odds and of the log price. A request gets the sum of its own."""

    model: str
    """The version of the bundle that it corrects."""
    everywhere: tuple[float, float] = (0.0, 0.0)
    segments: tuple[tuple[int, int, float, float], ...] = ()
    """Each segment's `start` and `stop` in table order, with its two shifts."""

    def __bool__(self) -> bool:
        return any(self.everywhere) or bool(self.segments)

    def shifts(self, ids: Ints) -> Floats:
        """`[rows, 2]`: what to add to the outcome's log-odds, and to the log price."""
        edges, pairs, everywhere, reach = self._table
        total = np.add.reduce(pairs[edges.searchsorted(ids, "right")], 1, initial=everywhere)
        shifts: Floats = np.ndarray((len(ids), 2), np.float64, total)
        return shifts if reach <= BOUND else np.minimum(np.maximum(shifts, -BOUND), BOUND)

    @cached_property
    def _table(self) -> tuple[Ints, NDArray[np.complex128], complex, float]:
        # A pair of shifts is one complex number, so that one look-up and one sum serve both.
        pairs = np.zeros(2 * len(self.segments) + 1, np.complex128)
        pairs[1::2] = [complex(*segment[2:]) for segment in self.segments]
        reach = np.abs(pairs).sum() + abs(everywhere := complex(*self.everywhere))
        # `edges.searchsorted(id, "right")` is 2k + 1 inside segment k, and even outside all.
        edges = np.array([segment[:2] for segment in self.segments], np.int32).ravel()
        return edges, pairs, everywhere, reach
