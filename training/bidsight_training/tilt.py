"""ExTRA: importance weights that make the wins look like all traffic.

    ln w(x, u) = offset_u(x) + θ_u · T(x) + α_u

The parameters maximise  E_all[ln Σ_u η_u(x) w(x, u)] − ln E_wins[w(x, u)]  (Maity et al., 2023).
The published form has no offset, and a θ and an α for each class. The anchored form shares them,
and takes the gap between the classes from the price evidence: offset_u = ln(π_u / η_u).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import logsumexp, softmax

from bidsight_models.arrays import Floats

MAX_STATISTIC = 5.0
"""T(x) is cut off at this many standard deviations, so that no weight runs away."""
_MAX_THETA, _MAX_ALPHA = 3.0, 10.0
"""Unidentified parameters drift off. Within these limits, every weight is finite in float32."""
_PRIOR_SPREAD = 3.0
_ANCHOR_CERTAINTY = 0.95


@dataclass(frozen=True)
class Sample:
    """Rows as the tilt sees them. Arrays of two columns hold class 0, then class 1."""

    statistics: Floats
    eta: Floats
    """P(class | x, won), `[rows, 2]`."""
    offset: Floats
    weight: Floats


@dataclass(frozen=True)
class FittedTilt:
    """θ is `[statistics, 2]`, and acts on T(x) standardised by `centre` and `spread`."""

    theta: Floats
    alpha: Floats
    centre: Floats
    spread: Floats

    @classmethod
    def flat(cls, statistics: int) -> FittedTilt:
        """The tilt that leaves the offset as it is."""
        return cls(
            np.zeros((statistics, 2)), np.zeros(2), np.zeros(statistics), np.ones(statistics)
        )

    def log_weights(self, sample: Sample) -> Floats:
        """ln w(x, u), `[rows, 2]`."""
        standardised = _standardise(sample, self.centre, self.spread)
        logs: Floats = sample.offset + standardised @ np.vstack([self.theta, self.alpha])
        return logs


def _standardise(sample: Sample, centre: Floats, spread: Floats) -> Floats:
    """T(x), and a column of ones."""
    scores = ((sample.statistics - centre) / spread).clip(-MAX_STATISTIC, MAX_STATISTIC)
    return np.column_stack([scores, np.ones(len(scores))])


def fit_tilt(wins: Sample, outcome: Floats, traffic: Sample, *, by_class: bool) -> FittedTilt:
    """Fit θ and α, with α normalised so that the weights of the `wins` have a mean of 1."""
    centre = np.average(traffic.statistics, axis=0, weights=traffic.weight)
    spread = np.maximum(traffic.statistics.std(axis=0), 1e-3)
    source, target = _standardise(wins, centre, spread), _standardise(traffic, centre, spread)
    classes = np.column_stack([1 - outcome, outcome])
    source_base = np.log(wins.weight / wins.weight.sum()) + np.vecdot(classes, wins.offset)
    target_base = np.log(traffic.eta) + traffic.offset
    share = traffic.weight / traffic.weight.sum()
    tie = np.eye(2) if by_class else np.ones((1, 2))
    precision = 1 / (len(outcome) * _PRIOR_SPREAD**2)

    def source_terms(parameters: Floats) -> Floats:
        terms: Floats = source_base + np.vecdot(classes, source @ parameters)
        return terms

    def loss(flat: Floats) -> tuple[float, Floats]:
        parameters = flat.reshape(-1, len(tie)) @ tie
        joint, terms = target_base + target @ parameters, source_terms(parameters)
        marginal = np.logaddexp(*joint.T)
        gradient = source.T @ (classes * softmax(terms)[:, None])
        gradient -= target.T @ (np.exp(joint - marginal[:, None]) * share[:, None])
        value = logsumexp(terms) - share @ marginal + precision * flat @ flat / 2
        return float(value), (gradient @ tie.T).ravel() + precision * flat

    limits = np.repeat([_MAX_THETA] * len(centre) + [_MAX_ALPHA], len(tie))
    start, bounds = np.zeros(len(limits)), Bounds(-limits, limits)
    options = {"maxiter": 200, "gtol": 1e-6, "ftol": 1e-12}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)  # type: ignore[call-overload]
    parameters = best.x.reshape(-1, len(tie)) @ tie
    alpha = parameters[-1] - logsumexp(source_terms(parameters))
    return FittedTilt(parameters[:-1], alpha, centre, spread)


def classes_without_anchors(wins: Sample) -> list[int]:
    """The classes for which the published form is not identified.

    An anchor set is a region of x that holds one class alone, and in which T(x) varies in every
    direction. Clicks rarely have one, and then their weight just patches any misfit in x.
    """
    dimensions = wins.statistics.shape[1]
    missing = []
    for label in (0, 1):
        anchors = wins.statistics[wins.eta[:, label] >= _ANCHOR_CERTAINTY]
        if len(anchors) < 10 * (dimensions + 1) or (
            np.linalg.matrix_rank(anchors - anchors.mean(axis=0)) < dimensions
        ):
            missing.append(label)
    return missing
