"""Logistic regression on table rows that finds, for each feature, how far to shrink its effects.

Outcomes are rare, so shrinkage decides a click model's accuracy. Each group of coefficients gets a
Student-t prior whose scale maximises the evidence (MacKay's update), so that a value which stands
far out escapes the shrinkage of the others.

Where one class was sampled down, the rows are fitted as they are, with the log of the sampling
ratio as an offset. That is exact for a logistic model, and far less noisy than large weights.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.sparse import block_array, csr_array, eye_array, hstack
from scipy.special import expit

from bidsight_models.arrays import Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.solver import Hessian
from bidsight_training.matrices import one_hot

Term = Callable[[Floats], tuple[Floats, Floats]]
"""A part of the log-odds that is not linear in its parameters: its value and its Jacobian."""

_START_VARIANCE, _CELL_VARIANCE = 0.2**2, 0.4**2
_FREEDOM, _CELL_FREEDOM = 8.0, 3.0
"""The priors' degrees of freedom. Of the cells of two features, most have no effect at all."""
_HYPERPRIOR = 0.5
"""A group's variance is pulled to its start as by this many well-measured coefficients."""
_SLOPE_VARIANCE = 0.5**2
_TERM_VARIANCE = 1.0
_EXACT = 0.005
"""A mean that the slopes can move by no more than this is hardly moved."""
_MAX_STEPS = 25


