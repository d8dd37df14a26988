"""Online prediction by covariance fitting (SPICE): a sparse linear model with nothing to tune."""

from collections.abc import Sequence
from math import isfinite, sqrt

import numpy as np
from numpy.typing import ArrayLike

from bidsight_models.arrays import Floats
from bidsight_models.errors import InputError
from bidsight_models.lasso import square_root_lasso
from bidsight_models.products import Rows, as_rows, products, scaled


class CovarianceFit:
    """A linear predictor that learns from a stream in memory that doesn't grow with it.

    Its coefficients minimise `|y - Fθ| + penalty * sum_k |F_k| |θ_k| / sqrt(n)` over all the rows
    added so far. The sum leaves out the `free` columns, such as a constant. A penalised column
    gets a coefficient only when its z-score is above `penalty`, which may differ by column.

    >>> rng = np.random.default_rng(0)
    >>> fit = CovarianceFit(4, free=[0], penalty=3)
    >>> for _ in range(20):
    ...     rows = np.column_stack([np.ones(500), rng.normal(size=(500, 3))])
    ...     fit.add(rows, 2 + 3 * rows[:, 1] + rng.normal(size=500))
    >>> fit.solve().round(1)
    array([2., 3., 0., 0.])
    >>> fit.predict([[1, 2, 0, 0]]).round()
    array([8.])
    """

    def __init__(self, columns: int, *, free: Sequence[int] = (), penalty: ArrayLike = 1.0) -> None:
        self.penalties = np.full(columns, penalty, float)
        self.penalties[list(free)] = 0.0
        self.gram: Floats = np.zeros((columns, columns))
        self.moment: Floats = np.zeros(columns)
        self.square = 0.0
        self.weight = 0.0
        self.weight_square = 0.0
        self._coefficients: Floats = np.zeros(columns)

    @property
    def count(self) -> float:
        """The effective number of rows, n."""
        return self.weight**2 / self.weight_square if self.weight_square else 0.0

    def add(
        self,
        features: ArrayLike | Rows,
        targets: ArrayLike,
        *,
        repeats: ArrayLike | None = None,
        importance: ArrayLike | None = None,
        precision: ArrayLike | None = None,
    ) -> None:
        """Learn a batch: `features` is `[rows, columns]`, and the rest hold one number a row.

        The weights multiply, and differ in what they do to `count`. `repeats` says how many times
        a row occurred, `importance` reweights it toward another population, and `precision` is
        the inverse of its noise variance. Features of type float32 are multiplied in that
        precision, which is twice as fast; the running sums are always float64. One-hot rows are
        fastest as a SciPy CSR array.
        """
        rows, y = as_rows(features), np.asarray(targets, float)
        if y.ndim != 1 or rows.shape != (len(y), len(self.moment)):
            raise InputError(
                f"Expected features of shape [rows, {len(self.moment)}] and one target a row, "
                f"but got shapes {rows.shape} and {y.shape}."
            )
        weight = weight_square = float(len(y))
        with np.errstate(invalid="ignore", over="ignore"):
            if not (repeats is None and importance is None and precision is None):
                times = _weights("repeats", repeats, len(y))
                share = _weights("importance", importance, len(y))
                root = np.sqrt(times * share * _weights("precision", precision, len(y)))
                rows, y = scaled(rows, root), y * root
                weight, weight_square = float(times @ share), float(times @ share**2)
            (gram, moment), square = products(rows, y), float(y @ y)
        if not isfinite(gram.trace() + square):
            raise InputError("Features and targets must be finite. The batch was not learned.")
        self._accumulate(gram, moment, square, weight, weight_square)

    def forget(self, factor: float) -> None:
        """Multiply the weight of every row so far by `factor`: `0.5 ** (elapsed / half_life)`."""
        if not 0 <= factor <= 1:
            raise InputError(f"The forgetting factor must lie between 0 and 1, not {factor}.")
        self.gram *= factor
        self.moment *= factor
        self.square *= factor
        self.weight *= factor
        self.weight_square *= factor**2

    def merge(self, other: "CovarianceFit") -> None:
        """Learn all that `other` has learned, as if its rows had been added here."""
        if other.gram.shape != self.gram.shape:
            raise InputError(
                f"Can't merge a fit of {len(other.moment)} columns into one of {len(self.moment)}."
            )
        self._accumulate(other.gram, other.moment, other.square, other.weight, other.weight_square)

    def solve(self) -> Floats:
        """The coefficients. Each solve starts from the last, so solving often is cheap."""
        shares = self.penalties / sqrt(self.count or 1.0)
        self._coefficients = square_root_lasso(
            self.gram, self.moment, self.square, shares, self._coefficients
        )
        return self._coefficients.copy()

    def predict(self, features: ArrayLike | Rows) -> Floats:
        """The predicted target of each row."""
        predictions: Floats = as_rows(features) @ self.solve()
        return predictions

    def _accumulate(
        self, gram: Floats, moment: Floats, square: float, weight: float, weight_square: float
    ) -> None:
        self.gram += gram
        self.moment += moment
        self.square += square
        self.weight += weight
        self.weight_square += weight_square


def _weights(name: str, values: ArrayLike | None, rows: int) -> Floats:
    weights = np.ones(rows) if values is None else np.asarray(values, dtype=float)
    if weights.shape != (rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"`{name}` must hold one finite number, 0 or more, for each row.")
    return weights


def laplace_basis(points: ArrayLike, half_widths: ArrayLike, terms: int = 10) -> Floats:
    """Sine features for smooth functions on the box from `-half_widths` to `half_widths`.

    `points` is `[rows]` or `[rows, dimensions]`, and the result has `terms ** dimensions` columns.
    All are 0 on the boundary and beyond it, so centre the points, leave a margin, and add a free
    constant.
    """
    axes = np.atleast_2d(np.asarray(points, dtype=float).T)
    basis = np.ones((axes.shape[1], 1))
    for axis, half in zip(axes, np.broadcast_to(half_widths, len(axes)), strict=True):
        angle = np.pi * (np.clip(axis, -half, half) + half) / (2 * half)
        waves = np.sin(np.outer(angle, np.arange(1, terms + 1))) / np.sqrt(half)
        basis = (basis[:, :, None] * waves[:, None, :]).reshape(len(axis), basis.shape[1] * terms)
    return basis
