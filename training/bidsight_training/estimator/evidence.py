"""The evidence of selection bias: among wins with the same features, do the dearer ones click more?

    logit P(outcome | x, r, d) = s(x) + g(r) + β d,     g(r) = κ r + Σ_k b_k step_k(r)

r is the rival bid's normal score and d our own bid's standardised residual, both standard normal
over all auctions. The steps let g bend, as it does when rivals chase a few special users. Where
only a bound t on r is known, g(r) becomes ln E[exp g(r) | r < t].
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtr, softmax

from bidsight_models.arrays import Floats
from bidsight_models.market import BEND_SCORES
from bidsight_training.findings import Bias

KAPPA, BETA, BEND = slice(0, 1), slice(1, 2), slice(2, 6)
SLOPES = BEND.stop
MAX_SLOPE = 1.5
"""The cap on κ and β."""
MAX_ERROR = 0.4
"""With a standard error above this, the log has not measured κ."""

_KINDS_OF_BIAS = ((0.2, 0.2, 0.7, 0.906, 0), (0.6, 0.1, 0.0, 0.075, 0.019))
"""The prior on (κ, gap), as a mild and a strong kind. Each has two standard deviations, their
correlation, and its shares of the biased markets, in which rivals chase outcomes or shun them."""
_DECISIVE = 4
"""A bias is usual, so once the log favours one, a Bayes factor of 2 keeps most of it."""
_CURVE = np.array([1.5, 0.5, -0.5, -1.5])
_KINDS_OF_BEND = ((0.7, 0.2 * np.outer(_CURVE, _CURVE)), (0.3, 6 * np.eye(len(_CURVE))))
"""The prior odds against a straight line, and the steps' covariance: for an even curve, as skewed
prices give, and for free steps, as when rivals chase a few special users."""
_EXACT_GAP = 0.002
_SPREAD = 0.5
_BID_ODDS, _FALLING_GAP_ODDS = 0.05, 0.1
_CLEAR_GAMMA = 0.08
_STEP_CENTRES, _STEP_WIDTH, _STEP_HEIGHT = np.array([-1.5, -0.5, 0.5, 1.5]), 0.5, 0.2
_REACH_OF_WINS = 0.99
_BEYOND_BIDS = {100_000: 0.01, 1_000_000: 0.0001}
"""For a small and a large log, the share of its bids that lie above the bid limit."""
_EDGES = np.linspace(-8, 8, 641)
_MIDDLES = (_EDGES[1:] + _EDGES[:-1]) / 2
_MASS = np.exp(-(_MIDDLES**2) / 2)


def _columns(score: Floats) -> Floats:
    """The functions of r that each slope multiplies. β's is 0."""
    steps = _STEP_HEIGHT * (ndtr((score - _STEP_CENTRES[:, None]) / _STEP_WIDTH) - 0.5)
    return np.vstack([score, 0 * score, steps])


def _below(slopes: Floats) -> tuple[Floats, Floats]:
    """ln E[exp g(r) | r < t] and its derivatives, for t in `_EDGES[1:]`."""
    columns = _columns(_MIDDLES)
    tilted = _MASS * np.exp(slopes @ columns)
    total = tilted.cumsum()
    return np.log(total / _MASS.cumsum()), (columns * tilted).cumsum(axis=1) / total


class PriceTerm:
    """g(r) + β d for each win, as a function of the slopes (κ, β, b)."""

    def __init__(self, score: Floats, exact: Floats, residual: Floats, gamma: float = 0) -> None:
        self.gamma = gamma
        self.reach = float(np.quantile(score, _REACH_OF_WINS))
        """The score above which the wins show next to nothing."""
        self.residual, self._bounded = residual, exact == 0
        self._columns = _columns(score.clip(-5, 5))
        self._columns[BETA] = residual
        self._place = np.searchsorted(_MIDDLES[1:], score[self._bounded].clip(-5, 5))

    def __call__(self, slopes: Floats) -> tuple[Floats, Floats]:
        """The term and its derivatives."""
        value, derivatives = slopes @ self._columns, self._columns.copy()
        below, below_derivatives = _below(slopes)
        value[self._bounded] = below[self._place] + slopes[BETA] * self.residual[self._bounded]
        derivatives[:, self._bounded] = below_derivatives[:, self._place]
        derivatives[BETA] = self.residual
        return value, derivatives