class Effects:
    """log-odds = Σ table[ids] + covariates · slopes + intercept + term(parameters) + offset

    `hints` are covariates that are sums over table rows. Their slopes become part of the table.
    """

    def __init__(
        self, basis: Basis, wins: BidLog, covariates: Floats, hints: csr_array | None = None
    ) -> None:
        self._rows, self._outcome = one_hot(wins), wins.outcome.astype(np.float64)
        self._matrix = basis.matrix if hints is None else hstack([basis.matrix, hints], "csr")
        self._covariates = np.vstack([covariates.T, np.ones(len(wins))])
        self._groups = basis.groups
        self._variances = np.full(basis.groups.max(initial=-1) + 1, _START_VARIANCE)
        self._freedom = np.full(len(self._variances), _FREEDOM)
        self._tightness = np.ones(len(self._groups))
        self.coefficients = np.zeros(self._matrix.shape[1] + len(self._covariates))
        """Those in groups, then the slopes of the hints and the covariates, then the intercept."""
        rate = (wins.weight @ self._outcome + 1e-9) / (wins.weight @ (1 - self._outcome) + 1e-9)
        self.coefficients[-1] = np.log(rate)

    def unpack(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """Each table row's effect; and the covariates' slopes, with the intercept last."""
        sparse, slopes = np.split(coefficients, [self._matrix.shape[1]])
        return self._matrix @ sparse, slopes

    def log_odds(self) -> Floats:
        """The linear part for each win."""
        table, slopes = self.unpack(self.coefficients)
        log_odds: Floats = self._rows @ table + slopes @ self._covariates
        return log_odds

    def prior_variances(self) -> Floats:
        """Of each table row's effect."""
        variances: Floats = self._matrix.power(2) @ self._prior(0)[: self._matrix.shape[1]]
        return variances

    def chi_squares(self) -> Floats:
        """After `fit`: the square of each table row's effect, in units of its own rows' noise."""
        information: Floats = self._hessian.curvature @ self._rows
        return information * np.square(self.unpack(self.coefficients)[0])

    def add_cells(self, columns: csr_array) -> None:
        """Add a group of table rows at the end, one for each of these columns over the wins."""
        count = columns.shape[1]
        self._rows = hstack([self._rows, columns], "csr")
        self._matrix = block_array([[None, self._matrix], [eye_array(count), None]], format="csr")
        self._groups = np.append(np.full(count, len(self._variances)), self._groups)
        self._variances = np.append(self._variances, _CELL_VARIANCE)
        self._freedom = np.append(self._freedom, _CELL_FREEDOM)
        self._tightness = np.append(np.ones(count), self._tightness)
        self.coefficients = np.append(np.zeros(count), self.coefficients)

    def fit(self, weight: Floats, offset: Floats | float = 0.0) -> None:
        """Fit the coefficients and their priors, from where the last fit ended."""
        nothing = np.zeros(len(weight)), np.zeros((0, len(weight)))
        self._descend(weight, offset, lambda _: nothing, 0)

    def fit_term(
        self, weight: Floats, offset: Floats, term: Term, size: int
    ) -> tuple[Floats, Floats]:
        """Fit together with a term's `size` parameters, and return those and their covariance."""
        parameters = self._descend(weight, offset, term, size)
        unknowns = len(self.coefficients) + size
        units = np.eye(size, unknowns, unknowns - size)
        columns = np.array([self._hessian.solve(unit, 0.01) for unit in units])
        return parameters, self._covariance(columns)

    def lever(self, rows: Floats, covariates: Floats) -> tuple[Floats, float]:
        """After `fit`, how the slopes move a sum with these weights on the table and the slopes.

        Returns the step of the coefficients that adds 1 to it at the least cost in fit, and the
        standard error that the slopes give it. The effects follow the slopes as a fit would.
        """
        hessian, direction = self._hessian, np.append(rows @ self._matrix, covariates)
        slopes = np.zeros(len(direction), dtype=bool)
        slopes[len(self._groups) : -1] = True
        fixed = replace(hessian, precision=hessian.precision + 1e12 * slopes)
        following = hessian.curvature * hessian.times(fixed.solve(direction, 0.001))
        direction = slopes * (direction - hessian.times_transposed(following))
        step = hessian.solve(direction, 0.01)
        error = float(self._covariance(step[None])[0, 0] ** 0.5)
        return step / (step @ direction + _EXACT**2), error

    def _covariance(self, columns: Floats) -> Floats:
        """For `columns` of the inverse Hessian: the sandwich estimate, which holds for any sample
        weights, plus the priors' share."""
        hessian = self._hessian
        influence = np.array([hessian.times(column) * self._residual for column in columns])
        covariance: Floats = influence @ influence.T + (columns * hessian.precision) @ columns.T
        return covariance

    def _descend(self, weight: Floats, offset: Floats | float, term: Term, size: int) -> Floats:
        point, outcome = np.append(self.coefficients, np.zeros(size)), self._outcome
        linear = len(self.coefficients)
        sampled, sampling = as_sampled(weight, outcome)
        for _ in range(_MAX_STEPS):
            value, jacobian = term(point[linear:])
            chance = expit(self.log_odds() + offset + value + sampling)
            curvature, residual = sampled * chance * (1 - chance), sampled * (outcome - chance)
            # Unequal weights within a class are noisier than their sum says.
            dispersion = max(residual @ residual / (curvature.sum() + 1e-9), 1)
            dense, precision = np.vstack([self._covariates, jacobian]), 1 / self._prior(size)
            hessian = Hessian(self._rows, self._matrix, dense, curvature / dispersion, precision)
            self._hessian, self._residual = hessian, residual / dispersion
            gradient = hessian.times_transposed(self._residual) - precision * point
            step = hessian.solve(gradient, 0.05)
            # The log-loss is close to its quadratic model while no log-odds move by more than 2.
            point += step / max(1, float(np.abs(hessian.times(step)).max()) / 2)
            self.coefficients = point[:linear]
            if self._tune() < 0.1 and step @ gradient < 0.2:
                break
        self._set_level(weight, offset + term(point[linear:])[0])
        return point[linear:]

    def _set_level(self, weight: Floats, offset: Floats) -> None:
        """Move the intercept so that each win, judged as if it had been left out, adds up to the
        outcomes seen. Otherwise a few heavily weighted wins would flatter their own rates."""
        hessian = self._hessian
        measured = np.sum(hessian.information / (hessian.information + hessian.precision))
        variance = min(measured / (hessian.curvature.sum() + 1e-9), 0.5)
        left_out = self.log_odds() + offset - variance * self._residual.clip(-1, 1)
        level = 0.0
        for _ in range(4):
            chance = expit(left_out + level)
            level += weight @ (self._outcome - chance) / (weight @ (chance * (1 - chance)) + 1)
        self.coefficients[-1] += level

    def _tune(self) -> float:
        """Update each group's variance, and each coefficient's multiple of its precision.

        Returns the largest change of a variance's log.
        """
        groups, grouped = self._groups, slice(len(self._groups))
        own, effects = self._hessian.information[grouped], self.coefficients[grouped]
        doubt = 1 / (own + self._hessian.precision[grouped])
        measured = np.bincount(groups, own * doubt)
        squares = np.bincount(groups, self._tightness * effects**2)
        updated = (squares + _HYPERPRIOR * _START_VARIANCE / 4) / (measured + _HYPERPRIOR)
        change = np.abs(np.log(updated / self._variances))[measured > 0]
        self._variances, freedom = updated, self._freedom[groups]
        self._tightness = (freedom + 1) / (freedom + (effects**2 + doubt) / updated[groups])
        return float(change.max(initial=0))

    def _prior(self, size: int) -> Floats:
        """The variance of each coefficient, and of a term's `size` parameters."""
        slopes = len(self.coefficients) - len(self._groups) - 1
        fixed = [_SLOPE_VARIANCE] * slopes + [100.0**2] + [_TERM_VARIANCE] * size
        return np.append(self._variances[self._groups] / self._tightness, fixed)


def as_sampled(weight: Floats, outcome: Floats) -> tuple[Floats, float]:
    """The weights with a mean of 1 in each class, and the log-odds that makes up for that."""
    means = np.array([_mean(weight[outcome == label]) for label in (0, 1)])
    return weight / means[outcome.astype(int)], float(np.log(means[0] / means[1]))


def _mean(weight: Floats) -> float:
    used = weight[weight > 0]
    return float(used.mean()) if len(used) else 1.0
