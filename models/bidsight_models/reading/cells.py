"""Whole columns as categories, numbers, lists or flags, by the rules of `spelling`.

Polars handles the usual spellings, and each distinct odd one goes through `spelling` itself.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from bidsight_models import spelling
from bidsight_models.arrays import Floats
from bidsight_models.reading.batch import Batch


def is_list(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.List | pl.Array)


def as_text(column: pl.Series) -> pl.Series:
    """A column of single values as text, which may still hold odd spellings."""
    if column.dtype.is_float():
        distinct = column.drop_nulls().unique()
        spelled = pl.Series([spelling.category(value) for value in distinct], dtype=pl.String)
        return column.replace_strict(distinct, spelled, default=None, return_dtype=pl.String)
    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)  # Some warehouses store their text as bytes.
        except pl.exceptions.ComputeError:
            return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds().cast(pl.String)
    return column.cast(pl.String)


def categories(column: pl.Series) -> pl.Series:
    """Each value in its one spelling, or null."""
    text = as_text(column)
    odd = text.filter(text.str.contains(spelling.UNUSUAL)).unique()
    return _respell(text, odd, spelling.category)


def _respell(text: pl.Series, odd: pl.Series, spell: Callable[[str], Any]) -> pl.Series:
    if odd.is_empty():
        return text
    return text.replace(odd, pl.Series([spell(value) for value in odd], dtype=pl.String))


def lists(column: pl.Series) -> pl.Series:
    """Each value as a list of categories in any spelling, or null."""
    if is_list(column):
        return column.arr.to_list() if column.dtype == pl.Array else column
    text = categories(column)
    text = text.set(text.str.contains("^(?i:null)$").fill_null(False), None)
    split = text.str.replace_many([";", "|"], [",", ","]).str.split(",")
    bracketed = text.str.contains(r"^[\[{]").fill_null(False)
    if not bracketed.any():
        return split
    odd = text.filter(bracketed).unique()
    parsed = pl.Series([spelling.items(value) for value in odd], dtype=pl.List(pl.String))
    places = text.replace_strict(odd, pl.int_range(len(odd), eager=True), default=None)
    return parsed.gather(places).zip_with(bracketed, split).alias(column.name)


def numbers_and_words(column: pl.Series) -> tuple[Floats, pl.Series]:
    """The numbers, NaN where there is none, and the text of each cell that holds a word instead."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy(), pl.Series(dtype=pl.String).clear(len(column))
    text = as_text(column)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() == text.null_count():
        return values.to_numpy(), text.clear(len(text))
    text = categories(text)
    values = text.cast(pl.Float64, strict=False)
    is_word = values.is_null() & ~text.str.to_lowercase().is_in(spelling.NO_NUMBER)
    return values.to_numpy(), text.set(~is_word.fill_null(False), None)


def single(batch: Batch, name: str) -> pl.Series:
    """A column that must hold no lists."""
    column = batch.frame[name]
    if column.dtype.is_nested() or column.dtype == pl.Object:
        batch.refuse(column.is_not_null(), name, "is not a single value.")
        return pl.Series(name, dtype=pl.String).clear(len(column))
    return column


def numbers(batch: Batch, name: str) -> Floats:
    """A column of finite numbers, with NaN for its empty cells."""
    values, words = numbers_and_words(single(batch, name))
    batch.refuse(words.is_not_null(), name, "is not a number. Write it as 1234.5, with no unit.")
    batch.refuse(np.isinf(values), name, "is not a finite number.")
    return values


def choices(batch: Batch, name: str, meanings: dict[str, float], expected: str) -> Floats:
    """A column of set words, as the number that each one means, with NaN for its empty cells."""
    text = as_text(single(batch, name))
    distinct = text.drop_nulls().unique()
    spelled = [(spelling.category(value) or "").lower() for value in distinct]
    meant = [np.nan if w in spelling.NO_NUMBER else meanings.get(w, np.inf) for w in spelled]
    found = text.replace_strict(distinct, meant, default=None, return_dtype=pl.Float64)
    values = found.cast(pl.Float64).to_numpy()
    batch.refuse(np.isinf(values), name, f"is not {expected}.")
    return values


def flags(batch: Batch, name: str) -> Floats:
    """A column of 1, 0 and NaN, from `1`, `true`, `yes` and their like."""
    meanings = {word: float(flag) for word, flag in spelling.FLAGS.items()}
    meanings |= {"win": 1.0, "won": 1.0, "loss": 0.0, "lost": 0.0}
    return choices(batch, name, meanings, "1 or 0 (or true or false, or yes or no)")
