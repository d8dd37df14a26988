"""The market network: the rival bid's distribution, our own usual bid, and the share that we win.

At each knot t_j of the log price, the normal score of the rival bid is

    r_j = bend((H_j(x) − location(x)) / scale(x)),  H_j = Σ_{i<j} (t_{i+1} − t_i) exp(stretch_i(x))

and between knots it is linear. With no stretch and no bend the price is log-normal; stretching a
gap puts a lump there, and the bend skews the distribution. Where our bid may have used a signal
that the log lacks, its standardised residual d moves the score: r − γ d is then standard normal.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from bidsight_models.arrays import Floats, Ints
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis, Embedding
from bidsight_training.estimator.bounds import Bounds, choose_knots
from bidsight_training.estimator.loop import predict, tensor
from bidsight_training.sampling import effective_size

WIDTH, HIDDEN = 16, 48
LOCATION, LOG_SCALE, LOG_BID, LOG_BID_SPREAD, SUPPORT = range(5)
SUMMARIES = 5
MIN_BID_SPREAD = 0.05
MAX_STRETCH = 8.0
_CALIBRATION_PRIOR = 0.05
_SHARE_ROWS = 10_000


class Reading(NamedTuple):
    """The market network's view of some rows of the log."""

    summaries: Floats
    """`[rows, SUMMARIES]`: location, log scale, and so on."""
    score: Floats
    """r − γ d at the row's price or bound."""
    residual: Floats
    """d."""
    bid_variation: float
    """The standard deviation of the log bid, given the features."""


