"""Timestamps. A time with no zone is UTC."""

import numpy as np
import polars as pl

from bidsight_models.arrays import Floats
from bidsight_models.reading.batch import Batch
from bidsight_models.reading.cells import as_text, numbers_and_words, single

DATE = (
    r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4})($|[ T])"
)
"""Matches text that begins with a date."""

_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_CLOCKS = (
    " %H:%M:%S%.f",
    " %H:%M:%S%.f%#z",
    " %H:%M",
    " %H:%M%#z",
    " %I:%M:%S %p",
    " %I:%M %p",
    "",
)
_REMEDY = "Write times as 2024-01-31T09:30:00Z or as Unix seconds."


def times(batch: Batch, name: str) -> Floats:
    """A column as Unix seconds, with NaN for its empty cells."""
    column = single(batch, name)
    if isinstance(column.dtype, pl.Datetime | pl.Date):
        return _seconds(column)
    counts, words = numbers_and_words(column)
    batch.refuse(np.isinf(counts), name, f"is not a time. {_REMEDY}")
    seconds = _from_numbers(counts, column)
    if words.null_count() == len(words):
        return seconds
    text = words.str.replace(r"(\d)[Tt](\d)", "$1 $2").str.replace(r" ?(UTC|GMT|[Zz])$", "")
    seconds = np.fmin(seconds, _parse(text, _DATES))
    rest = text.set(pl.Series(~np.isnan(seconds)), None)
    readings = [_parse(rest, dates) for dates in (_DAY_FIRST, _MONTH_FIRST)]
    best, other = sorted(readings, key=lambda reading: np.isnan(reading).sum())
    if np.isnan(best).sum() == np.isnan(other).sum():
        batch.refuse(np.abs(best - other) > 0, name, f"may be day first or month first. {_REMEDY}")
    seconds = np.fmin(seconds, best)
    problem = f"is not a time. {_REMEDY} If it is a feature, give its kind in a --config file."
    batch.refuse(np.isnan(seconds) & text.is_not_null().to_numpy(), name, problem)
    return seconds


def _seconds(column: pl.Series) -> Floats:
    return (column.dt.epoch("us") / 1e6).to_numpy()


def _from_numbers(counts: Floats, column: pl.Series) -> Floats:
    """Seconds, or smaller units, since 1970; or digits such as 20240131093000123."""
    size = np.abs(counts)
    seconds: Floats = counts / np.select(
        [size < 1e11, size < 1e14, size < 1e17], [1, 1e3, 1e6], 1e9
    )
    packed = ((size > 2e13) & (size < 2.1e13)) | ((size > 2e16) & (size < 2.1e16))
    if not packed.any():
        return seconds
    digits = as_text(column).str.strip_chars().str.pad_end(17, "0")
    unpacked = _seconds(digits.str.to_datetime("%Y%m%d%H%M%S%3f", strict=False))
    return np.where(packed, unpacked, seconds)


def _parse(text: pl.Series, dates: tuple[str, ...]) -> Floats:
    """Each text by the first format that fits it."""
    seconds = np.full(len(text), np.nan)
    left = np.flatnonzero(text.is_not_null())
    for form in (date + clock for date in dates for clock in _CLOCKS):
        if not len(left):
            break
        found = _seconds(text[left].str.to_datetime(form, time_unit="us", strict=False))
        # `%Y` also takes a year of two digits, which would read 05/03/24 as the year 5.
        seconds[left] = np.where(found >= 0, found, np.nan)
        left = left[np.isnan(seconds[left])]
    return seconds
