"""Locations with one or two coordinates, as `[rows, axes]` arrays: smooth bases and areas."""

import numpy as np
from scipy.interpolate import BSpline
from scipy.sparse import csr_array, hstack

from bidsight_models.arrays import Floats, Ints
from bidsight_training.matrices import sparse_rows

_DEGREE = 3
_ROWS_AT_A_PLACE = 4


def spline_basis(points: Floats, columns: float) -> csr_array:
    """About so many products of cubic B-splines, with knots where the points are. Rows sum to 1."""
    rows = len(points)
    axes = [axis for axis in points.T if np.ptp(axis)]
    values, places, width = np.ones((rows, 1)), np.zeros((rows, 1), dtype=np.int64), 1
    for axis in axes:
        breaks = max(round(columns ** (1 / len(axes))) - _DEGREE + 1, 2)
        knots = np.unique(np.quantile(axis, np.linspace(0, 1, breaks)))
        splines = BSpline.design_matrix(axis, np.pad(knots, _DEGREE, mode="edge"), _DEGREE)
        # Each row has exactly four entries for each axis, so the product needs no search.
        values = (values[:, :, None] * splines.data.reshape(rows, 1, -1)).reshape(rows, -1)
        places = places[:, :, None] * splines.shape[1] + splines.indices.reshape(rows, 1, -1)
        places, width = places.reshape(rows, -1), width * splines.shape[1]
    return sparse_rows(places, width, values)


def with_constant(columns: csr_array) -> csr_array:
    """The matrix with a first column of ones."""
    return hstack([csr_array(np.ones((columns.shape[0], 1))), columns], format="csr")


def distinct_places(points: Floats) -> tuple[Floats, Ints]:
    """The distinct points, and which of them each row is at."""
    _, first, place = np.unique(
        points @ np.array([1, 1j])[: points.shape[1]], return_index=True, return_inverse=True
    )
    return points[first], place


def is_repeated(place: Ints) -> bool:
    """Whether the rows lie at a few fixed places, such as city centres, and not all over."""
    return bool(len(place) >= _ROWS_AT_A_PLACE * (place.max() + 1))


def grid_cells(points: Floats, per_axis: int) -> tuple[Floats, Ints, Floats]:
    """Cut the points' bounding box into equal cells: their centres, each row's cell, their size."""
    low, span = points.min(axis=0), np.ptp(points, axis=0)
    shape = np.where(span > 0, per_axis, 1)
    size = span / shape
    steps = np.minimum((points - low) / np.where(span > 0, size, 1), shape - 1).astype(np.int64)
    centres = low + (np.array(list(np.ndindex(*shape))) + 0.5) * size
    return centres, np.ravel_multi_index(tuple(steps.T), tuple(shape)), size
