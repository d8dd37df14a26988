"""The products `F'F` and `F'y` of a batch of rows, each by the quickest way for its form."""

from math import prod
from typing import Any

import numpy as np
from scipy.sparse import issparse

from bidsight_models.arrays import Floats, Ints

Rows = Any
"""A NumPy or SciPy sparse array of shape `[rows, columns]`."""
_SPARSE_SHARE = 0.125
"""With more of their cells filled, sparse rows are quicker as a dense array."""


def as_rows(features: Any) -> Rows:
    """The features as floats, without a copy where they are already. float32 stays so."""
    kind = np.float32 if getattr(features, "dtype", None) == np.float32 else np.float64
    if not issparse(features):
        return np.asarray(features, kind)
    rows: Rows = features.astype(kind, copy=False)
    if rows.nnz > _SPARSE_SHARE * prod(rows.shape):
        return rows.toarray()
    return rows.tocsr().astype(float, copy=False)


def scaled(rows: Rows, factors: Floats) -> Rows:
    """Each row times its factor."""
    column = factors[:, None]
    return rows * column if isinstance(rows, np.ndarray) else rows.multiply(column).tocsr()


def products(rows: Rows, targets: Floats) -> tuple[Floats, Floats]:
    """`F'F` and `F'y`."""
    if isinstance(rows, np.ndarray):
        moment = targets.astype(rows.dtype, copy=False) @ rows  # First: it fills the cache faster.
        return rows.T @ rows, moment
    sizes = rows.indptr[1:] - rows.indptr[:-1]
    if rows.nnz > len(targets) and (sizes == sizes[0]).all() and (rows.data == 1).all():
        return _count(rows.indices.reshape(len(targets), -1), rows.shape[1], targets)
    return (rows.T @ rows).toarray(), targets @ rows


def _count(places: Ints, width: int, targets: Floats) -> tuple[Floats, Floats]:
    """For one-hot rows, which all have ones in equally many places, `F'F` is a count of pairs."""
    slots = places.T.astype(np.min_scalar_type(width * width), order="C")
    starts = slots * width
    pairs = np.concatenate([slots[k:] + starts[:-k] for k in range(1, len(slots))], dtype=np.intp)
    counts = np.bincount(pairs.ravel(), minlength=width * width).reshape(width, width)
    gram = np.add(counts, counts.T, dtype=float)
    # Each one has been paired with every other one of its row.
    gram.ravel()[:: width + 1] += gram.sum(axis=0) / (len(slots) - 1)
    return gram, np.bincount(slots.ravel(), np.concatenate([targets] * len(slots)), width)
