"""The module that is exported: from encoded features to the outputs of `bidsight_models.graph`."""

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import ndtri, softmax
from torch import Tensor, nn

from bidsight_models.arrays import Floats
from bidsight_models.market import TAIL, price_effect, price_levels
from bidsight_training.config import Statistic
from bidsight_training.estimator import prices
from bidsight_training.estimator.evidence import Marginal
from bidsight_training.estimator.fusion import Affine, Trunk, head
from bidsight_training.estimator.loop import tensor
from bidsight_training.findings import MAX_CORRECTION
from bidsight_training.tilt import MAX_STATISTIC, FittedTilt

_MAX_LOG_ODDS = 30.0
_QUADRATURE = np.linspace(-5.25, 5.25, 15)
_INTERVAL = ndtri([0.05, 0.95])

_NAMES = "utility not_utility won not_won support mean variance low high limit".split()  # noqa: SIM905
LOG = dict(zip(_NAMES, np.eye(len(_NAMES)), strict=True))
"""The columns of `BidModel.logs`, as unit vectors."""
STATISTICS: dict[Statistic, Floats] = {
    "price_mean": LOG["mean"],
    "price_spread": LOG["variance"] / 2 - LOG["mean"],
    "logit_utility_won": LOG["won"] - LOG["not_won"],
    "log_support": LOG["support"],
}
"""The choices for T(x)."""
LOG_ETA = np.column_stack([LOG["not_won"], LOG["won"]])
CLASS_GAP = np.column_stack([LOG["not_utility"], LOG["utility"]]) - LOG_ETA
"""ln(π_u / η_u) for u = 0 and 1."""


class PriceHead(nn.Module):
    """The normal score at each knot, and what follows from those."""

    def __init__(
        self, trunk: Trunk, market: prices.MarketNetwork, calibration: Floats, marginal: Marginal
    ) -> None:
        super().__init__()
        summaries, one, knots = trunk.heads.summaries, trunk.heads.one, market.log_knots
        self.stretch = head(trunk.heads.stretch)
        self.offset = head(-summaries[:, [prices.LOCATION]] - calibration[0] * one)
        self.sharpness = head(-summaries[:, [prices.LOG_SCALE]] - calibration[1] * one)
        self.summing = market.summing.clone()
        self.skew, self.score_scale = float(market.skew + calibration[2]), marginal.score_scale

        # E[mᵏ] = level₀ᵏ + Σ P(m > knot_j) (level_jᵏ − level_{j−1}ᵏ)
        powers = price_levels(knots)[:, None] ** np.array([1, 2])
        steps = np.pad(np.diff(powers, axis=0), ((1, 1), (0, 0)))
        self.moments = Affine(steps / 2, powers[0])
        # A quantile's log is the first knot plus each gap as far as the score reaches into it.
        lower, upper = np.eye(len(knots))[:, :-1], np.eye(len(knots))[:, 1:]
        self.distance = Affine(np.tile(-lower, 2), _INTERVAL.repeat(len(knots) - 1))
        self.rise = Affine(np.tile(upper - lower, 2), 1e-4)
        self.quantiles = Affine(block_diag(*[np.diff(knots)[:, None]] * 2), knots[0])

    def forward(self, activations: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The scores, the mean, the variance, and the logs of the interval's ends."""
        gaps = self.stretch(activations).clamp(-prices.MAX_STRETCH, prices.MAX_STRETCH).exp()
        heights = torch.addmm(self.offset(activations), gaps, self.summing)
        straight = heights * self.sharpness(activations).exp()
        scores = prices.bend(straight, torch.tensor(self.skew)) * self.score_scale
        twice_above = (1 - 2 * TAIL - torch.erf(scores * 0.5**0.5)).relu()
        mean, square = self.moments(twice_above).split([1, 1], dim=1)
        ends = self.quantiles((self.distance(scores) / self.rise(scores)).clamp(0, 1))
        return scores, mean, square - mean * mean, ends


class OutcomeHead(nn.Module):
    """π(x) = ∫ σ(s + g(r)) φ(r) dr by the trapezoid rule, η(x) and e(x)."""

    def __init__(self, trunk: Trunk, marginal: Marginal) -> None:
        super().__init__()
        heads, bend = trunk.heads, np.array(marginal.bend) if marginal.bend else None
        nodes = _QUADRATURE if marginal.kappa or marginal.bend else np.zeros(1)
        effect, shares = price_effect(nodes, marginal.kappa, bend), softmax(-(nodes**2) / 2)
        # For rare outcomes logit π = s + lift, so this gap is the correction, which is capped.
        lift = np.log(shares @ np.exp(effect)) * heads.one
        self.gap = head(heads.base + marginal.log_odds * heads.one + lift - heads.won)
        self.uncorrected = head(heads.won - lift)
        rates = np.hstack([heads.won - lift + effect * heads.one, heads.won])
        self.log_odds = head(-rates, rates, -heads.summaries[:, [prices.SUPPORT]])
        corrected = np.append(np.ones(len(nodes)), 0)
        self.signs = tensor(np.concatenate([-corrected, corrected, [0]])[None])
        self.polarity = tensor(np.append(np.repeat([-1.0, 1.0], len(corrected)), 0))
        mixing = block_diag(*[shares[:, None], np.eye(1)] * 2, np.eye(1))
        self.mixing = Affine(mixing[:, [0, 2, 1, 3, 4]])

    def forward(self, activations: Tensor) -> tuple[Tensor, Tensor]:
        """π, 1 − π, η, 1 − η and e; and s."""
        gap = self.gap(activations).clamp(-np.log(MAX_CORRECTION), np.log(MAX_CORRECTION))
        against = torch.addmm(self.log_odds(activations), gap, self.signs)
        # Not Sigmoid: ONNX Runtime's is off by 12% at 1e-6.
        chances = (against.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).exp() + 1).reciprocal()
        return self.mixing(chances), self.uncorrected(activations) + gap


