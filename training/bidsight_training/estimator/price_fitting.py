"""Training the market network, and reading the wins with it without leaking their outcomes."""

from dataclasses import dataclass

import numpy as np

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.loop import Descent, Run
from bidsight_training.estimator.prices import SUMMARIES, MarketNetwork, Reading, inputs
from bidsight_training.sampling import effective_size

_PRIORS = {"embedding": 0.1, "stretch.weight": 0.05, "stretch.bias": 1.0, "weight": 0.3}
_FOLDS = 4
_UNEQUAL_WEIGHTS = 1.5
_PLENTY_OF_WINS = 300_000


@dataclass(frozen=True)
class MarketFitter:
    """Fits market networks to a log. `sample` places the knots, and the `held` rows stop a fit."""

    log: BidLog
    sample: BidLog
    basis: Basis
    held: Bools
    run: Run
    own_signal: bool

    def fit(self, used: Bools, step: str = "Market prices") -> MarketNetwork:
        """A network trained on the `used` rows."""
        network = MarketNetwork(self.basis, self.sample, own_signal=self.own_signal)
        mean_weight = float(self.log.weight.mean())
        descent = Descent(
            network,
            lambda rows: inputs(self.log.take(rows), mean_weight),
            self.run,
            evidence=effective_size(self.log.weight),
            priors=_PRIORS,
            rate=0.01,
        )
        descent.fit(used, self.held, step, tolerance=3e-4)
        return network.cpu().requires_grad_(False)

    def read_wins(self, network: MarketNetwork, wins: BidLog, rows: Ints) -> Reading:
        """The network's reading of the `wins`, which are these `rows` of the log.

        A network fits its heaviest rows best. Where sample weights go by the outcome, the misfit
        would give the outcome away, so each win is then read by a network that never saw it.
        """
        reading = network.read(wins)
        if len(rows) > _PLENTY_OF_WINS or not self._weighted_by_outcome(rows):
            return reading
        folds = self.run.random.integers(_FOLDS, size=len(self.log), dtype=np.int8)
        for fold in range(_FOLDS):
            unseen = folds[rows] == fold
            used = ~self.held & (folds != fold)
            if unseen.any() and used.any():
                part = self.fit(used, f"Market prices, fold {fold + 1}").read(wins.take(unseen))
                reading.summaries[unseen] = part.summaries
                reading.score[unseen], reading.residual[unseen] = part.score, part.residual
        return reading

    def shares(self, network: MarketNetwork, rows: Ints) -> Floats:
        """Each table row's share of the summaries, or zeros where that would give away the
        outcomes of these `rows`."""
        if self._weighted_by_outcome(rows):
            return np.zeros((self.basis.encoder.rows, SUMMARIES))
        return network.shares(self.sample.ids)

    def _weighted_by_outcome(self, rows: Ints) -> bool:
        weight, positive = self.log.weight[rows], self.log.outcome[rows] == 1
        if positive.all():
            return False
        ratio = weight[positive].mean() / weight[~positive].mean()
        return not 1 / _UNEQUAL_WEIGHTS < ratio < _UNEQUAL_WEIGHTS
