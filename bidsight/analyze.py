"""The robust analyses. Each takes paths or a Polars or pandas frame, and returns a plain result.

Input that can't answer the question raises `InputError`. `msgspec.to_builtins` turns a result into
what the command prints with `--json`.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bidsight_models import roles
from bidsight_models.arrays import Floats
from bidsight_models.columnar import encode_batch
from bidsight_models.errors import InputError
from bidsight_models.frames import absent_features, find_roles
from bidsight_models.reading import cells
from bidsight_models.reading.times import times
from bidsight_models.schema import MAX_AMOUNT, Auction
from bidsight_models.scorer import Scorer
from bidsight_models.tables import Sources
from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.robust.contexts import (
    Contexts,
    choose_multiplier,
    context_surplus,
    pool_contexts,
)
from bidsight_training.robust.inputs import Table, column_list, read_timings
from bidsight_training.robust.inventory import Inventory, forecast_inventory
from bidsight_training.robust.lift import Lift, lift_over_regions, lift_over_space
from bidsight_training.robust.locate import Location, locate_client
from bidsight_training.robust.outliers import Outliers, rank_sources
from bidsight_training.robust.policy import Policy, choose_policy
from bidsight_training.robust.space import distinct_places, is_repeated

__all__ = ["contexts", "inventory", "lift", "locate", "outliers", "plot", "policy"]

_COUNT_NAMES = ("count", "counts", "impressions", "impression_count", "imps", "requests", "n")
_NO_FEATURES = ("id", "timestamp", "bid", "won", "price", "outcome", "sample_weight")
"""The roles whose columns can't describe a request before its decision."""
_DAY = 86_400


def outliers(log: Sources, *, by: str, config: Config | None = None) -> Outliers:
    """Weigh each traffic source of a bid log by how likely it is to be honest."""
    return rank_sources(load_log(log, config or Config(), groups=[by]), by)


def locate(data: Sources, *, speed: float = 2e8, delayed: float = 0.3) -> Location:
    """Find one client from measurements to known points, of which up to `delayed` are bad.

    A row holds a point, as `x` and `y` in metres or as `lat` and `lon`, and one of `distance`,
    `rtt`, `rtt_ms`, `tdoa` and `tdoa_ms`. A time difference is against a second point, in `x2` and
    `y2` or `lat2` and `lon2`. `speed` is the signal's, in metres a second.
    """
    _check_between("speed", speed, 0, 1e12)
    _check_between("delayed share", delayed, 0, 0.6)
    table = Table(data)
    axes, on_globe, anchors, distances, references, rounds = read_timings(table, speed)
    found = locate_client(
        anchors, distances, references=references, rounds=rounds, delayed=delayed, on_globe=on_globe
    )
    return replace(found, axes=axes, skipped_rows=table.skipped)


def lift(
    data: Sources,
    *,
    exposure: str,
    outcome: str,
    location: str | Sequence[str],
    confidence: float = 0.95,
) -> Lift:
    """The effect of `exposure` on `outcome`, apart from what both owe to the location.

    The location is one or two coordinates, or one column of regions.
    """
    _check_between("confidence", confidence, 0.5, 1)
    table = Table(data)
    axes = _location_columns(table, location)
    _check_distinct(table, exposure, outcome, *axes)
    both = table.needed(exposure, outcome)
    if len(axes) == 1 and _holds_regions(table, axes[0]):
        region, names = table.coded(table.needed_labels(axes[0]))
        x, y = both[table.complete].T
        result = lift_over_regions(x, y, region, names, confidence)
    else:
        points = _coordinates(table, axes)[table.complete]
        x, y = both[table.complete].T
        result = lift_over_space(x, y, points, confidence)
    return replace(result, axes=axes, skipped_rows=table.skipped)


def policy(
    data: Sources,
    *,
    decision: str,
    cost: str,
    propensity: str,
    features: str | Sequence[str] | None = None,
    confidence: float = 0.9,
) -> Policy:
    """The decision with the lowest cost limit for each kind of request.

    `propensity` holds the probability that the row's own decision had. The kinds are made from the
    `features` that matter, which by default are chosen among all other columns.
    """
    _check_between("confidence", confidence, 0.5, 1)
    table = Table(data)
    if features is None:
        frame = table.batch.frame
        known = roles.find_roles(frame.columns, {})
        taken = {*map(table.column, (decision, cost, propensity)), *map(known.get, _NO_FEATURES)}
        features = [c.name for c in frame if c.name not in taken and not c.dtype.is_nested()]
    names = list(map(table.column, column_list(features)))
    _check_distinct(table, decision, cost, propensity, *names)
    decisions = table.needed_labels(decision)
    costs, chances = table.needed(cost, propensity).T
    table.batch.refuse(
        (chances < 1e-12) | (chances > 1),
        table.column(propensity),
        "is not the probability of a decision that was taken, which is above 0 and at most 1.",
    )
    result = choose_policy(
        table.coded(decisions),
        costs[table.complete],
        chances[table.complete],
        {name: table.feature(name) for name in names},
        confidence,
    )
    return replace(result, skipped_rows=table.skipped)


