"""How many impressions each area will bring (paper VI).

A penalised Poisson model smooths the counts over space. The intervals don't trust it: they come
from its errors on areas that it was not fitted to, among areas of like size.
"""

from math import ceil

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import ndtri

from bidsight_models.arrays import Floats, Ints
from bidsight_models.errors import InputError
from bidsight_training.robust.conformal import conformal_limit
from bidsight_training.robust.space import (
    distinct_places,
    grid_cells,
    is_repeated,
    spline_basis,
    with_constant,
)

_PENALTY_EXPONENT = 0.499
_FOLDS = 10
_MIN_AREAS = 20
_MAX_LISTED_AREAS = 10_000
_MAX_SPLINES = 400
_MAX_STRATA = 8
_IMPRESSIONS_A_CELL = 20
_CELLS_AN_AXIS = {1: (40, 100), 2: (7, 30)}


class Area(msgspec.Struct, frozen=True):
    """One area's count in the file, and its forecast for a period as long as the file's."""

    location: list[float]
    observed: float
    expected: float
    low: int
    high: int


class Inventory(msgspec.Struct, frozen=True, kw_only=True):
    """The areas, the busiest first."""

    confidence: float
    cell_size: list[float] | None
    """The grid's step on each axis, or None where the areas are the file's own locations."""
    areas: list[Area]
    axes: tuple[str, ...] = ()
    count_column: str | None = None
    skipped_rows: int = 0


def forecast_inventory(points: Floats, counts: Floats | None, confidence: float) -> Inventory:
    """Forecast the areas of `points`, which hold one impression each unless `counts` says more."""
    centres, area = distinct_places(points)
    cell_size = None
    if _is_scattered(centres, area, counted=counts is not None):
        axes = int(np.count_nonzero(np.ptp(points, axis=0)))
        per_axis = np.clip((len(points) / _IMPRESSIONS_A_CELL) ** (1 / axes), *_CELLS_AN_AXIS[axes])
        centres, area, size = grid_cells(points, int(per_axis))
        cell_size = size.tolist()
    observed = np.bincount(area, counts, len(centres)).astype(float)
    needed = max(_MIN_AREAS, ceil(confidence / (1 - confidence) - 1e-9))
    if len(centres) < needed:
        raise InputError(
            f"There is not enough data: a {confidence * 100:g}% interval needs {needed} areas or "
            f"more, and the rows have {len(centres)} distinct locations."
        )
    if not observed.any():
        raise InputError("Every count is 0, so there is nothing to forecast.")
    expected, low, high = _forecast(centres, observed, 1 - confidence)
    columns = (centres, observed, expected, low.astype(int), high.astype(int))
    order = np.argsort(-expected, kind="stable")
    areas = list(map(Area, *(column[order].tolist() for column in columns)))
    return Inventory(confidence=confidence, cell_size=cell_size, areas=areas)


def fit_poisson(basis: csr_array, counts: Floats) -> Floats:
    """The θ that minimises `mean(μ - y ln μ) + n^-γ sum_k rms(basis_k) |θ_k|`, with γ = 0.499.

    Here `ln μ = θ[0] + basis @ θ[1:]`, and θ[0] is free.
    """
    rows = len(counts)
    squares = basis.multiply(basis)
    penalty = np.append(0, np.sqrt(squares.sum(axis=0) * rows ** (1 - 2 * _PENALTY_EXPONENT)))
    design = with_constant(basis)
    transposed = design.T
    # Steps are measured in standard errors, and θ is split into two parts that are 0 or more.
    scale = 1 / np.sqrt(np.append(counts.sum(), squares.T @ counts) + 1)
    level = np.log(counts.mean() + 1e-9)
    log_counts = np.log(np.where(counts > 0, counts, 1))

    def objective(parts: Floats) -> tuple[float, Floats]:
        up, down = parts.reshape(2, -1) * scale
        log_mean = np.minimum(level + design @ (up - down), 100)
        excess = np.exp(log_mean) - counts
        slope = transposed @ excess
        value = excess.sum() - counts @ (log_mean - log_counts) + penalty @ (up + down)
        return value, (np.array([penalty + slope, penalty - slope]) * scale).ravel()

    size = 2 * len(scale)
    best = minimize(
        objective,
        np.zeros(size),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * size,
        options={"ftol": 1e-11, "maxiter": 600},
    )
    up, down = best.x.reshape(2, -1) * scale
    theta: Floats = up - down
    theta[0] += level
    return theta


def _is_scattered(places: Floats, place: Ints, *, counted: bool) -> bool:
    """Whether the distinct places are single positions, and not areas already."""
    if not counted:
        return len(places) >= _MIN_AREAS and not is_repeated(place)
    lattice = np.prod([len(np.unique(axis)) for axis in places.T])
    return bool(len(places) > _MAX_LISTED_AREAS and lattice > 4 * len(places))


def _forecast(centres: Floats, counts: Floats, miss: float) -> tuple[Floats, Floats, Floats]:
    """Each area's expected count and interval. Errors are measured on the square-root scale."""
    basis = spline_basis(centres, min(len(counts) / 4, _MAX_SPLINES))
    highest = float(np.log(counts.sum()))

    def predict(theta: Floats) -> Floats:
        log_means: Floats = theta[0] + basis @ theta[1:]
        capped: Floats = log_means.clip(max=highest)
        return np.exp(capped)

    fold = np.random.default_rng(0).permutation(len(counts)) % _FOLDS
    unseen = np.empty(len(counts))
    for held in (fold == index for index in range(_FOLDS)):
        unseen[held] = predict(fit_poisson(basis[~held], counts[~held]))[held]
    errors = np.abs(np.sqrt(counts) - np.sqrt(unseen))
    expected = predict(fit_poisson(basis, counts))

    # One margin for all would be right on average, but too narrow for the busy areas.
    count = int(np.clip(len(counts) * miss / 5, 1, _MAX_STRATA))
    strata = np.array_split(np.argsort(unseen), count)
    margins = np.array([conformal_limit(errors[stratum], miss) for stratum in strata])
    margin = margins[np.searchsorted([unseen[stratum[0]] for stratum in strata[1:]], expected)]
    low, high = np.sqrt(expected) - margin, np.sqrt(expected) + margin
    # An area that is unlike its neighbours may stay so, and its interval makes room for that.
    own, noise = np.sqrt(counts), ndtri(1 - miss / 2) * np.sqrt(0.5)
    low, high = np.where(own < low, own - noise, low), np.where(own > high, own + noise, high)
    most = np.fmax(np.round(high**2), np.ceil(expected), dtype=np.float64)
    return expected, np.round(np.maximum(low, 0) ** 2), most
