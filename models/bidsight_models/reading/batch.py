"""Some rows of a table, and where they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import polars as pl

from bidsight_models import spelling
from bidsight_models.arrays import Bools, Ints
from bidsight_models.errors import InputError

BLOCK_CHARACTERS = 2**24
"""About how much of a text file makes one batch."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file or frame."""

    frame: pl.DataFrame
    source: str = "the frame"
    start: int = 0
    """How many rows of the source come before these."""
    lines: Ints | None = None
    """Each row's line in a text file."""
    closed: bool = False
    """Whether the source holds only wins whose attribution window had closed."""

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

    def without_empty_rows(self) -> "Batch":
        """The batch less its rows of bare separators, which spreadsheets leave behind."""
        if self.lines is None or not all(column.has_nulls() for column in self.frame):
            return self
        filled = self.frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        return replace(self, frame=self.frame.filter(filled), lines=self.lines[filled.to_numpy()])


def series(name: str, values: Sequence[Any]) -> pl.Series:
    """A column of Python values. Mixed types become text, so that no large integer is rounded."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 and types <= {str, float, bool}:
        return pl.Series(name, values)
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values if value):
        return pl.Series(name, values, pl.Int64)
    if types & {list, tuple, np.ndarray}:
        lists = [spelling.items(value) for value in values]
        return pl.Series(name, [_json(items) for items in lists], pl.String)
    return pl.Series(name, [_text(value) for value in values], pl.String)


def _json(items: list[str] | None) -> str | None:
    return None if items is None else msgspec.json.encode(items).decode()


def _text(value: Any) -> str | None:
    plain = value is None or isinstance(value, str | int | float | np.number | np.bool_)
    return spelling.category(value) if plain else str(value)
