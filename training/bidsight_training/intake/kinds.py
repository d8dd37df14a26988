"""From a sample of a column: its kind of feature, or why it is none."""

import re

import numpy as np
import polars as pl

from bidsight_models.arrays import Bools, Floats
from bidsight_models.features import Kind
from bidsight_models.privacy import is_personal
from bidsight_models.reading import cells
from bidsight_models.reading.times import DATE
from bidsight_models.roles import USUAL_NAMES
from bidsight_models.spelling import ITEM_GAP, fold
from bidsight_training.intake.auctions import Rows

MOST_CODES = 64
"""An integer column with no more distinct values than this is a category."""

_CODE_NAME = re.compile(
    r"(?<![^a-z]b)(?<!^b)(?<!pa)(?<!val)id$|(code|zip|hash|city|region|metro|dma|country|domain|"
    r"site|(?<![a-z])app|publisher|advertiser|campaign|creative|placement|exchange|category)$"
)
_VERSION_NAME = re.compile(r"(version|osv|flashver|(?<![a-z])ver)$")
_TIME_NAME = re.compile(r"time|date|epoch|(?<![a-z])(ts|at|ms)$")
_UNIX_TIME = r"^[12]\d{9}(\d{3})*(\.\d+)?$"
_IP_ADDRESS = r"^(\d{1,3}\.){3}(\d{1,3}|\*)$|^([0-9a-fA-F]{0,4}:){3,7}[0-9a-fA-F]{0,4}$"
_ONE_IN_A_MILLION = np.log(1e-6)


def guess_kind(column: pl.Series) -> Kind:
    """The kind of a column of text, in which real lists are spelled `[a,b]`."""
    filled = column.drop_nulls()
    values, words = cells.numbers_and_words(filled)
    values = values[~np.isnan(values)]
    if _is_list(filled):
        return "list"
    name = column.name.strip().lower()
    mostly_numbers = len(values) > 9 * words.count()
    if not mostly_numbers or _VERSION_NAME.search(name) or filled.str.contains(r"^0\d+$").any():
        return "category"
    if not is_whole(values):
        return "number"
    codes = len(np.unique(values)) <= MOST_CODES or np.median(np.abs(values)) > 1e9
    return "category" if codes or _CODE_NAME.search(name) else "number"


def is_whole(values: Floats) -> bool:
    return bool((values == np.round(values)).all())


def _is_list(filled: pl.Series) -> bool:
    """Whether cells hold separate items, rather than prose with commas in it."""
    joined = filled.filter(filled.str.contains(ITEM_GAP))
    bracketed = filled.filter(filled.str.contains(r"(?s)^\[.*\]$"))
    if len(bracketed) > 0.1 * len(filled) or bracketed.str.contains(r"""^\[["']""").any():
        return True
    if len(joined) <= 0.01 * len(filled):
        return False
    items = cells.lists(joined.unique().sort().head(20_000)).explode().str.strip_chars()
    # The items of a list come back in other company. Those of `Portland, OR` hardly do.
    return (
        items.n_unique() <= 0.6 * len(items) and items.str.contains(r"[()]").sum() < len(items) / 10
    )


def why_no_feature(column: pl.Series, kind: Kind, rows: Rows, log_rows: int) -> str | None:
    """The reason to leave a column out, if there is one. `rows` are the sample's auctions."""
    filled = column.drop_nulls()
    if filled.is_empty():
        return "empty"
    name = column.name.strip().lower()
    addresses = _mostly(filled, _IP_ADDRESS) and not _VERSION_NAME.search(name)
    if addresses or is_personal(column.name):
        return "an IP address, or a user or device id"
    if column.n_unique() == 1:
        return "the same on every row"
    values = cells.numbers_and_words(column)[0]
    if reason := _why_late(column, values, rows):
        return f"known only after the auction: {reason}"
    for role in ("bid", "won", "price", "outcome"):
        if fold(name) in map(fold, USUAL_NAMES[role]):
            return f"a usual name for `{role}`, which another column gives"
    if _mostly(filled, DATE) or (_TIME_NAME.search(name) and _mostly(filled, _UNIX_TIME)):
        return "a date or a time, whose values won't come again"
    if _is_row_id(filled, kind, values[~np.isnan(values)], log_rows):
        return "a row id: hardly any value comes twice"
    return None


def _mostly(filled: pl.Series, pattern: str) -> bool:
    head = filled.head(2000)
    return head.str.contains(pattern).sum() >= 0.9 * len(head)


def _is_row_id(filled: pl.Series, kind: Kind, values: Floats, log_rows: int) -> bool:
    if kind == "list" or filled.n_unique() < 0.95 * len(filled):
        return False
    if kind == "category":
        return True
    counts_up = (np.diff(values) > 0).sum() > 0.99 * len(values)
    return is_whole(values) and bool(counts_up or np.ptp(values) < 2 * log_rows)


def _why_late(column: pl.Series, values: Floats, rows: Rows) -> str | None:
    won, outcome = rows["won"], rows["outcome"]
    filled = column.is_not_null().to_numpy()
    for side, where in (("wins", won), ("losses", ~won)):
        if _only_on(filled, where):
            return f"filled on {side} alone"
    for where in (won, ~won):
        # Only a near copy counts, since a real segment may be always won, or never.
        departs = _departs(column, ~where)
        if _only_on(departs, where) and departs[where].mean() >= 0.95:
            return "a copy of `won`"
    known = ~np.isnan(outcome)
    positive = outcome[known] == 1
    if _only_on(_departs(column.filter(known), ~positive), positive):
        return "a copy of the outcome"
    priced = (rows["price"] > rows["floor"]) & np.isfinite(values)
    price, values = rows["price"][priced], np.clip(values[priced], -1e100, 1e100)
    if len(np.unique(price)) > 10 and np.ptp(values) > 0:
        with np.errstate(all="ignore"):
            if (values == price).mean() > 0.9 or np.corrcoef(values, price)[0, 1] > 0.9995:
                return "a copy of the price"
    return None


def varies_on_wins_alone(column: pl.Series, won: Bools) -> bool:
    """True of a flag such as `viewable`, but also of a real segment that is always won."""
    return _only_on(_departs(column, ~won), won)


def _departs(column: pl.Series, usual: Bools) -> Bools:
    """Where the column differs from its value on the first `usual` row."""
    if not usual.any():
        return np.zeros(len(column), bool)
    departs: Bools = column.ne_missing(column[int(usual.argmax())]).to_numpy()
    return departs


def _only_on(marked: Bools, where: Bools) -> bool:
    """Whether all marked rows lie in `where`, and too many of them for that to be chance."""
    if not marked.any() or (marked & ~where).any():
        return False
    # The chance that the marked rows miss all others, bounded from either side.
    others = len(where) - where.sum()
    chance = min(marked.sum() * np.log(where.mean()), others * np.log1p(1e-12 - marked.mean()))
    return bool(chance < _ONE_IN_A_MILLION)
