"""The weighted square-root LASSO, solved from sufficient statistics.

With `gram = F'F`, `moment = F'y` and `square = y'y`, it minimises

    J(θ) = |y - Fθ| + sum_k penalties[k] |θ_k|.

Each round moves only the coordinates that break the optimality conditions, and then jumps to the
exact minimum for the signs found. A warm start usually needs one round, whatever the width.
"""

from math import copysign, sqrt

import numpy as np
from scipy.linalg.lapack import dposv

from bidsight_models.arrays import Floats, Ints

_MAX_ROUNDS = 200
_TOLERANCE = 1e-11
_JITTER = 1e-13
"""Added to the diagonal, relative to it, so that collinear columns can be factorised."""


def square_root_lasso(
    gram: Floats, moment: Floats, square: float, penalties: Floats, start: Floats | None = None
) -> Floats:
    """The θ that minimises J. A penalty of 0 frees a column; an infinite one holds it at 0."""
    norms = np.sqrt(gram.diagonal())
    usable = penalties < norms  # No other column can pay for its penalty.
    theta = np.zeros(len(moment)) if start is None else np.where(usable, start, 0.0)
    penalties = np.where(usable, penalties, 0.0)
    slack = np.where(usable, _TOLERANCE * sqrt(square) * norms, np.inf)
    for attempt in range(_MAX_ROUNDS):
        slope, residual = _slope_and_residual(gram, moment, square, theta)
        pull = sqrt(residual) * penalties
        if attempt:
            excess = np.where(theta, np.abs(slope - np.copysign(pull, theta)), np.abs(slope) - pull)
            (movable,) = (excess > slack).nonzero()
        else:  # Only those that enter or leave: the descent moves the others all at once.
            wanted = np.abs(slope + gram.diagonal() * theta) > pull + slack
            (movable,) = (wanted != theta.astype(bool)).nonzero()
        if not _sweep(gram, penalties, theta, slope, residual, movable) and attempt:
            break
        _descend(gram, moment, square, penalties, theta)
    return theta


def _slope_and_residual(
    gram: Floats, moment: Floats, square: float, theta: Floats
) -> tuple[Floats, float]:
    """F'r and r'r for the residual r = y - Fθ."""
    slope = moment - gram.dot(theta)
    return slope, max(square - float(theta.dot(moment + slope)), 0.0)


def _sweep(
    gram: Floats, penalties: Floats, theta: Floats, slope: Floats, residual: float, columns: Ints
) -> bool:
    """Minimise J exactly along each column in turn, in place. Says whether θ moved."""
    moved = False
    for k in columns.tolist():
        norm, old, gradient = gram.item(k, k), theta.item(k), slope.item(k)
        weight = penalties.item(k) ** 2
        fit = gradient + norm * old
        without = residual + old * (fit + gradient)
        shrinkage = sqrt(max(norm * without - fit * fit, 0.0) * weight / (norm - weight))
        new = copysign(abs(fit) - shrinkage, fit) / norm if abs(fit) > shrinkage else 0.0
        if step := old - new:
            residual += step * (norm * step + 2 * gradient)
            slope += step * gram[k]
            theta[k] = new
            moved = True
    return moved


def _descend(gram: Floats, moment: Floats, square: float, penalties: Floats, theta: Floats) -> None:
    """Minimise J over the nonzero coordinates, in place, dropping those that reach zero."""
    while (active := theta.nonzero()[0]).size:
        block, now = gram.take(active, 0).take(active, 1), theta[active]
        slope, residual = _slope_and_residual(block, moment[active], square, now)
        pull = np.copysign(penalties[active], now)
        block.ravel()[:: active.size + 1] *= 1 + _JITTER
        _, solution, failed = dposv(
            np.asarray(block.T, np.float64), np.array([slope, pull]).T, lower=True
        )
        if failed:
            return
        to_least_squares, to_origin = solution.T
        # At the minimum, |r|² = (the least-squares residual) + |r|² pull' gram⁻¹ pull.
        if (room := 1 - pull.dot(to_origin)) > 0:
            residual = max(residual - slope.dot(to_least_squares), 0.0) / room
        step = to_least_squares - sqrt(residual) * to_origin
        # A penalised coordinate reaches zero before the end of the step if this is below -1.
        reach = step / now * (pull != 0)
        first = reach.argmin()
        theta[active] = now + step / max(-reach[first], 1.0)
        if reach[first] >= -1:
            return
        theta[active[first]] = 0.0
