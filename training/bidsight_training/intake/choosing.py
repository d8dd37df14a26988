"""Choosing a log's features."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np
import polars as pl

from bidsight_models.arrays import Ints
from bidsight_models.features import FIRST_VALUE, Feature
from bidsight_models.reading import cells
from bidsight_models.roles import find_column
from bidsight_models.tables import Batch
from bidsight_training.config import Config
from bidsight_training.intake.auctions import Rows
from bidsight_training.intake.kinds import guess_kind, varies_on_wins_alone, why_no_feature
from bidsight_training.intake.vocabulary import MIN_COUNT, Tally

SAMPLE_ROWS = 100_000


def choose_features(
    batches: Iterable[Batch], names: Collection[str], rows: Rows, config: Config
) -> tuple[list[Feature], dict[str, str], Counter[str], list[str]]:
    """The features among the named columns, why each other one is none, odd rows, and doubts.

    Kinds and bins come from a sample of the rows, and categories are counted on all of them.
    """
    total = len(rows["bid"])
    # Drawn at random, since an even stride could fall in step with the log.
    chosen = np.sort(np.random.default_rng(0).choice(total, min(total, SAMPLE_ROWS), replace=False))
    sample = _sample(batches, names, chosen)
    auctions = {name: rows[name][chosen] for name in ("won", "outcome", "price", "floor")}
    stated = {find_column(name, names): kind for name, kind in config.features.items()}
    tallies, left_out = [], {}
    for name in names:
        kind = stated.get(name)
        if kind == "ignore":
            left_out[name] = "ignored in the configuration"
        elif name not in sample.columns:
            left_out[name] = "neither categories, numbers nor lists of categories"
        elif kind is not None:
            tallies.append(Tally(kind, sample[name]))
        elif reason := why_no_feature(
            sample[name], kind := guess_kind(sample[name]), auctions, total
        ):
            left_out[name] = reason
        else:
            tallies.append(Tally(kind, sample[name]))
    for batch in batches:
        for tally in tallies:
            if tally.name in batch.frame.columns:
                tally.add(batch)
    features, oddities = [], Counter[str]()
    for tally in tallies:
        feature = tally.feature()
        if feature.size > FIRST_VALUE or tally.name in stated:
            features.append(feature)
            oddities[f"words among the numbers of {tally.name!r} (kept apart)"] = tally.words
        else:
            left_out[tally.name] = f"no value comes {MIN_COUNT} times"
    doubts = [
        f"{name!r} is the same on every loss, but not on the wins. If it is known only after the "
        'auction, it spoils the model: set it to "ignore" under [features] in a --config file.'
        for name in (feature.name for feature in features)
        if name not in stated and varies_on_wins_alone(sample[name], auctions["won"])
    ]
    return features, left_out, +oddities, doubts


def _sample(batches: Iterable[Batch], names: Collection[str], chosen: Ints) -> pl.DataFrame:
    """The chosen rows as text, so that every file format leads to the same decisions."""
    parts, start = [], 0
    for batch in batches:
        low, high = np.searchsorted(chosen, [start, start + batch.frame.height])
        frame = batch.frame[chosen[low:high] - start]
        texts = [_text(column) for column in frame if column.name in names]
        rows = pl.Series("\0 keeps the height", dtype=pl.Null).clear(frame.height)
        parts.append(pl.DataFrame([rows, *(text for text in texts if text is not None)]))
        start += batch.frame.height
    return pl.concat(parts, how="diagonal")


def _text(column: pl.Series) -> pl.Series | None:
    if cells.is_list(column):
        lists = cells.lists(column)
        item = lists.head(0).explode().dtype
        if item.is_nested() or item.is_temporal() or item == pl.Binary:
            return None
        return ("[" + lists.cast(pl.List(pl.String)).list.join(",") + "]").alias(column.name)
    if column.dtype.is_float():
        text = column.cast(pl.Float64).fill_nan(None).cast(pl.String)
        return text.str.replace(r"^-?(0)\.0$|\.0$", "$1")
    return None if column.dtype == pl.Object else cells.categories(column)
