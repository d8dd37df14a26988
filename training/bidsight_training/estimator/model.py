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
from bidsight_training.estimator.fusion import Affine, Bounded, BoundedHeads, Heads, Trunk, head
from bidsight_training.estimator.loop import tensor
from bidsight_training.findings import MAX_CORRECTION
from bidsight_training.tilt import MAX_STATISTIC, FittedTilt

_MAX_LOG_ODDS, _MAX_LOG_BID_SPREAD = 30.0, 0.5
_UNBOUNDED = 2.0**20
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
_LEVEL = {name: vector[: _NAMES.index("low")] for name, vector in LOG.items()}
"""The same for the first columns, the chances and moments, before their logs are taken."""
CLASS_GAP = np.column_stack([LOG["not_utility"], LOG["utility"]]) - LOG_ETA
"""ln(π_u / η_u) for u = 0 and 1."""


class PriceHead(nn.Module):
    """The normal score at each knot, and what follows from those."""

    def __init__(
        self, heads: BoundedHeads, market: prices.MarketNetwork, skew: float, scale: float
    ) -> None:
        super().__init__()
        knots = market.log_knots
        heights = heads.value["offset"] + heads.exp["stretch"] @ market.summing.numpy()
        self.twice_heights, self.sharpness = head(2 * heights), head(heads.exp["sharpness"])
        # `prices.bend` times the scale, given twice its argument.
        self.bending, self.straight = (
            tensor(np.eye(len(knots)) * np.expm1(skew) * scale / 2),
            scale / 2,
        )
        self.twice_above = Affine(-np.eye(len(knots)), 1 - 2 * TAIL)

        # E[mᵏ] = level₀ᵏ + Σ P(m > knot_j) (level_jᵏ − level_{j−1}ᵏ)
        # Both are divided by a usual price, or the second one's square could overflow.
        self.unit = float(np.exp(np.median(knots)))
        powers = price_levels(knots)[:, None] ** np.array([1, 2]) / self.unit
        powers = powers @ np.array([_LEVEL["mean"], _LEVEL["variance"]])
        self.moments = Affine(np.pad(np.diff(powers, axis=0), ((1, 1), (0, 0))) / 2, powers[0])
        self.centring = tensor(-np.outer(_LEVEL["mean"], _LEVEL["variance"]) * self.unit**2)
        # A quantile's log is the first knot plus each gap as far as the score reaches into it.
        lower, upper = np.eye(len(knots))[:, :-1], np.eye(len(knots))[:, 1:]
        self.distance = Affine(np.tile(-lower, 2), _INTERVAL.repeat(len(knots) - 1))
        self.rise = Affine(np.tile(upper - lower, 2), 1e-4)
        self.quantiles = Affine(block_diag(*[np.diff(knots)[:, None]] * 2), knots[0])

    def forward(self, bounded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores; the mean and variance as `_LEVEL`s; and the logs of the interval's ends."""
        twice = self.twice_heights(bounded) * self.sharpness(bounded)
        softplus = (twice.clamp(max=80).exp() + 1).log()  # ONNX Runtime's own is ten times slower.
        scores = torch.addmm(twice, softplus, self.bending, beta=self.straight)
        moments = self.moments(self.twice_above(torch.erf(scores * 0.5**0.5)).relu())
        ends = self.quantiles((self.distance(scores) / self.rise(scores)).clamp(0, 1))
        return scores, torch.addmm(moments, moments * moments, self.centring, beta=self.unit), ends


class OutcomeHead(nn.Module):
    """π(x) = ∫ σ(s + g(r)) φ(r) dr by the trapezoid rule, η(x) and e(x)."""

    def __init__(self, heads: BoundedHeads, effect: Floats, shares: Floats) -> None:
        super().__init__()
        won = heads.value["won"]
        self.base = won - _lift(effect, shares) * heads.one + heads.value["gap"]
        rates = np.hstack([self.base + effect * heads.one, won])
        self.against = head(-rates, rates, -heads.value["support"])
        self.polarity = tensor(np.append(np.repeat([-1.0, 1.0], rates.shape[1]), 0))
        mixing = block_diag(*[shares[:, None], np.eye(1)] * 2, np.eye(1))
        order = ("utility", "won", "not_utility", "not_won", "support")
        self.mixing = tensor(mixing @ np.array([_LEVEL[name] for name in order]))

    def forward(self, bounded: Tensor, levels: Tensor) -> Tensor:
        """The `levels` with π, 1 − π, η, 1 − η and e added."""
        # Not Sigmoid: ONNX Runtime's is off by 12% at 1e-6.
        return torch.addmm(levels, (self.against(bounded).exp() + 1).reciprocal(), self.mixing)


def _lift(effect: Floats, shares: Floats) -> float:
    """For rare outcomes, logit π = s + lift."""
    return float(np.log(shares @ np.exp(effect)))


def _bound(heads: Heads, calibration: Floats, to_utility: float) -> BoundedHeads:
    """All that the model reads of the trunk. The gap is the correction, so it has a cap."""
    summaries, one = np.hsplit(heads.summaries, prices.SUMMARIES), heads.one
    spread_centre = _MAX_LOG_BID_SPREAD - prices.MAX_STRETCH
    return BoundedHeads(
        one,
        stretch=Bounded(heads.stretch),
        sharpness=Bounded(-summaries[prices.LOG_SCALE] - calibration[1] * one),
        offset=Bounded(-summaries[prices.LOCATION] - calibration[0] * one, _UNBOUNDED),
        bid=Bounded(summaries[prices.LOG_BID], _UNBOUNDED),
        bid_spread=Bounded(summaries[prices.LOG_BID_SPREAD], centre=spread_centre),
        support=Bounded(summaries[prices.SUPPORT], _MAX_LOG_ODDS),
        won=Bounded(heads.won, _MAX_LOG_ODDS),
        gap=Bounded(heads.base + to_utility * one - heads.won, np.log(MAX_CORRECTION)),
        unknown=Bounded(heads.unknown, _UNBOUNDED),
    )


class BidModel(nn.Module):
    """All heads on one trunk. Call `set_tilt` before `forward`."""

    def __init__(
        self, trunk: Trunk, market: prices.MarketNetwork, calibration: Floats, marginal: Marginal
    ) -> None:
        super().__init__()
        bend = np.array(marginal.bend) if marginal.bend else None
        nodes = _QUADRATURE if marginal.kappa or marginal.bend else np.zeros(1)
        effect, shares = price_effect(nodes, marginal.kappa, bend), softmax(-(nodes**2) / 2)
        self.trunk, self.highest = trunk, market.highest_log_bid
        heads = _bound(trunk.heads, calibration, marginal.log_odds + _lift(effect, shares))
        self.bounded = heads
        skew = float(market.skew + calibration[2])
        self.prices = PriceHead(heads, market, skew, marginal.score_scale)
        self.outcomes = OutcomeHead(heads, effect, shares)
        spread = heads.exp["bid_spread"] + prices.MIN_BID_SPREAD * heads.one
        self.log_limit = head(heads.value["bid"] + marginal.bid_quantile * spread)
        self.rest = head(heads.value["unknown"], self.outcomes.base)

    def logs(self, ids: Tensor) -> Tensor:
        """The logarithms that `LOG` lists."""
        return self._heads(self.bounded(self.trunk(ids)))[0]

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
        bounded = self.bounded(self.trunk(ids))
        logs, scores = self._heads(bounded)
        statistics = self.statistics(logs).clamp(-MAX_STATISTIC, MAX_STATISTIC)
        positive = torch.addmm(self.direct(logs), statistics, self.theta).exp()
        return torch.cat([positive, self.rest(bounded)], dim=1), scores

    def _heads(self, bounded: Tensor) -> tuple[Tensor, Tensor]:
        scores, moments, log_ends = self.prices(bounded)
        logs = self.outcomes(bounded, moments).clamp(min=1e-30).log()
        log_limit = self.log_limit(bounded).clamp(max=self.highest)
        return torch.cat([logs, log_ends, log_limit], dim=1), scores
