"""Logistic regression on table rows that finds, for each feature, how far to shrink its effects.

Outcomes are rare, so shrinkage decides a click model's accuracy. Each group of coefficients gets a
normal prior whose variance maximises the evidence (MacKay's update). Newton steps are solved by
conjugate gradients, so the cost is linear in the rows and in the categories.

Where one class was sampled down, the rows are fitted as they are, with the log of the sampling
ratio as an offset. That is exact for a logistic model, and far less noisy than large weights.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from bidsight_models.arrays import Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.matrices import one_hot

Term = Callable[[Floats], tuple[Floats, Floats]]
"""A part of the log-odds that is not linear in its parameters: its value and its Jacobian."""

_START_VARIANCE = 0.2**2
_HYPERPRIOR = 0.5
"""A group's variance is pulled to its start as by this many well-measured coefficients."""
_COVARIATE_VARIANCE = 0.5**2
_TERM_VARIANCE = 1.0
_EXACT = 0.005
"""A direction in which the slopes are known this well is hardly nudged."""
_MAX_STEPS = 25


class Effects:
    """log-odds = Σ table[ids] + covariates · slopes + intercept + term(parameters) + offset"""

    def __init__(self, basis: Basis, wins: BidLog, covariates: Floats) -> None:
        self._rows = one_hot(wins)
        self._basis, self._outcome = basis, wins.outcome.astype(np.float64)
        self._covariates = np.vstack([covariates.T, np.ones(len(wins))])
        self._dense = self._covariates
        self._sparse = len(basis.groups)
        self._variances = np.full(basis.groups.max(initial=-1) + 1, _START_VARIANCE)
        self.coefficients = np.zeros(self._sparse + len(self._covariates))
        rate = (wins.weight @ self._outcome + 1e-9) / (wins.weight @ (1 - self._outcome) + 1e-9)
        self.coefficients[-1] = np.log(rate)

    @property
    def table(self) -> Floats:
        """Each table row's effect."""
        return self._basis.matrix @ self.coefficients[: self._sparse]

    @property
    def slopes(self) -> Floats:
        """The covariates' slopes, and last the intercept."""
        return self.coefficients[self._sparse :]

    def log_odds(self) -> Floats:
        """The linear part for each win."""
        log_odds: Floats = self._rows @ self.table + self.slopes @ self._covariates
        return log_odds

    def fit(self, weight: Floats, offset: Floats | float = 0.0, *, tune: bool = False) -> None:
        """Fit from where the last fit ended. With `tune`, the prior variances too."""
        nothing = np.zeros(len(weight)), np.zeros((0, len(weight)))
        self._descend(weight, offset, lambda _: nothing, 0, tune)

    def fit_term(
        self, weight: Floats, offset: Floats, term: Term, size: int
    ) -> tuple[Floats, Floats]:
        """Fit together with a term's `size` parameters, and return those and their covariance."""
        parameters = self._descend(weight, offset, term, size, tune=True)
        unknowns = len(self.coefficients) + size
        return parameters, self._covariance(np.eye(size, unknowns, unknowns - size))

    def slope_error(self, direction: Floats) -> float:
        """The standard error of slopes · direction after `fit`."""
        return float(self._covariance(np.pad(direction, (self._sparse, 1))[None])[0, 0] ** 0.5)

    def nudge(self, direction: Floats, change: float) -> None:
        """After `fit`, add `change` to slopes · direction at the least cost in fit."""
        curvature, _, precision = self._last_step
        direction = np.pad(direction, (self._sparse, 1))
        step = self._solve(curvature, precision, direction, 0.01)
        self.coefficients += step * change / (step @ direction + _EXACT**2)

    def _covariance(self, directions: Floats) -> Floats:
        """The sandwich estimate, which holds for any sample weights, plus the priors' share."""
        curvature, residual, precision = self._last_step
        columns = np.array([self._solve(curvature, precision, each, 0.01) for each in directions])
        influence = np.array([self._times(column) * residual for column in columns])
        covariance: Floats = influence @ influence.T + (columns * precision) @ columns.T
        return covariance

    def _descend(
        self, weight: Floats, offset: Floats | float, term: Term, size: int, tune: bool
    ) -> Floats:
        point, outcome = np.append(self.coefficients, np.zeros(size)), self._outcome
        linear = len(self.coefficients)
        sampled, sampling = as_sampled(weight, outcome)
        for _ in range(_MAX_STEPS):
            value, jacobian = term(point[linear:])
            self._dense = np.vstack([self._covariates, jacobian])
            chance = expit(self.log_odds() + offset + value + sampling)
            curvature, residual = sampled * chance * (1 - chance), sampled * (outcome - chance)
            # Unequal weights within a class are noisier than their sum says.
            dispersion = max(residual @ residual / (curvature.sum() + 1e-9), 1)
            curvature, residual = curvature / dispersion, residual / dispersion
            precision = self._precision(size)
            self._last_step = curvature, residual, precision
            gradient = self._times_transposed(residual) - precision * point
            step = self._solve(curvature, precision, gradient, 0.05)
            # The log-loss is close to its quadratic model while no log-odds move by more than 2.
            point += step * min(1, 2 / (np.abs(self._times(step)).max() + 1e-9))
            self.coefficients = point[:linear]
            moved = self._tune(curvature, precision) if tune else 0
            if step @ gradient < 0.2 and moved < 0.1:
                break
        self._set_level(weight, offset + term(point[linear:])[0])
        return point[linear:]

    def _set_level(self, weight: Floats, offset: Floats) -> None:
        """Move the intercept so that each win, judged as if it had been left out, adds up to the
        outcomes seen. Otherwise a few heavily weighted wins would flatter their own rates."""
        curvature, residual, precision = self._last_step
        own = self._diagonal(curvature)
        variance = min(np.sum(own / (own + precision)) / (curvature.sum() + 1e-9), 0.5)
        left_out = self.log_odds() + offset - variance * residual.clip(-1, 1)
        level = 0.0
        for _ in range(4):
            chance = expit(left_out + level)
            level += weight @ (self._outcome - chance) / (weight @ (chance * (1 - chance)) + 1)
        self.coefficients[-1] += level

    def _tune(self, curvature: Floats, precision: Floats) -> float:
        """MacKay's update of each group's variance. Returns the largest change of its log."""
        groups, own = self._basis.groups, self._diagonal(curvature)[: self._sparse]
        measured = np.bincount(groups, own / (own + precision[: self._sparse]))
        squares = np.bincount(groups, self.coefficients[: self._sparse] ** 2)
        updated = (squares + _HYPERPRIOR * _START_VARIANCE / 4) / (measured + _HYPERPRIOR)
        change = np.abs(np.log(updated / self._variances))[measured > 0]
        self._variances = updated
        return float(change.max(initial=0))

    def _precision(self, size: int) -> Floats:
        dense = (
            [_COVARIATE_VARIANCE] * (len(self._covariates) - 1)
            + [100.0**2]
            + [_TERM_VARIANCE] * size
        )
        precision: Floats = 1 / np.append(self._variances[self._basis.groups], dense)
        return precision

    def _solve(self, curvature: Floats, precision: Floats, right: Floats, rtol: float) -> Floats:
        scale = 1 / np.sqrt(self._diagonal(curvature) + precision)

        def scaled_hessian(vector: Floats) -> Floats:
            vector = scale * vector
            return scale * (
                self._times_transposed(curvature * self._times(vector)) + precision * vector
            )

        operator = LinearOperator((len(right),) * 2, scaled_hessian, dtype=np.float64)
        solution: Floats = scale * cg(operator, scale * right, rtol=rtol, maxiter=200)[0]
        return solution

    def _times(self, vector: Floats) -> Floats:
        sparse = self._rows @ (self._basis.matrix @ vector[: self._sparse])
        product: Floats = sparse + vector[self._sparse :] @ self._dense
        return product

    def _times_transposed(self, vector: Floats) -> Floats:
        return np.append(vector @ self._rows @ self._basis.matrix, self._dense @ vector)

    def _diagonal(self, curvature: Floats) -> Floats:
        sparse = curvature @ self._rows @ self._basis.matrix.power(2)
        return np.append(sparse, self._dense**2 @ curvature)


def as_sampled(weight: Floats, outcome: Floats) -> tuple[Floats, float]:
    """The weights with a mean of 1 in each class, and the log-odds that makes up for that."""
    means = np.array([_mean(weight[outcome == label]) for label in (0, 1)])
    return weight / means[outcome.astype(int)], float(np.log(means[0] / means[1]))


def _mean(weight: Floats) -> float:
    used = weight[weight > 0]
    return float(used.mean()) if len(used) else 1.0
