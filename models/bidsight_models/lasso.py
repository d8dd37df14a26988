"""The weighted square-root LASSO, solved from sufficient statistics.

With `gram = F'F`, `moment = F'y` and `square = y'y`, it minimises

    J(θ) = |y - Fθ| + sum_k shares[k] |F_k| |θ_k|.

Each round moves only the coordinates that break the optimality conditions, and then jumps to the
exact minimum for the signs found. A warm start usually needs one round, whatever the width.
"""

from math import copysign, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import daxpy, ddot, dgemv, dscal, dtrsv
from scipy.linalg.lapack import dpotrf

from bidsight_models.arrays import Floats, Ints

_Doubles = NDArray[Any]
"""Always float64, as BLAS needs to work in place."""
_MAX_ROUNDS = 200
_TOLERANCE = 1e-11
_ROUNDING = 1e-16
"""The least residual, relative to y'y. At exactly 0 the penalties would lose their pull."""
_JITTER = 1e-13
"""Added to the diagonal, relative to it, so that collinear columns can be factorised."""


def square_root_lasso(
    gram: Floats, moment: Floats, square: float, shares: Floats, start: Floats
) -> Floats:
    """The θ that minimises J. A share of 0 frees a column, and one of 1 or more holds it at 0."""
    diagonal, theta = gram.diagonal(), start.copy()
    norms = np.sqrt(diagonal)
    penalties, slack = np.minimum(shares, 2.0) * norms, _TOLERANCE * sqrt(square) * norms
    for attempt in range(_MAX_ROUNDS):
        slope, residual = _after(gram, moment, square, theta)
        residual = max(residual, _ROUNDING * square)
        pull = sqrt(residual) * penalties
        if attempt:
            excess = np.where(theta, np.abs(slope - np.copysign(pull, theta)), np.abs(slope) - pull)
            (movable,) = (excess > slack).nonzero()
            if not movable.size:
                break
        else:  # Only those that enter or leave: the descent moves the others all at once.
            wanted = np.abs(slope + diagonal * theta) > pull + slack
            (movable,) = (wanted != theta.astype(bool)).nonzero()
        residual = _sweep(gram, penalties, theta, slope, residual, movable)
        _descend(gram, penalties, theta, slope, residual)
    return theta


def _after(
    gram: _Doubles, slope: _Doubles, residual: float, move: _Doubles
) -> tuple[_Doubles, float]:
    """The slope F'r and the residual r'r, for r = y - Fθ, once θ has made this move."""
    after = dgemv(-1.0, gram.T, move, beta=1.0, y=slope)
    return after, max(residual - ddot(move, slope) - ddot(move, after), 0.0)


def _sweep(
    gram: _Doubles,
    penalties: _Doubles,
    theta: _Doubles,
    slope: _Doubles,
    residual: float,
    columns: Ints,
) -> float:
    """Minimise J along each column in turn. Updates θ and `slope`, and returns the residual."""
    for k in columns.tolist():
        norm, old, gradient = gram.item(k, k), theta.item(k), slope.item(k)
        weight = penalties.item(k) ** 2
        fit = gradient + norm * old
        without, new = residual + old * (fit + gradient), 0.0
        if weight < norm:
            shrinkage = sqrt(max(norm * without - fit * fit, 0.0) * weight / (norm - weight))
            new = copysign(max(abs(fit) - shrinkage, 0.0), fit) / norm or 0.0
        if step := old - new:
            residual += step * (norm * step + 2 * gradient)
            daxpy(gram[k], slope, a=step)
            theta[k] = new
    return max(residual, 0.0)


def _descend(
    gram: _Doubles, penalties: _Doubles, theta: _Doubles, slope: _Doubles, residual: float
) -> None:
    """Minimise J over the nonzero coordinates, in place, dropping those that reach zero."""
    while (active := theta.nonzero()[0]).size:
        block, now, push = gram.take(active, 0).take(active, 1), theta[active], slope[active]
        pull, size = np.copysign(penalties[active], now), active.size
        dscal(1 + _JITTER, block.ravel(), n=size, incx=size + 1)
        root, failed = dpotrf(block.T, lower=True, clean=False, overwrite_a=True)
        if failed:
            return
        ahead, back = dtrsv(root, push, lower=True), dtrsv(root, pull, lower=True)
        # At the minimum, |r|² = (the least-squares residual) + |r|² pull' gram⁻¹ pull.
        room, least = 1 - ddot(back, back), max(residual - ddot(ahead, ahead), 0.0)
        length = sqrt(least / room if room > 0 else residual)
        step = dtrsv(root, daxpy(back, ahead, a=-length), lower=True, trans=1)
        # A penalised coordinate reaches zero before the end of the step if this is below -1.
        reach = step / now * pull.astype(bool)
        if (farthest := reach.item(first := reach.argmin())) >= -1:
            theta[active] = now + step
            return
        move = np.zeros(len(theta))
        move[active] = step / -farthest
        move[active[first]] = -now[first]
        theta += move
        slope, residual = _after(gram, slope, residual, move)