def contexts(
    bundle: str | os.PathLike[str],
    log: Sources,
    *,
    by: str,
    value: float,
    auction: Auction | None = None,
    periods: int | None = None,
    confidence: float = 0.95,
) -> Contexts:
    """The bid multiplier with the least regret over the likely mixes of the contexts in `by`.

    `periods` is how many independent looks at the mix the log gives: by default, its days.
    `auction` is the kind of the rows that state none, and by default the bundle's.
    """
    _check_between("value", value, 0, MAX_AMOUNT)
    _check_between("confidence", confidence, 0.5, 1)
    _check_between("number of periods", 1 if periods is None else periods, 0, 1e12)
    scorer, table = Scorer(bundle), Table(log)
    if not scorer.manifest.losses_known:
        raise InputError(
            "The bundle was trained on wins alone, so it can't tell what a bid would win. Train on "
            "a log with its lost bids, or with --complete if none was lost."
        )
    batch = table.batch
    notes = absent_features(scorer, batch)
    context, names = pool_contexts(*table.coded(table.labels(by)))
    columns = find_roles(scorer, batch)
    floor, first, time, weight = (
        read(batch, columns[role]) if role in columns else np.full(len(context), np.nan)
        for role, read in {
            "floor": roles.amounts,
            "auction": roles.first_price,
            "timestamp": times,
            "sample_weight": roles.amounts,
        }.items()
    )
    auction = auction or scorer.manifest.auction
    if auction is None and np.isnan(first).any():
        notes.append("auctions of unknown kind (taken as second-price; see --auction)")
    first, weight = np.nan_to_num(first, nan=auction == "first"), np.where(weight > 0, weight, 1)
    ids = encode_batch(scorer.encoder, batch)
    surplus = context_surplus(scorer, ids, context, weight, value, np.nan_to_num(floor), first)
    days = np.nan_to_num(np.fmax.reduce(time) - np.fmin.reduce(time)) / _DAY
    sizes = np.bincount(context, weight).astype(float)
    result = choose_multiplier(surplus, sizes, names, periods or math.ceil(days) or 1, confidence)
    return replace(result, notes=tuple(notes))


def inventory(
    data: Sources,
    *,
    location: str | Sequence[str],
    count: str | None = None,
    confidence: float = 0.9,
) -> Inventory:
    """How many impressions each area will bring in a period as long as the data's.

    A row is one impression, unless there is a `count` column, or one with a usual name for that.
    """
    _check_between("confidence", confidence, 0.5, 1)
    table = Table(data)
    axes = _location_columns(table, location)
    count = table.first_of(_COUNT_NAMES) if count is None else table.column(count)
    points, counts = _coordinates(table, axes), None
    if count is not None:
        _check_distinct(table, count, *axes)
        counts = table.needed(count)[:, 0]
        table.batch.refuse(counts < 0, count, "is negative, and so no count.")
        counts = counts[table.complete]
    result = forecast_inventory(points[table.complete], counts, confidence)
    return replace(result, axes=axes, count_column=count, skipped_rows=table.skipped)


def plot(result: object, path: str | os.PathLike[str]) -> None:
    """Draw the result of any analysis to a PNG, SVG, PDF or JPEG file. It needs Matplotlib."""
    from bidsight_training.robust.plots import save_plot

    save_plot(result, Path(path))


def _check_between(name: str, value: float, low: float, high: float) -> None:
    if not low < value < high:
        raise InputError(f"The {name} must be above {low:g} and below {high:g}, not {value:g}.")


def _check_distinct(table: Table, *names: str) -> None:
    columns = list(map(table.column, names))
    if twice := [column for column in columns if columns.count(column) > 1]:
        raise InputError(f"The column {twice[0]!r} is given twice. Each role needs its own.")


def _location_columns(table: Table, location: str | Sequence[str]) -> tuple[str, ...]:
    names = column_list(location)
    if len(names) not in (1, 2):
        raise InputError(f"The location must be one or two columns, not {len(names)}.")
    _check_distinct(table, *names)
    return tuple(map(table.column, names))


def _coordinates(table: Table, axes: Sequence[str]) -> Floats:
    """Devices report (0, 0) for no location, so far from all other points it counts as empty."""
    points = table.needed(*axes)
    zero = ~points.any(axis=1)
    others = points[table.complete & ~zero]
    if len(axes) == 2 and len(others):
        low, high = others.min(axis=0), others.max(axis=0)
        if np.maximum(low, -high).max() > (high - low).max() / 2:
            table.complete &= ~zero
    return points


def _holds_regions(table: Table, name: str) -> bool:
    """Whether the column holds names or codes, and no coordinate."""
    if table.is_text(name):
        return True
    values = np.nan_to_num(cells.numbers(table.batch, name))
    return not (values % 1).any() and is_repeated(distinct_places(values[:, None])[1])
