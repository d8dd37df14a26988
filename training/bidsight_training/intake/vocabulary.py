"""The values that a feature knows: its frequent categories, or the bins of its numbers."""

import numpy as np
import polars as pl

from bidsight_models.arrays import Floats
from bidsight_models.errors import InputError
from bidsight_models.features import Feature, Kind
from bidsight_models.reading import cells
from bidsight_models.spelling import FLAGS
from bidsight_models.tables import Batch
from bidsight_training.intake.kinds import is_whole

MIN_COUNT = 3
"""A category seen this often gets a row of its own."""
MAX_VALUES = 200_000
MAX_RARE = 200_000
MAX_SLOTS = 32
MAX_BINS = 256
MAX_WHOLE_BINS = 1024
_LARGEST = 1e30


class Tally:
    """Counts a column's categories, its lists' items, or the words among its numbers."""

    def __init__(self, kind: Kind, sample: pl.Series) -> None:
        self.name, self.kind, self._sample = sample.name, kind, sample
        self.words = 0
        self._counts = [pl.DataFrame(schema={"value": pl.String, "count": pl.UInt64})]

    def add(self, batch: Batch) -> None:
        if self.kind == "list":
            values = cells.lists(batch.frame[self.name]).explode()
        elif self.kind == "number":
            values = cells.numbers_and_words(cells.single(batch, self.name))[1]
            self.words += values.count()
        else:
            values = cells.single(batch, self.name)
        found, counts = values.drop_nulls().alias("value").value_counts()
        self._counts.append(pl.DataFrame([cells.as_text(found), counts.cast(pl.UInt64)]))
        # Merging only when the new counts outnumber the old keeps the total work linear.
        if sum(map(len, self._counts[1:])) > max(len(self._counts[0]), 50_000):
            merged = _summed(pl.concat(self._counts))
            if len(merged) > 2 * (MAX_VALUES + MAX_RARE):
                merged = _ranked(merged)
            self._counts = [merged]

    def feature(self) -> Feature:
        counts = pl.concat(self._counts)
        counts = _summed(counts.with_columns(cells.categories(counts["value"])).drop_nulls())
        words = pl.col("value").str.to_lowercase()
        if self.kind == "category" and counts.select(words.is_in(FLAGS).all()).item():
            counts = _summed(counts.with_columns(words.replace(FLAGS)))
        counts = _ranked(counts)
        known = tuple(counts["value"].to_list())
        if self.kind == "number":
            return _number(self._sample, known)
        own = min(int((counts["count"] >= MIN_COUNT).sum()), MAX_VALUES)
        slots = _slots(self._sample) if self.kind == "list" else 1
        return Feature(self.name, self.kind, known[:own], known[own : own + MAX_RARE], slots=slots)


def _summed(counts: pl.DataFrame) -> pl.DataFrame:
    return counts.group_by("value").sum()


def _ranked(counts: pl.DataFrame) -> pl.DataFrame:
    return counts.sort("count", "value", descending=[True, False]).head(MAX_VALUES + MAX_RARE)


def _slots(sample: pl.Series) -> int:
    """Enough for all lists but the longest one in a thousand."""
    longest = cells.lists(sample).list.len().quantile(0.999, "higher")
    return int(np.clip(longest or 1, 1, MAX_SLOTS))


def _number(sample: pl.Series, words: tuple[str, ...]) -> Feature:
    values = cells.numbers_and_words(sample)[0]
    if words and np.isnan(values).all():
        raise InputError(
            f"{sample.name!r} is to be a number, but holds words such as {words[0]!r}."
        )
    values = np.clip(values[~np.isnan(values)], -_LARGEST, _LARGEST)
    whole = is_whole(values)
    edges, centres = bins(values, MAX_WHOLE_BINS if whole else MAX_BINS)
    return Feature(
        sample.name,
        "number",
        rare=words,
        edges=tuple(edges.tolist()),
        centres=tuple(centres.tolist()),
        whole=whole,
    )


def bins(values: Floats, most: int) -> tuple[Floats, Floats]:
    """The edges and medians of at most `most` quantile bins, which are finer in the tails.

    A frequent value gets a bin to itself. Edges lie halfway between values, so that a number
    rounded to single precision stays in its bin.
    """
    distinct, counts = np.unique(values if len(values) else [0.0], return_counts=True)
    ends = np.cumsum(counts)
    last = np.arange(len(distinct))
    if len(distinct) > most:
        frequent = np.flatnonzero(counts > 4 * ends[-1] / most)
        even = np.linspace(0, 1, most - 2 * len(frequent) + 1)[1:-1]
        levels = (even + np.sin(even * np.pi / 2) ** 2) / 2
        cuts = [np.searchsorted(ends, levels * ends[-1]), frequent, frequent - 1, last[-1:]]
        last = np.unique(np.concatenate(cuts).clip(0))
    edges = (distinct[last[:-1]] + distinct[last[:-1] + 1]) / 2
    middles = (np.append(0, ends[last[:-1]]) + ends[last]) / 2
    return edges, distinct[np.searchsorted(ends, middles)]