class BidModel(nn.Module):
    """All heads on one trunk. Call `set_tilt` before `forward`."""

    def __init__(
        self, trunk: Trunk, market: prices.MarketNetwork, calibration: Floats, marginal: Marginal
    ) -> None:
        super().__init__()
        heads, reach = trunk.heads, marginal.bid_quantile
        self.trunk, self.reach, self.highest = trunk, reach, market.highest_log_bid
        self.prices = PriceHead(trunk, market, calibration, marginal)
        self.outcomes = OutcomeHead(trunk, marginal)
        least = reach * prices.MIN_BID_SPREAD * heads.one
        self.usual_bid = head(heads.summaries[:, [prices.LOG_BID]] + least)
        self.bid_spread = head(heads.summaries[:, [prices.LOG_BID_SPREAD]])
        self.unknown = head(heads.unknown)

    def logs(self, ids: Tensor) -> Tensor:
        """The logarithms that `LOG` lists."""
        return self._heads(self.trunk(ids))[0]

    def set_tilt(self, tilt: FittedTilt, statistics: Floats, offset: Floats) -> None:
        """Add the weights. `statistics` and `offset` are matrices over `logs`."""
        self.statistics = Affine(statistics / tilt.spread, -tilt.centre / tilt.spread)
        before = np.column_stack([LOG["utility"], LOG["won"]])
        after = [LOG["mean"], LOG["variance"] / 2, LOG["low"], LOG["high"]]
        direct = np.column_stack([before, offset, *after, LOG["support"], LOG["limit"]])
        weights = np.eye(direct.shape[1])[2:4]
        self.direct = Affine(direct, tilt.alpha @ weights)
        self.theta = tensor(tilt.theta @ weights)

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        activations = self.trunk(ids)
        logs, base, scores = self._heads(activations)
        statistics = self.statistics(logs).clamp(-MAX_STATISTIC, MAX_STATISTIC)
        positive = torch.addmm(self.direct(logs), statistics, self.theta).exp()
        summary = torch.cat([positive, self.unknown(activations), base], dim=1)
        return summary, scores

    def _heads(self, activations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, mean, variance, log_ends = self.prices(activations)
        chances, base = self.outcomes(activations)
        spread = self.bid_spread(activations).clamp(max=0.5).exp()
        log_limit = (self.usual_bid(activations) + self.reach * spread).clamp(max=self.highest)
        logs = torch.cat([chances, mean, variance], dim=1).clamp(min=1e-30).log()
        return torch.cat([logs, log_ends, log_limit], dim=1), base, scores
