"""The encoder for whole columns. It always agrees with `Encoder.encode`."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from bidsight_models.arrays import Ints
from bidsight_models.encoder import Block, Encoder
from bidsight_models.errors import InputError
from bidsight_models.features import PADDING
from bidsight_models.reading import cells
from bidsight_models.reading.batch import Batch
from bidsight_models.roles import find_column

_FEW_ROWS = 5000
"""Below this, Python's lookups cost less than handing a large vocabulary to Polars."""
_lookups: WeakKeyDictionary[Block, tuple[pl.Enum, Ints]] = WeakKeyDictionary()


def encode_batch(encoder: Encoder, batch: Batch) -> Ints:
    """The table rows, `[rows, slots]`. A feature with no column is missing on every row."""
    ids = np.full((encoder.slots, batch.frame.height), PADDING, np.int32)
    slot = 0
    for block in encoder.blocks:
        name = find_column(block.feature.name, batch.frame.columns)
        if name is None:
            ids[slot] = block.missing
        elif block.feature.kind == "list":
            _fill_list(block, batch, name, ids[slot : slot + block.feature.slots])
        elif block.feature.kind == "number":
            ids[slot] = _bins(block, batch, name)
        else:
            ids[slot] = _categories(block, cells.single(batch, name))
        slot += block.feature.slots
    return np.ascontiguousarray(ids.T)


def check_features(encoder: Encoder, source: str, columns: Collection[str]) -> list[str]:
    """A phrase for each feature that has no column. A table with none of them is refused."""
    absent = [name for name in encoder.names if find_column(name, columns) is None]
    if absent and len(absent) == len(encoder.names):
        raise InputError(
            f"{source} has no column for any of the model's features: {', '.join(absent)}. "
            "Check its header, and that this is the right bundle."
        )
    return [f"rows with no column {name!r} (scored as missing)" for name in absent]


def _categories(block: Block, column: pl.Series) -> Ints:
    if len(column) < _FEW_ROWS:
        return np.array(block.categories(cells.as_text(column).to_list()), np.int32)
    if block not in _lookups:
        names = [*block.feature.values, *block.feature.rare]
        rows = np.array([*map(block.known.get, names), block.missing], np.int32)
        _lookups[block] = pl.Enum(names), rows
    enum, table = _lookups[block]
    text = cells.as_text(column)
    places = text.cast(enum, strict=False).to_physical().cast(pl.UInt32)
    ids: Ints = table.take(places.fill_null(len(table) - 1).to_numpy())
    if places.null_count() > text.null_count():
        missed = places.is_null() & text.is_not_null()
        others = text.filter(missed)
        distinct = others.unique()
        found = others.replace_strict(distinct, list(map(block.row, distinct.to_list())))
        ids[missed.to_numpy()] = found.to_numpy()
    return ids


def _bins(block: Block, batch: Batch, name: str) -> Ints:
    values, words = cells.numbers_and_words(cells.single(batch, name))
    ids = block.first + np.searchsorted(block.feature.edges, values, side="right")
    ids[np.isnan(values)] = block.missing
    if words.null_count() < len(words):
        problem = "is not a number, as this feature was in training. Correct or empty the cell."
        batch.refuse(~words.is_in(block.feature.rare), name, problem)
        ids[words.is_not_null().to_numpy()] = block.rare
    return ids


def _fill_list(block: Block, batch: Batch, name: str, slots: Ints) -> None:
    lists = cells.lists(batch.frame[name])
    lengths = lists.list.len().fill_null(0).to_numpy()
    items = lists.filter(lengths > 0).explode()
    if items.dtype.is_nested():
        batch.refuse(lengths > 0, name, "is not a list of categories.")
    ids = _categories(block, items)
    owners = np.repeat(np.arange(len(lists)), lengths)
    # Sorting these keys orders each list as the row encoder does: known items, rare, unseen.
    span = 2 * (block.first + block.feature.size)
    ranks = np.where(ids < block.first, span - 1 - ids, ids)
    keys = (
        pl.Series((owners * span + ranks)[ids != block.missing]).sort().unique(maintain_order=True)
    )
    owners, ranks = np.divmod(keys.to_numpy(), span)
    counts = np.bincount(owners, minlength=len(lists))
    places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    kept = places < len(slots)
    slots[places[kept], owners[kept]] = np.minimum(ranks, span - 1 - ranks)[kept]
    slots[0, lists.is_null().to_numpy()] = block.missing
