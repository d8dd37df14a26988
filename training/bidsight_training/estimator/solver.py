"""The linear algebra of `Effects`: a design matrix, and Newton systems solved in linear time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from bidsight_models.arrays import Floats, Ints

_SKETCH_COLUMNS, _SKETCH_ROWS = 200, 2000


@dataclass(frozen=True)
class Hessian:
    """Xᵀ diag(curvature) X + diag(precision), for the design X = [rows · matrix, denseᵀ]."""

    rows: csr_array
    matrix: csr_array
    dense: Floats
    curvature: Floats
    precision: Floats

    def times(self, vector: Floats) -> Floats:
        """X · vector."""
        sparse, dense = np.split(vector, [self.matrix.shape[1]])
        product: Floats = self.rows @ (self.matrix @ sparse) + dense @ self.dense
        return product

    def times_transposed(self, vector: Floats) -> Floats:
        """Xᵀ · vector."""
        return np.append(vector @ self.rows @ self.matrix, self.dense @ vector)

    @cached_property
    def information(self) -> Floats:
        """The diagonal, without the prior's precision."""
        sparse = self.curvature @ self.rows @ self.matrix.power(2)
        return np.append(sparse, self.dense**2 @ self.curvature)

    def solve(self, right: Floats, rtol: float) -> Floats:
        """By conjugate gradients, which the `_sketch` spares most of their steps."""
        scale = 1 / np.sqrt(self.information + self.precision)
        block, factor = self._sketch

        def product(vector: Floats) -> Floats:
            vector = scale * vector
            data = self.times_transposed(self.curvature * self.times(vector))
            return scale * (data + self.precision * vector)

        def guess(vector: Floats) -> Floats:
            solved, own = vector.copy(), scale[block]
            solved[block] = cho_solve(factor, vector[block] / own, check_finite=False) / own
            return solved

        hessian, inverse = (
            LinearOperator((len(right),) * 2, each, dtype=np.float64) for each in (product, guess)
        )
        solution: Floats = scale * cg(hessian, scale * right, rtol=rtol, maxiter=200, M=inverse)[0]
        return solution

    @cached_property
    def _sketch(self) -> tuple[Ints, tuple[Floats, bool]]:
        """The best measured coefficients, which are the most entangled, and the Cholesky factor of
        their block, as a sample of the rows gives it."""
        sparse, total = self.matrix.shape[1], self.curvature.cumsum()
        best = np.argsort(-(self.information / self.precision)[:sparse])[:_SKETCH_COLUMNS]
        block = np.append(best, np.arange(sparse, len(self.precision)))
        share = total[-1] / _SKETCH_ROWS
        some = np.searchsorted(total, (np.arange(_SKETCH_ROWS) + 0.5) * share)
        design = np.hstack(
            [(self.rows[some] @ self.matrix[:, best]).toarray(), self.dense[:, some].T]
        )
        ridge = self.precision[block] + 1e-6 * self.information[block]
        return block, cho_factor(share * (design.T @ design) + np.diag(ridge), check_finite=False)
