"""Tables from files, folders, globs and frames."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from bidsight_models.errors import InputError
from bidsight_models.reading.batch import Batch, series
from bidsight_models.reading.files import (
    BATCH_ROWS,
    JOINED_LOG_KEY,
    JOINED_LOG_VERSION,
    find_files,
    read_files,
)
from bidsight_models.spelling import column_name, fold

__all__ = ["JOINED_LOG_KEY", "JOINED_LOG_VERSION", "Batch", "read_batches", "read_table"]

Sources = Any
"""A path, folder or glob, a Polars or pandas frame, or several of these."""


def read_batches(sources: Sources, currency: str = "USD") -> Iterator[Batch]:
    """All rows in order. A column keeps the name that it has in the first file that holds it."""
    spellings: dict[str, str] = {}
    for batch in _batches(sources, currency):
        frame = _flat(batch.frame)
        usual = {name: spellings.setdefault(fold(name), name) for name in frame.columns}
        renames = {name: new for name, new in usual.items() if new not in usual}
        if len(set(renames.values())) == len(renames):
            frame = frame.rename(renames)
        yield replace(batch, frame=frame)


def read_table(sources: Sources) -> Batch:
    """All rows at once. See `bidsight_models.reading.cells` for reading its columns."""
    batches = [batch.without_empty_rows() for batch in read_batches(sources)]
    frame = pl.concat([batch.frame for batch in batches], how="diagonal_relaxed")
    names = dict.fromkeys(batch.source for batch in batches)
    lines = [batch.lines for batch in batches if batch.lines is not None]
    one_text_file = lines and len(names) == 1
    return Batch(frame, " + ".join(names), lines=np.concatenate(lines) if one_text_file else None)


def _batches(sources: Sources, currency: str) -> Iterator[Batch]:
    several = isinstance(sources, Iterable) and not isinstance(sources, str | Mapping)
    sources = list(sources) if several and not hasattr(type(sources), "columns") else [sources]
    if not sources:
        raise InputError("No log was given.")
    if all(map(_is_path, sources)):
        yield from read_files(find_files(sources), currency)
        return
    for source in sources:
        frame = _polars(source)
        for start in range(0, max(frame.height, 1), BATCH_ROWS):
            yield Batch(frame.slice(start, BATCH_ROWS), start=start)


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        kind = type(frame).__name__
        raise InputError(f"Expected paths, or Polars or pandas frames, but got {kind}.")
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"The frame has two columns named {name!r}. Rename one.")
    return pl.DataFrame([_from_pandas(str(name), column) for name, column in frame.items()])


def _from_pandas(name: str, column: Any) -> pl.Series:
    if column.dtype != object:
        # This fails without PyArrow, and for categories of mixed types.
        with suppress(ImportError, NotImplementedError, TypeError, ValueError):
            converted = pl.Series(name, column, nan_to_null=True)
            if not isinstance(converted.dtype, pl.Extension):  # Such as the bins of `pandas.cut`.
                return converted
    return series(name, column.astype(object).where(column.notna(), None).tolist())


def _flat(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame with the fields of its structs as columns of their own."""
    frame = pl.DataFrame([_plain(column) for column in frame])
    while nested := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(nested, separator=".")
    plain = {name: name.removeprefix("features.") or "unnamed" for name in frame.columns}
    return frame.rename({name: new for name, new in plain.items() if new not in plain})


def _plain(column: pl.Series) -> pl.Series:
    """The column under a name and with a type that Polars can compute on."""
    column = column.alias(column_name(column.name))
    return column.ext.storage() if isinstance(column.dtype, pl.Extension) else column
