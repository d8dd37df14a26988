"""The columns that the analyses read, from files or frames."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.errors import InputError
from bidsight_models.reading import cells
from bidsight_models.roles import find_column
from bidsight_models.spelling import FLAGS
from bidsight_models.tables import Batch, Sources, read_table
from bidsight_training.robust.policy import Labelled

_LARGEST = 1e15
_GLOBE = [("lat", "lon"), ("lat", "lng"), ("latitude", "longitude")]
_POINTS = [("x", "y"), ("anchor_x", "anchor_y"), *_GLOBE]
_SECONDS_ONE_WAY = {"rtt": 0.5, "rtt_ms": 0.5e-3, "tdoa": 1.0, "tdoa_ms": 1e-3}


class Table:
    """A whole table. Rows with an empty cell in a `needed` column are left out, and counted."""

    def __init__(self, sources: Sources) -> None:
        self.batch: Batch = read_table(sources)
        if not self.batch.frame.height:
            raise InputError(f"There is not enough data: {self.batch.source} has no rows.")
        self.complete: Bools = np.ones(self.batch.frame.height, dtype=bool)

    @property
    def skipped(self) -> int:
        return int(np.count_nonzero(~self.complete))

    def first_of(self, names: Iterable[str]) -> str | None:
        """The first of these columns that the table has."""
        found = (find_column(name, self.batch.frame.columns) for name in names)
        return next(filter(None, found), None)

    def column(self, name: str) -> str:
        """A column's name as the table spells it."""
        if (found := self.first_of([name])) is None:
            raise self.lacks(f"column {name!r}")
        return found

    def lacks(self, what: str) -> InputError:
        columns = ", ".join(self.batch.frame.columns)
        return InputError(f"{self.batch.source} has no {what}; its columns are {columns}.")

    def is_text(self, name: str) -> bool:
        """Whether the column holds words, or codes with a leading zero."""
        column = cells.single(self.batch, self.column(name))
        padded = column.dtype == pl.String and column.str.contains(r"^0\d").any()
        return bool(padded or cells.numbers_and_words(column)[1].is_not_null().any())

    def needed(self, *names: str) -> Floats:
        """These columns as numbers, `[rows, names]`, where true and false count as 1 and 0."""
        return np.column_stack([self._numbers(self.column(name)) for name in names])

    def needed_labels(self, name: str) -> pl.Series:
        """A column of categories."""
        labels = self.labels(name)
        self._require(labels.is_not_null().to_numpy(), name)
        return labels

    def labels(self, name: str) -> pl.Series:
        return cells.categories(cells.single(self.batch, self.column(name)))

    def coded(self, labels: pl.Series) -> Labelled:
        """The complete rows' categories, numbered in sorted order."""
        kept = labels.filter(pl.Series(self.complete)).fill_null("(missing)")
        codes = kept.rank("dense").to_numpy().astype(np.int64) - 1
        return Labelled(codes, kept.unique().sort().to_list())

    def feature(self, name: str) -> Labelled | Floats:
        """The complete rows of a column that may hold categories or numbers."""
        if self.is_text(name):
            return self.coded(self.labels(name))
        return cells.numbers(self.batch, name)[self.complete]

    def _numbers(self, name: str) -> Floats:
        words = cells.numbers_and_words(cells.single(self.batch, name))[1].drop_nulls()
        is_flag = len(words) and words.str.to_lowercase().is_in(list(FLAGS)).all()
        values = (cells.flags if is_flag else cells.numbers)(self.batch, name)
        self.batch.refuse(np.abs(values) > _LARGEST, name, f"is beyond the limit of {_LARGEST:g}.")
        self._require(~np.isnan(values), name)
        return values

    def _require(self, filled: Bools, name: str) -> None:
        self.complete &= filled
        if not self.complete.any():
            raise InputError(
                f"There is not enough data: column {name!r} of {self.batch.source} is empty on "
                "every row that could be used."
            )


class Timings(NamedTuple):
    """The measurements of one client, as `locate_client` takes them."""

    axes: tuple[str, ...]
    on_globe: bool
    anchors: Floats
    distances: Floats
    references: Floats | None
    rounds: Ints | None


def read_timings(table: Table, speed: float) -> Timings:
    """Read the layout that `bidsight.analyze.locate` describes."""
    axes = next((pair for pair in _POINTS if all(table.first_of([n]) for n in pair)), None)
    if axes is None:
        raise table.lacks("known points, as columns x and y or as lat and lon")
    measures = ["distance", *_SECONDS_ONE_WAY]
    measure = next((name for name in measures if table.first_of([name])), None)
    if measure is None:
        raise table.lacks(f"measurements, as one of the columns {', '.join(measures)}")
    if table.first_of(["client"]) and table.labels("client").n_unique() > 1:
        raise InputError(f"{table.batch.source} holds several clients. Give each its own file.")
    differences = measure.startswith("tdoa")
    names = [*axes, *(f"{name}2" for name in axes if differences)]
    rounds = table.needed_labels("round") if table.first_of(["round"]) else None
    values = table.needed(measure, *names)
    if not differences:
        table.batch.refuse(values[:, 0] < 0, table.column(measure), "is negative.")
    if axes in _GLOBE:
        table.batch.refuse(np.abs(values[:, 1]) > 90, table.column(axes[0]), "is no latitude.")
    values = values[table.complete]
    return Timings(
        axes=axes,
        on_globe=axes in _GLOBE,
        anchors=values[:, 1:3],
        distances=values[:, 0]
        * (1 if measure == "distance" else _SECONDS_ONE_WAY[measure] * speed),
        references=values[:, 3:] if differences else None,
        rounds=None if rounds is None else table.coded(rounds).codes,
    )


def column_list(names: str | Sequence[str]) -> list[str]:
    """Column names, given as a list or with commas between them."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return list(names)
