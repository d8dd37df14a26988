"""A table of ids in the order of their first mention, which forgets from its old end.

It is a chained hash table in NumPy, since a dict of tens of millions of ids would take several
times the memory. Each chain runs from new rows to old ones, so forgetting unlinks nothing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidsight_models.arrays import Ints


class Table:
    """Rows are numbered from 0 for ever. Those from `first` up to `end` are remembered."""

    def __init__(self, blank: Mapping[str, np.generic], capacity: int) -> None:
        """`blank` holds each column's first value. Lookups slow down past `capacity` rows."""
        blank = {"key": np.int64(0), "older": np.int64(0), **blank}
        columns = [(name, value.dtype) for name, value in blank.items()]
        self._blank = np.array(tuple(blank.values()), np.dtype(columns, align=True))
        self._rows: NDArray[Any] = np.empty(1024, self._blank.dtype)
        self._newest = np.full(capacity // 4 + 1, -1)
        self._base = self.first = self.end = 0

    @property
    def nbytes(self) -> int:
        return (self.end - self.first) * self._rows.itemsize

    def __getitem__(self, rows: Ints) -> NDArray[Any]:
        """A copy of these rows."""
        copied: NDArray[Any] = self._rows.take(rows - self._base)
        return copied

    def get(self, column: str, rows: Ints) -> NDArray[Any]:
        values: NDArray[Any] = self._rows[column][rows - self._base]
        return values

    def set(self, column: str, rows: Ints, values: Any) -> None:
        self._rows[column][rows - self._base] = values

    def fill(self, column: str, value: float) -> None:
        self._rows[column] = value

    def rows_for(self, keys: Ints) -> Ints:
        """The row of each key. New keys get new rows, in the order in which they come."""
        rows = self._find(keys)
        new = np.flatnonzero(rows < 0)
        if len(new):
            # A stable sort, as in `np.unique`, would take three times as long.
            new = new[keys[new].argsort()]
            starts = np.flatnonzero(np.append(True, np.diff(keys[new])))
            first, is_first = np.minimum.reduceat(new, starts), np.zeros(len(keys), bool)
            is_first[first] = True
            given = self.end - 1 + is_first.cumsum()[first]
            rows[new] = given.repeat(np.diff(starts, append=len(new)))
            self._append(keys[is_first])
        return rows

    def _find(self, keys: Ints) -> Ints:
        found = np.full(len(keys), -1)
        asking = np.arange(len(keys))
        rows = self._newest[keys % len(self._newest)]
        while (alive := rows >= self.first).any():
            asking, rows = asking[alive], rows[alive]
            hit = self.get("key", rows) == keys[asking]
            found[asking[hit]] = rows[hit]
            asking, rows = asking[~hit], self.get("older", rows[~hit])
        return found

    def _append(self, keys: Ints) -> None:
        self._make_room(len(keys))
        rows = np.arange(self.end, self.end + len(keys))
        self._rows[self.end - self._base :][: len(keys)] = self._blank
        self.end += len(keys)
        self.set("key", rows, keys)
        chains, order = np.divmod(
            np.sort(keys % len(self._newest) * len(keys) + rows - rows[0]), len(keys)
        )
        rows = rows[order]
        follows = np.append(False, chains[1:] == chains[:-1])
        self.set("older", rows, np.where(follows, np.roll(rows, 1), self._newest[chains]))
        last = ~np.roll(follows, -1)
        self._newest[chains[last]] = rows[last]

    def _make_room(self, count: int) -> None:
        if self.end + count - self._base <= len(self._rows):
            return
        kept = self._rows[self.first - self._base : self.end - self._base].view(np.uint8)
        self._rows.view(np.uint8)[: len(kept)] = kept
        self._base = self.first
        # In place, so that the memory is never needed twice. No view outlives a call.
        self._rows.resize((self.end + count - self.first) * 5 // 4 + 1024, refcheck=False)