def shrink(estimate: float, error: float, spread: float, odds: float) -> float:
    """Shrink an estimate to 0 as far as its evidence is weak.

    The truth is either 0 or drawn from N(0, spread²), the latter with prior `odds`. The result is
    exactly 0 while 0 is the likelier, and approaches the posterior mean as that is ruled out.
    """
    share = spread**2 / (spread**2 + error**2)
    evidence = (np.log1p(-share) + share * (estimate / error) ** 2) / 2
    return float(estimate * share * _trust(evidence + np.log(odds)))


def _trust(log_odds: float) -> float:
    return float(np.tanh(max(log_odds, 0) / 2))


def _log_density(point: Floats, covariance: Floats) -> float:
    """Of a centred normal, over that of the standard normal at 0."""
    return float(
        -(point @ np.linalg.solve(covariance, point) + np.linalg.slogdet(covariance)[1]) / 2
    )


def weigh_evidence(
    estimate: Floats, covariance: Floats, gamma: float, gap: float, gap_error: float
) -> Bias:
    """Shrink β, then the straight trend κ with the `gap`, and then the bend around that trend.

    β is likelier not to be 0 where our bids clearly knew something of the rivals' (`gamma`).
    """
    slopes, spread = estimate.copy(), covariance.copy()

    def settle(part: slice, value: float) -> Floats:
        """Fix these slopes, and return how all slopes move with them."""
        along: Floats = spread[:, part] @ np.linalg.inv(spread[part, part])
        slopes[:] += along @ (value - slopes[part])
        spread[:] -= along @ spread[part]
        slopes[part] = value
        return along

    odds = _BID_ODDS * np.exp(min((gamma / _CLEAR_GAMMA) ** 2 / 2, 6))
    settle(BETA, shrink(slopes[1], np.sqrt(spread[1, 1]), _SPREAD, odds))
    bend, bend_trust = _shrink_bend(slopes[BEND], spread[BEND, BEND])
    with_bend = settle(BEND, 0)
    with_bend[BETA] = 0
    kappa, noise = slopes[0], np.diag([spread[0, 0], gap_error**2 + _EXACT_GAP**2])
    slopes[0], kept_gap = _shrink_together(np.array([kappa, max(gap, 0)]), noise)
    if gap < 0:
        # A few segments, such as two unlike days, can fake this. So it takes a clear κ to keep it.
        kept_gap = gap * shrink(kappa, np.sqrt(spread[0, 0]), _SPREAD, _FALLING_GAP_ODDS) / kappa
    slopes += with_bend @ bend * (slopes[0] != 0)
    slopes[:2] = slopes[:2].clip(-MAX_SLOPE, MAX_SLOPE)
    return Bias(estimate, covariance, slopes, bend_trust, gap, gap_error, kept_gap)


def _shrink_bend(estimate: Floats, covariance: Floats) -> tuple[Floats, float]:
    """`shrink` for the steps, and the trust in them. Their fit had a standard normal prior, which
    is swapped here for each kind's."""
    precisions, axes = np.linalg.eigh(np.linalg.inv(covariance))
    information = axes * np.maximum(precisions - 1, 0) @ axes.T
    pull = np.linalg.solve(covariance, estimate)
    log_factors, means = [], []
    for odds, prior in _KINDS_OF_BEND:
        narrowing = np.eye(len(estimate)) + prior @ information
        means.append(np.linalg.solve(narrowing, prior @ pull))
        log_factors.append(np.log(odds) + (pull @ means[-1] - np.linalg.slogdet(narrowing)[1]) / 2)
    trust = _trust(2 * float(logsumexp(log_factors)))
    return trust * softmax(log_factors) @ np.array(means), trust


