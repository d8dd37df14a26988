"""Sparse matrices with the same number of entries in every row."""

import numpy as np
from scipy.sparse import csr_array

from bidsight_models.arrays import Floats, Ints
from bidsight_training.bidlog import BidLog


def sparse_rows(places: Ints, width: int, values: Floats | None = None) -> csr_array:
    """The matrix whose row `i` holds `values[i]`, or ones, in the columns `places[i]`."""
    data = np.ones(places.size) if values is None else values.ravel()
    # With int32 starts, SciPy shares int32 places and does not copy them.
    kind = np.int32 if places.size < 2**31 else np.int64
    starts = np.arange(len(places) + 1, dtype=kind) * places.shape[1]
    return csr_array((data, places.ravel(), starts), shape=(len(places), width))


def one_hot(log: BidLog) -> csr_array:
    """Which rows of the lookup table each row of the log uses."""
    return sparse_rows(log.ids, log.encoder.rows)
