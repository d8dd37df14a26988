"""The effect of an exposure x on an outcome y when both follow the location s (paper III).

    y = τ(s) x + β(s) + noise

Taking what location explains out of x and y removes the unknown β, and covariance fitting then maps
τ(s). The paper reads its interval off shrunken fits, which makes it cover too seldom. Here location
is taken out by plain least squares, and the average effect comes from an unshrunken refit.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from scipy.linalg import pinvh
from scipy.sparse import csr_array
from scipy.special import stdtrit

from bidsight_models.arrays import Floats, Ints
from bidsight_models.errors import InputError
from bidsight_models.predictor import CovarianceFit
from bidsight_training.matrices import sparse_rows
from bidsight_training.robust.space import (
    distinct_places,
    grid_cells,
    is_repeated,
    spline_basis,
)

_MIN_ROWS = 50
_MIN_CHANGES = 10
_MIN_FREE_SHARE = 0.005
"""The least share of the exposure's variance that location must leave unexplained."""
_MAX_SPLINES = {1: 200, 2: 900}
_ROWS_AN_EFFECT = 25
"""The rows needed for each column of the map."""
_MAX_EFFECTS = {1: 12, 2: 49}
_MAX_REGION_EFFECTS = 200
_CELLS_AN_AXIS = {1: 20, 2: 12}


class LocalEffect(msgspec.Struct, frozen=True):
    """The effect in a region or a grid cell, or None where the exposure doesn't vary there."""

    location: str | list[float]
    rows: int
    effect: float | None


class Lift(msgspec.Struct, frozen=True, kw_only=True):
    """Outcome gained for each unit of exposure, averaged over the places where it varies."""

    effect: float
    low: float
    high: float
    confidence: float
    naive_effect: float
    """The plain regression slope, which ignores location."""
    rows: int
    local: list[LocalEffect]
    axes: tuple[str, ...] = ()
    skipped_rows: int = 0


def lift_over_space(exposure: Floats, outcome: Floats, points: Floats, confidence: float) -> Lift:
    """The effect where the location is one or two coordinates."""
    _check(exposure, outcome, points)
    rows, axes = points.shape
    both = np.column_stack([exposure, outcome])
    _, place = distinct_places(points)
    if is_repeated(place):
        residuals, used = _within(place, both)
    else:
        # Leftover confounding biases the effect, so the surface is as fine as the rows allow.
        splines = min(rows / 2.5, 40 + rows / 5, _MAX_SPLINES[axes])
        residuals, used = _beyond(spline_basis(points, splines), both)
    effects = min(rows // _ROWS_AN_EFFECT, _MAX_EFFECTS[axes])
    shapes = spline_basis(points, effects) if effects >= 4**axes else csr_array((rows, 0))
    centres, cell, _ = grid_cells(points, _CELLS_AN_AXIS[axes])
    return _estimate(both, residuals, used, shapes, cell, centres.tolist(), confidence)


def lift_over_regions(
    exposure: Floats, outcome: Floats, region: Ints, names: Sequence[str], confidence: float
) -> Lift:
    """The effect where the location is one of `names`, given by its number."""
    _check(exposure, outcome, region)
    both = np.column_stack([exposure, outcome])
    residuals, used = _within(region, both)
    sizes = np.bincount(region)
    largest = np.argsort(-sizes, kind="stable")[:_MAX_REGION_EFFECTS]
    shapes = sparse_rows(region[:, None], len(names))[:, largest[sizes[largest] >= _ROWS_AN_EFFECT]]
    return _estimate(both, residuals, used, shapes, region, names, confidence)


def _check(exposure: Floats, outcome: Floats, location: Floats | Ints) -> None:
    if len(exposure) < _MIN_ROWS:
        raise InputError(
            f"There is not enough data: {len(exposure)} rows, where {_MIN_ROWS} are the fewest."
        )
    for role, values in {"exposure": exposure, "outcome": outcome, "location": location}.items():
        if not np.ptp(values, axis=0).any():
            raise InputError(f"The {role} has no variation: it is the same on every row.")
    if (changes := np.count_nonzero(outcome != np.median(outcome))) < _MIN_CHANGES:
        raise InputError(
            f"There is not enough data: the outcome is the same on all rows but {changes}."
        )


def _within(group: Ints, columns: Floats) -> tuple[Floats, int]:
    """The columns less their group's means, and the degrees of freedom that this used."""
    sizes = np.bincount(group)
    members = sparse_rows(group[:, None], len(sizes))
    return columns - (members.T @ columns)[group] / sizes[group, None], len(sizes)


def _beyond(basis: csr_array, columns: Floats) -> tuple[Floats, int]:
    """The columns' least-squares residuals, and the degrees of freedom that this used."""
    centred = columns - columns.mean(axis=0)
    inverse, rank = pinvh((basis.T @ basis).toarray(), rtol=1e-11, return_rank=True)
    return centred - basis @ (inverse @ (basis.T @ centred)), rank


def _estimate(
    both: Floats,
    residuals: Floats,
    used: int,
    shapes: csr_array,
    area: Ints,
    names: Sequence[str | list[float]],
    confidence: float,
) -> Lift:
    """Fit `τ(s) = τ + (shapes - their mean) @ θ` to the residuals, so that τ is the average."""
    rows = len(both)
    spread = both[:, 0].std()
    x, y = residuals[:, 0] / spread, residuals[:, 1]
    sizes = np.bincount(area)
    if x.var() < _MIN_FREE_SHARE or rows - used < _MIN_ROWS / 3:
        raise InputError(
            "The exposure has too little variation within a location, so its effect can't be told "
            "from that of the location. It needs rows of one place with different exposures."
        )
    # Where the exposure is all but fixed the effect is unknown, and stays out of the average.
    fixed = shapes.T @ (x * x) <= 0.03 * x.var() * shapes.sum(axis=0)
    counted = 1 - shapes @ fixed.astype(float)
    known = (np.bincount(area, counted) > sizes / 2) & (np.bincount(area, x * x) > 1e-12)
    columns = np.column_stack([np.ones(rows), shapes[:, ~fixed].toarray()])
    columns[:, 1:] -= np.average(columns[:, 1:], axis=0, weights=counted)
    fit = CovarianceFit(columns.shape[1], free=[0])
    fit.add(columns * x[:, None], y)
    local = np.bincount(area, fit.predict(columns) / spread) / np.maximum(sizes, 1)

    effect, error, freedom = _average_effect(columns, x, y, rows - used)
    margin = stdtrit(freedom, (1 + confidence) / 2) * error
    covariance = np.cov(both.T)
    return Lift(
        effect=float(effect / spread),
        low=float((effect - margin) / spread),
        high=float((effect + margin) / spread),
        confidence=confidence,
        naive_effect=float(covariance[0, 1] / covariance[0, 0]),
        rows=rows,
        local=[
            LocalEffect(
                names[index], int(sizes[index]), float(local[index]) if known[index] else None
            )
            for index in np.flatnonzero(sizes).tolist()
        ],
    )


def _average_effect(
    columns: Floats, x: Floats, y: Floats, freedom: int
) -> tuple[float, float, int]:
    """The first coefficient of y on `columns * x`, its sandwich error and the freedom left."""
    design = columns * x[:, None]
    solver = design @ pinvh(design.T @ design, rtol=1e-11)
    theta = y @ solver
    leverage = np.minimum(np.vecdot(design, solver), 0.99)
    noise = solver[:, 0] * (y - design @ theta) / (1 - leverage)
    variance = noise @ noise * len(y) / freedom + (columns @ theta).var() / len(y)
    return theta[0], np.sqrt(variance), freedom - len(theta)
