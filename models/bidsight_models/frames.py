"""Scoring whole tables."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from bidsight_models import roles
from bidsight_models.arrays import Floats, Ints
from bidsight_models.columnar import check_features, encode_batch
from bidsight_models.encoder import Encoder
from bidsight_models.errors import InputError
from bidsight_models.reading import cells
from bidsight_models.schema import MAX_AMOUNT, ScoreResult
from bidsight_models.scorer import Columns, Scorer, Terms
from bidsight_models.tables import Batch, read_batches

_ROWS_AT_ONCE = 4096
"""The scorer's working arrays for this many rows stay in the processor's cache."""
_FIELDS = ScoreResult.__struct_fields__[1:]


def encode_frame(encoder: Encoder, frame: pl.DataFrame) -> Ints:
    """The table rows of a frame's features, `[rows, slots]`."""
    return encode_batch(encoder, Batch(frame))


def score_frame(scorer: Scorer, frame: Any, value: float | None = None) -> Any:
    """The scores of a Polars or pandas frame, as a frame of the same kind."""
    scores = pl.concat([score_batch(scorer, batch, value) for batch in read_batches(frame)])
    if not hasattr(frame, "iloc"):
        return scores
    import pandas as pd

    return pd.DataFrame({column.name: column.to_numpy() for column in scores}, index=frame.index)


def score_batch(
    scorer: Scorer, batch: Batch, value: float | None = None, auction: str | None = None
) -> pl.DataFrame:
    """Every result field for each row, with `id` and `weight` where the table allows."""
    absent_features(scorer, batch)
    columns = find_roles(scorer, batch)
    ids = encode_batch(scorer.encoder, batch)
    terms = _terms(scorer, batch, columns, value, auction)
    fields = _fields(scorer, ids, terms)
    if "outcome" in columns:
        fields["weight"] = _weights(batch, columns, fields)
    absent = pl.Series(dtype=pl.Float64).clear(len(ids))
    scores = [
        pl.Series(name, fields[name], nan_to_null=True) if name in fields else absent.alias(name)
        for name in dict.fromkeys([*_FIELDS, *fields])
    ]
    if "id" in columns:
        scores.insert(0, cells.single(batch, columns["id"]).alias("id"))
    return pl.DataFrame(scores)


def find_roles(scorer: Scorer, batch: Batch) -> dict[str, str]:
    """The table's column for each role: the one in the training log, or one with a usual name."""
    names = scorer.encoder.names
    found = roles.find_roles(batch.frame.columns, scorer.manifest.columns, names)
    # A model may have a feature named `value`, which is then no outcome's worth.
    features = {roles.find_column(name, batch.frame.columns) for name in names}
    return {
        role: column
        for role, column in found.items()
        if column not in features or role in scorer.manifest.columns
    }


def absent_features(scorer: Scorer, batch: Batch) -> list[str]:
    """A phrase for each of the model's features that the batch lacks. It must have one of them."""
    return check_features(scorer.encoder, batch.source, batch.frame.columns)


def _fields(scorer: Scorer, ids: Ints, terms: Terms) -> Columns:
    """`Scorer.columns`, a few thousand rows at a time on as many threads as Polars uses."""

    def part(start: int) -> Columns:
        rows = slice(start, start + _ROWS_AT_ONCE)
        return scorer.columns(ids[rows], Terms(*(t if t is None else t[rows] for t in terms)))

    if not len(ids):  # A stand-in row gives an empty table its columns' types.
        blank = np.array([scorer.encoder.encode(scorer.encoder.pick({}))], np.int32)
        return {name: column[:0] for name, column in scorer.columns(blank).items()}
    if len(ids) <= _ROWS_AT_ONCE:
        return part(0)
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        parts = list(pool.map(part, range(0, len(ids), _ROWS_AT_ONCE)))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _terms(
    scorer: Scorer, batch: Batch, columns: dict[str, str], value: float | None, auction: str | None
) -> Terms:
    bid, worth, floor, max_bid = (
        roles.amounts(batch, columns[role]) if role in columns else None
        for role in ("bid", "value", "floor", "max_bid")
    )
    rows = batch.frame.height
    if value is not None:
        if isinstance(value, str) or not 0 <= value <= MAX_AMOUNT:
            raise InputError(f"The value must be between 0 and {MAX_AMOUNT:g}, not {value!r}.")
        worth = np.full(rows, float(value)) if worth is None else np.nan_to_num(worth, nan=value)
    if worth is None:
        return Terms(bid, None, floor)
    first = np.full(rows, np.nan)
    if "auction" in columns:
        first = roles.first_price(batch, columns["auction"])
    unknown = np.isnan(first) & ~np.isnan(worth)
    if scorer.needs_auction and auction is None and unknown.any():
        raise batch.error(
            int(unknown.argmax()),
            columns.get("auction", "auction"),
            "a best bid needs the kind of auction, which the training log did not tell. Put "
            "first or second in this column, or give --auction to `score` or `train`.",
        )
    usual = float((auction or scorer.manifest.auction) == "first")
    return Terms(bid, worth, floor, max_bid, np.nan_to_num(first, nan=usual))


def _weights(batch: Batch, columns: dict[str, str], fields: dict[str, Floats]) -> Floats:
    """The importance weight of each win whose outcome is known."""
    outcome = cells.flags(batch, columns["outcome"])
    if "won" in columns:
        outcome = np.where(cells.flags(batch, columns["won"]) == 0, np.nan, outcome)
    weights = [fields["weight_negative"], fields["weight_positive"]]
    return np.select([outcome == 0, outcome == 1], weights, np.nan)
