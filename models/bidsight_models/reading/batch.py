"""Some rows of a table, and where they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import polars as pl

from bidsight_models import spelling
from bidsight_models.arrays import Bools, Ints
from bidsight_models.errors import InputError

FRAME = "the frame"
"""What messages call rows that came from no file."""
BLOCK_CHARACTERS = 2**24
"""About how much of a text file makes one batch."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file or frame."""

    frame: pl.DataFrame
    source: str = FRAME
    start: int = 0
    """How many rows of the source come before these."""
    lines: Ints | None = None
    """Each row's line in a text file."""
    closed: bool = False
    """Whether the source holds only wins whose attribution window had closed."""
    oddities: Mapping[str, int] = field(default_factory=dict)
    """What the user should hear about these rows, and how many it concerns."""

    def error(self, row: int, column: str, problem: str) -> InputError:
        """An error that says where a cell is."""
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        place = f"{self.source}, row {self.start + row + 1}{line}, column {column!r}"
        return InputError(f"{place}: {problem}")

    def refuse(self, wrong: Bools | pl.Series, column: str, problem: str) -> None:
        """Raise an error that shows the first wrong cell of a column, if there is one."""
        if wrong.any():
            row = int(np.argmax(wrong.fill_null(False) if isinstance(wrong, pl.Series) else wrong))
            value = self.frame[column][row]
            value = value.to_list() if isinstance(value, pl.Series) else value
            shown = "an empty cell" if value is None else repr(value)[:60]
            raise self.error(row, column, f"{shown} {problem}")

    def without_empty_rows(self) -> Batch:
        """The batch less its rows of bare separators, which spreadsheets leave behind."""
        if self.lines is None or {column.has_nulls() for column in self.frame} != {True}:
            return self
        empty = self.frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
        return self.without(empty, "rows with every cell empty (left out)")

    def without(self, rows: pl.Series, phrase: str) -> Batch:
        """The batch less some rows, which are counted among its oddities."""
        if not rows.any():
            return self
        return replace(
            self,
            frame=self.frame.filter(~rows),
            lines=None if self.lines is None else self.lines[~rows.to_numpy()],
            oddities={**self.oddities, phrase: int(rows.sum())},
        )


def series(name: str, values: Sequence[Any]) -> pl.Series:
    """A column of Python values. Mixed types become text, so that no large integer is rounded."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 and types <= {str, float, bool}:
        return pl.Series(name, values)
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values if value):
        return pl.Series(name, values, pl.Int64)
    if types & {list, tuple, np.ndarray}:
        return pl.Series(name, [_list_text(value) for value in values], pl.String)
    return pl.Series(name, [_text(value) for value in values], pl.String)


def _list_text(value: Any) -> str | None:
    """A list as text that `spelling.items` reads back. Polars builds list columns slowly."""
    if not isinstance(value, list | tuple | np.ndarray):
        return _text(value)
    return msgspec.json.encode([_text(item) for item in value]).decode()


def _text(value: Any) -> str | None:
    plain = value is None or isinstance(value, str | int | float | np.number | np.bool_)
    return spelling.category(value) if plain else str(value)