class MarketNetwork(nn.Module):
    """Fitted to all bids, won or lost. `forward` is each row's negative log-likelihood."""

    knots: Tensor
    summing: Tensor

    def __init__(self, basis: Basis, sample: BidLog, *, own_signal: bool) -> None:
        super().__init__()
        knots, lumps = choose_knots(sample)
        bounds = Bounds.of(sample)
        log_prices, log_bids = np.log(bounds.price), np.log(_positive(sample.bid))
        middle = int(np.abs(knots - np.median(log_prices)).argmin())
        gaps, order = np.diff(knots), np.arange(len(knots))
        summing = gaps[:, None] * ((order[:-1, None] < order) * 1 - (order[:-1, None] < middle))
        self.log_knots, self.own_signal = knots, own_signal
        self.highest_log_bid = float(log_bids.max())
        self.register_buffer("knots", tensor(knots), persistent=False)
        self.register_buffer("summing", tensor(summing), persistent=False)
        self.embedding = Embedding(basis, WIDTH)
        self.hidden = nn.Linear(WIDTH, HIDDEN)
        self.summary = nn.Linear(WIDTH + HIDDEN, SUMMARIES)
        self.stretch = nn.Linear(WIDTH + HIDDEN, len(gaps))
        self.skew = nn.Parameter(torch.zeros(()))
        self.gamma = nn.Parameter(torch.zeros(()))
        with torch.no_grad():
            self.stretch.weight.zero_()
            self.stretch.bias.copy_(tensor(np.log1p(2 * lumps / gaps)))
            self.summary.weight[:, WIDTH:] = 0
            start = [0, 0, log_bids.mean(), np.log(log_bids.std() + MIN_BID_SPREAD), 0]
            self.summary.bias.copy_(tensor(np.array(start)))

    @property
    def bid_effect(self) -> float:
        """γ."""
        return float(self.gamma) * self.own_signal

    def activations(self, ids: Tensor) -> Tensor:
        """What the heads read."""
        embedded = self.embedding(ids)
        return torch.cat([embedded, self.hidden(embedded).relu()], dim=1)

    def forward(
        self, ids: Tensor, log_price: Tensor, exact: Tensor, side: Tensor, bid: Tensor, won: Tensor
    ) -> Tensor:
        summaries, ends, fraction, width = self._gap(ids, log_price)
        residual, spread = self._bid_residual(summaries, bid)
        price = self._price_loss(bend(ends, self.skew), fraction, width, residual, exact, side)
        # Past three deviations the loss is linear, so that stray bids don't drag the usual one.
        bidding = nn.functional.huber_loss(residual, 0 * residual, reduction="none", delta=3)
        support = binary_cross_entropy_with_logits(summaries[:, SUPPORT], won, reduction="none")
        return price + (bidding + spread.log()) * (bid > 0) / 4 + support

    def read(self, log: BidLog) -> Reading:
        """Apply the network to a log."""

        def columns(ids: Tensor, log_price: Tensor, bid: Tensor) -> Tensor:
            summaries, ends, fraction, _ = self._gap(ids, log_price)
            residual, _ = self._bid_residual(summaries, bid)
            score = self._score(bend(ends, self.skew), fraction, residual)
            return torch.column_stack([summaries, score, _trimmed(residual)])

        table = predict(columns, log.ids, np.log(Bounds.of(log).price), log.bid)
        summaries, (score, residual) = table[:, :SUMMARIES], table[:, SUMMARIES:].T
        deviation = residual * (np.exp(summaries[:, LOG_BID_SPREAD]) + MIN_BID_SPREAD)
        return Reading(summaries, score, residual, float(deviation.std()))

    def shares(self, ids: Ints) -> Floats:
        """`[table rows, SUMMARIES]`: what each row adds to the summaries, on average over `ids`."""
        some = ids[:: len(ids) // _SHARE_ROWS + 1]
        active = (predict(self.activations, some)[:, WIDTH:] > 0).mean(axis=0)
        direct, hidden = np.hsplit(self.summary.weight.numpy(), [WIDTH])
        slopes = direct + (hidden * active) @ self.hidden.weight.numpy()
        shares: Floats = self.embedding.table() @ slopes.T
        return shares

    def calibrate(self, held: BidLog) -> Floats:
        """What to add to the location, the log scale and the skew so that held-out rows fit best.

        Censored rows count as in training, so this reaches as far as our bids do.
        """
        ids, log_price, exact, side, bid, _, weight = map(tensor, inputs(held, 1.0))
        weight *= effective_size(held.weight) / weight.sum()
        summaries, ends, fraction, width = self._gap(ids, log_price)
        residual, _ = self._bid_residual(summaries, bid)
        sharpness = (-summaries[:, [LOG_SCALE]]).exp()

        def loss(point: Floats) -> tuple[float, Floats]:
            change = tensor(point).requires_grad_()
            moved = bend((ends - change[0] * sharpness) / change[1].exp(), self.skew + change[2])
            data = self._price_loss(moved, fraction, width, residual, exact, side) @ weight
            total = (data + change.square().sum() / 2 / _CALIBRATION_PRIOR**2) / weight.sum()
            return total.item(), torch.autograd.grad(total, change)[0].double().numpy()

        return minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", options={"maxfun": 12}).x

    def _gap(self, ids: Tensor, log_price: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The summaries; and of the gap that holds the price, its ends' unbent scores, how far
        in the price lies, and its width."""
        activations = self.activations(ids)
        summaries = self.summary(activations)
        heights = self.stretch(activations).clamp(-MAX_STRETCH, MAX_STRETCH).exp() @ self.summing
        gap = torch.bucketize(log_price, self.knots[1:-1])
        ends = heights.gather(1, torch.stack([gap, gap + 1], dim=1))
        location, log_scale = summaries[:, :2].split(1, dim=1)
        width = self.knots.diff()[gap]
        fraction = ((log_price - self.knots[gap]) / width).clamp(0, 1)
        return summaries, (ends - location) * (-log_scale).exp(), fraction, width

    def _bid_residual(self, summaries: Tensor, bid: Tensor) -> tuple[Tensor, Tensor]:
        spread = summaries[:, LOG_BID_SPREAD].exp() + MIN_BID_SPREAD
        return (bid.clamp(min=1e-30).log() - summaries[:, LOG_BID]) / spread * (bid > 0), spread

    def _score(self, ends: Tensor, fraction: Tensor, residual: Tensor) -> Tensor:
        shift = self.gamma * self.own_signal * _trimmed(residual.detach())
        return torch.lerp(ends[:, 0], ends[:, 1], fraction) - shift

    def _price_loss(
        self,
        ends: Tensor,
        fraction: Tensor,
        width: Tensor,
        residual: Tensor,
        exact: Tensor,
        side: Tensor,
    ) -> Tensor:
        """−ln of the density of a seen price, or of the probability of a bound."""
        score = self._score(ends, fraction, residual)
        # Beyond ±6 the loss grows linearly: a price off by a factor of 1000 is a slip of the log.
        near = score.clamp(-6, 6)
        excess = score - near
        slope = (ends[:, 1] - ends[:, 0]).clamp(min=1e-6) / width
        density = near * near / 2 + 6 * excess.abs() - slope.log()
        bound = 6 * (-side * excess).relu() - torch.special.log_ndtr(side * near)
        loss: Tensor = exact * density + side.abs() * bound
        return loss


def bend(score: Tensor, skew: Tensor) -> Tensor:
    """A rising function whose slope goes from 1 in the lower tail to exp(skew) in the upper."""
    return score + skew.expm1() / 2 * softplus(2 * score)


def inputs(log: BidLog, mean_weight: float) -> tuple[Ints | Floats, ...]:
    """The arguments of `MarketNetwork.forward`, and then the weights."""
    bounds = Bounds.of(log)
    won, weight = log.won.astype(np.float32), log.weight / mean_weight
    return log.ids, np.log(bounds.price), bounds.exact, bounds.side, log.bid, won, weight


def _trimmed(residual: Tensor) -> Tensor:
    return residual.clamp(-4, 4)


def _positive(amounts: Floats) -> Floats:
    return amounts[amounts > 0] if amounts.any() else np.ones(1)