def _shrink_together(estimate: Floats, noise: Floats) -> Floats:
    """`shrink` for κ and the feature gap, which show the same thing within and between requests.

    Rivals who outbid us on logged traffic that the plain model underrates tend to do so on
    unlogged signals too. So each is evidence for the other. However usual a bias is, both stay 0
    unless the log itself favours one.
    """
    unbiased = _log_density(estimate, noise)
    log_factors, means = [], []
    for kappa, gap, correlation, chasing, shunning in _KINDS_OF_BIAS:
        prior = np.outer([kappa, gap], [kappa, gap]) * [[1, correlation], [correlation, 1]]
        gain = prior @ np.linalg.inv(prior + noise)
        mean, spread = gain @ estimate, (gain @ noise)[0]
        z = mean[0] / np.sqrt(spread[0])
        share = ndtr(z) * chasing + ndtr(-z) * shunning + 1e-300
        lean = (chasing - shunning) * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi * spread[0]) / share
        means.append(mean + lean * spread)
        log_factors.append(np.log(2 * share) + _log_density(estimate, prior + noise) - unbiased)
    posterior_mean: Floats = softmax(log_factors) @ np.array(means)
    return posterior_mean * _trust(_DECISIVE * float(logsumexp(log_factors)))


@dataclass(frozen=True, kw_only=True)
class Marginal:
    """The model once our own bid's residual is averaged out, since a request has none."""

    kappa: float
    bend: tuple[float, ...]
    log_odds: float
    """To add to s(x)."""
    score_scale: float
    """The factor on the price's normal scores."""
    bid_quantile: float
    """The residual up to which the log has evidence."""


def marginalise(
    bias: Bias | None, term: PriceTerm, residual: Floats, weight: Floats, rate: float, rows: int
) -> Marginal:
    """Average over d. The price's score over all auctions is (r + γ d) / √(1 + γ² var d).

    Outcomes go with that score through both r and d. The part of their variance that it does not
    explain lifts the mean rate, which is exact for rare outcomes and damped for common ones.
    A g that bends may go on rising beyond the wins or level off, so it gets half its slope there.
    Bids have evidence up to their 99th percentile, and further as the log's `rows` grow.
    """
    slopes, bend_trust = (bias.slopes, bias.bend_trust) if bias else (np.zeros(SLOPES), 0)
    (kappa, beta), gamma = slopes[:2], term.gamma
    mean = np.average(residual, weights=weight)
    variance = np.average((residual - mean) ** 2, weights=weight)
    scale = 1 / np.sqrt(1 + gamma**2 * variance)
    joint = (kappa + beta * gamma * variance) * scale
    unexplained = kappa**2 + beta**2 * variance - joint**2
    bend = slopes[BEND] @ _columns(scale * BEND_SCORES)[BEND]
    bend -= bend_trust * kappa / 2 * np.maximum(scale * BEND_SCORES - term.reach, 0)
    reach = 1 - np.exp(np.interp(np.log(rows), *np.log([*_BEYOND_BIDS.items()]).T))
    return Marginal(
        kappa=float(joint),
        bend=tuple(bend.round(5).tolist()) if bend.any() else (),
        log_odds=float(beta * mean + unexplained / 2 * (1 - 2 * rate)),
        score_scale=float(scale),
        bid_quantile=float(np.quantile(residual, reach, weights=weight, method="inverted_cdf")),
    )


def correction_interval(
    correction: float, bias: Bias, term: PriceTerm, importance: Floats, utility: Floats
) -> tuple[float, float]:
    """The 95% interval of the mean correction, by the delta method around the unshrunk slopes.

    A larger κ raises the rate by how far the price scores of all outcomes lie above those of the
    outcomes that we won. `importance` weights the wins so that they stand for all outcomes.
    """
    between = (bias.estimate + bias.slopes) / 2
    overall = _below(between)[1][:, -1]
    overall[BETA] = between[BETA] * term.residual.any()
    leverage = (overall[:, None] - term(between)[1]) * (1 - utility)
    gradient = leverage @ importance / importance.sum()
    centre = (
        np.log(correction) + gradient @ (bias.estimate - bias.slopes) + bias.gap - bias.kept_gap
    )
    error = np.sqrt(gradient @ bias.covariance @ gradient + bias.gap_error**2)
    low, high = np.exp([centre - 1.96 * error, centre + 1.96 * error])
    return min(float(low), correction), max(float(high), correction)
