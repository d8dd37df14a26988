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
        pairs, everywhere, reach = self._table
        total = np.add.reduce(pairs.take(ids, mode="clip"), 1, initial=everywhere)
        shifts: Floats = np.ndarray((len(ids), 2), np.float64, total)
        return shifts if reach <= BOUND else np.minimum(np.maximum(shifts, -BOUND), BOUND)

    @cached_property
    def _table(self) -> tuple[NDArray[np.complex128], complex, float]:
        # A pair of shifts is one complex number, so that one look-up and one sum serve both.
        # The last id stands for all later ones, and pages that stay 0 take no memory.
        pairs = np.zeros(max((each[1] for each in self.segments), default=0) + 1, np.complex128)
        reach = abs(everywhere := complex(*self.everywhere))
        for start, stop, outcome, price in self.segments:
            pairs[start:stop] = pair = complex(outcome, price)
            reach += abs(pair)
        return pairs, everywhere, reach
