"""The evidence of selection bias: among wins with the same features, do the dearer ones click more?

    logit P(outcome | x, r, d) = s(x) + κ r + β d

r is the rival bid's normal score and d our own bid's standardised residual, both standard normal
over all auctions. Where only a bound t on r is known, κ r becomes κ²/2 + ln Φ(t − κ) − ln Φ(t).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from bidsight_models.arrays import Floats
from bidsight_training.findings import Bias

MAX_SLOPE = 1.5
"""The cap on κ and β."""
PRIOR_SPREAD = 0.5
"""How large κ and β tend to be where they are not 0."""
MAX_ERROR = 0.4
"""With a standard error above this, the log has not measured κ."""
CLEAR_GAP = 0.05
_PRICE_ODDS, _BID_ODDS = 0.5, 0.25
_BIDS_OF_EVIDENCE = 1000


@dataclass(frozen=True)
class PriceTerm:
    """κ r + β d for each win, as a function of (κ, β)."""

    score: Floats
    exact: Floats
    residual: Floats

    def __call__(self, slopes: Floats) -> tuple[Floats, Floats]:
        """The term and its derivatives."""
        kappa, beta = slopes
        score, bounded = self.score.clip(-5, 5), self.exact == 0
        value, derivative = kappa * score, score.copy()
        bound = score[bounded]
        tilted = log_ndtr(bound - kappa)
        value[bounded] = kappa**2 / 2 + tilted - log_ndtr(bound)
        derivative[bounded] = kappa - np.exp(-((bound - kappa) ** 2) / 2 - tilted) / np.sqrt(
            2 * np.pi
        )
        return value + beta * self.residual, np.array([derivative, self.residual])


def shrink(estimate: float, error: float, spread: float, odds: float = 1.0) -> float:
    """Shrink an estimate to 0 as far as its evidence is weak.

    The truth is either 0 or drawn from N(0, spread²), the latter with prior `odds`. The result is
    exactly 0 while 0 is the likelier, and approaches the posterior mean as that is ruled out.
    """
    share = spread**2 / (spread**2 + error**2)
    log_odds = np.log(odds) + (np.log1p(-share) + share * (estimate / error) ** 2) / 2
    return float(estimate * share * np.tanh(max(log_odds, 0) / 2))


def weigh_evidence(estimate: Floats, covariance: Floats, gap: float, gap_error: float) -> Bias:
    """Shrink β, move κ as that implies, and shrink κ.

    Rivals who outbid us on logged traffic that the plain model underrates (the feature `gap`) are
    likely to do so on unlogged signals too. So a clear gap raises the prior odds that κ is not 0.
    """
    kappa, beta = estimate
    kept = shrink(beta, np.sqrt(covariance[1, 1]), PRIOR_SPREAD, _BID_ODDS)
    along = covariance[0, 1] / covariance[1, 1]
    variance = covariance[0, 0] - along * covariance[0, 1] * (kept == 0)
    odds = _PRICE_ODDS * np.exp(min((gap / CLEAR_GAP) ** 2 / 2, 4))
    kappa = shrink(kappa + along * (kept - beta), np.sqrt(variance), PRIOR_SPREAD, odds)
    slopes = np.clip([kappa, kept], -MAX_SLOPE, MAX_SLOPE)
    found = bool(slopes.any()) or abs(gap) > max(CLEAR_GAP, 2 * gap_error)
    return Bias(estimate, covariance, slopes, gap, gap_error, found)


@dataclass(frozen=True, kw_only=True)
class Marginal:
    """The model once our own bid's residual is averaged out, since a request has none."""

    kappa: float
    log_odds: float
    """To add to s(x)."""
    score_scale: float
    """The factor on the price's normal scores."""
    bid_quantile: float
    """The residual up to which the log has evidence."""


def marginalise(
    bias: Bias | None, gamma: float, residual: Floats, weight: Floats, rate: float, rows: int
) -> Marginal:
    """Average over d. The price's score over all auctions is (r + γ d) / √(1 + γ² var d).

    Outcomes go with that score through both r and d. The part of their variance that it does not
    explain lifts the mean rate, which is exact for rare outcomes and damped for common ones.
    Bids have evidence up to their 99th percentile, or the 99.9th if the log's `rows` fill it.
    """
    kappa, beta = bias.slopes if bias else (0.0, 0.0)
    mean = np.average(residual, weights=weight)
    variance = np.average((residual - mean) ** 2, weights=weight)
    scale = 1 / np.sqrt(1 + gamma**2 * variance)
    joint = (kappa + beta * gamma * variance) * scale
    unexplained = kappa**2 + beta**2 * variance - joint**2
    reach = np.clip(1 - _BIDS_OF_EVIDENCE / rows, 0.99, 0.999)
    return Marginal(
        kappa=float(joint),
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
    leverage = (between[:, None] - term(between)[1]) * (1 - utility)
    leverage[1] *= term.residual.any()
    gradient = leverage @ importance / importance.sum()
    centre = np.log(correction) + gradient @ (bias.estimate - bias.slopes)
    error = np.sqrt(gradient @ bias.covariance @ gradient + bias.gap_error**2)
    low, high = np.exp([centre - 1.96 * error, centre + 1.96 * error])
    return min(float(low), correction), max(float(high), correction)
