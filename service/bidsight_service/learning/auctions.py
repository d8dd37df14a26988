"""From rows of the join to what the online model and the joined log take."""

from collections.abc import Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from bidsight_models import spelling
from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.encoder import Encoder
from bidsight_models.errors import RequestError
from bidsight_models.evidence import Auctions
from bidsight_models.features import Kind
from bidsight_service.learning.entries import Decision, Layout
from bidsight_service.learning.join import WIN, Join

_ROLES = {"id", "timestamp", "bid", "won", "price", "floor", "auction", "outcome"}


class Resolved(NamedTuple):
    """Auctions in the order of their decisions."""

    rows: Ints
    runs: list[tuple[Layout, list[Decision]]]
    """The decisions, in runs that one model made."""
    auction: list[str | None]
    time: Floats
    bid: Floats
    floor: Floats
    price: Floats
    won: Bools
    outcome: Bools

    def encode(self, encoder: Encoder) -> Auctions:
        """As a model sees them, which need not be the one that made the decisions."""
        parts = [_encode(encoder, *run) for run in self.runs]
        return Auctions(np.concatenate(parts), self.bid, self.floor, self.price, self.time)

    def log(self) -> pl.DataFrame:
        """In the columns of a bid log."""
        roles = pl.DataFrame(
            {
                "timestamp": (self.time * 1e3).round().astype("datetime64[ms]"),
                "bid": self.bid,
                "won": self.won,
                "price": self.price,
                "floor": self.floor,
                "auction": pl.Series(self.auction, dtype=pl.String),
                "outcome": self.outcome.astype(np.int8),
            },
            nan_to_null=True,
        ).with_columns(
            pl.col("timestamp").dt.replace_time_zone("UTC"), pl.when("won").then("outcome")
        )
        return pl.concat([_columns(*run) for run in self.runs], how="diagonal").hstack(roles)


def resolve(join: Join, rows: Ints) -> Resolved:
    """Put together what the decision and the events say of each of these distinct rows."""
    rows = rows[join.table.get("source", rows).argsort()]
    runs = [
        (layout, [decision for _, decisions in entries for decision in decisions])
        for layout, entries in groupby(join.decisions(rows), itemgetter(0))
    ]
    decisions = [decision for _, run in runs for decision in run]
    auction: list[str | None] = [d.auction or layout.auction for layout, run in runs for d in run]
    kinds = np.array(auction, object)
    first, second = kinds == "first", kinds == "second"
    heard = join.table[rows]
    won = heard["flags"] & WIN != 0
    bid = _first_known(
        heard["bid"],
        np.where(first, heard["paid"], np.nan),
        np.array([decision.bid for decision in decisions], np.float64),
    )
    price = _first_known(
        heard["price"],
        # On a second-price loss, the minimum to win only bounds the price, as the bid does.
        np.where(won | first, heard["min_to_win"], np.nan),
        np.where(second | (~first & (heard["paid"] <= bid)), heard["paid"], np.nan),
    )
    price[np.where(won, price > bid, price < bid)] = np.nan
    floor = np.array([decision.floor for decision in decisions], np.float64)
    outcome = won & (heard["clicked"] <= heard["deadline"])
    return Resolved(rows, runs, auction, heard["born"], bid, floor, price, won, outcome)


def _first_known(*amounts: Floats) -> Floats:
    known = np.full(len(amounts[0]), np.nan)
    for amount in reversed(amounts):
        known = np.where(amount > 0, amount, known)
    return known


def _encode(encoder: Encoder, layout: Layout, decisions: Sequence[Decision]) -> Ints:
    values = [decision.values for decision in decisions]
    if layout.features != tuple((feature.name, feature.kind) for feature in encoder.features):
        names = [name for name, _ in layout.features]
        values = [encoder.pick(dict(zip(names, row, strict=True))) for row in values]
    try:
        return encoder.encode_all(values)
    except RequestError:
        return encoder.encode_all([_readable(encoder, row) for row in values])


def _readable(encoder: Encoder, values: Sequence[Any]) -> list[Any]:
    """What an earlier model took and this one can't, such as text for a number, is missing."""
    readable = list(values)
    for i, block in enumerate(encoder.blocks):
        try:
            (block.rows if block.feature.kind == "list" else block.row)(values[i])
        except ValueError:
            readable[i] = None
    return readable


def _columns(layout: Layout, decisions: Sequence[Decision]) -> pl.DataFrame:
    columns = {"id": pl.Series([str(decision.id) for decision in decisions])}
    values = list(chain.from_iterable([decision.values for decision in decisions]))
    for i, (name, kind) in enumerate(layout.features):
        column = f"feature_{name}" if name in _ROLES else name
        columns[column] = _text(kind, values[i :: len(layout.features)])
    return pl.DataFrame(columns)


def _text(kind: Kind, values: Sequence[Any]) -> pl.Series:
    """Always text, so that files agree on their types whatever the requests held."""
    if kind == "list":
        return pl.Series([_json_list(value) for value in values], dtype=pl.String)
    return pl.Series(values, dtype=pl.String, strict=False)


def _json_list(value: Any) -> str | None:
    if isinstance(value, list):
        return msgspec.json.encode(value).decode()
    return spelling.category(value)
