"""The click network's hidden layer: what features do together that their sum does not explain."""

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from bidsight_models.arrays import Bools, Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis, Embedding
from bidsight_training.estimator.calibration import MIN_HELD_OUTCOMES
from bidsight_training.estimator.loop import Descent, Run, predict

WIDTH, HIDDEN = 8, 32


class InteractionNetwork(nn.Module):
    """An addition to the additive part's log-odds. It starts at 0."""

    def __init__(self, basis: Basis) -> None:
        super().__init__()
        self.embedding = Embedding(basis, WIDTH)
        self.hidden = nn.Linear(WIDTH, HIDDEN)
        self.output = nn.Linear(HIDDEN, 1, bias=False)

    def log_odds(self, ids: Tensor) -> Tensor:
        """The addition."""
        hidden = self.hidden(self.embedding(ids)).relu() - self.hidden.bias.relu()
        added: Tensor = self.output(hidden)[:, 0]
        return added

    def forward(self, ids: Tensor, offset: Tensor, outcome: Tensor) -> Tensor:
        log_odds = offset + self.log_odds(ids)
        return binary_cross_entropy_with_logits(log_odds, outcome, reduction="none")


def fit_interactions(
    wins: BidLog, held: Bools, offset: Floats, basis: Basis, run: Run
) -> InteractionNetwork | None:
    """The network, if it lowers the loss on the `held` wins by two standard errors."""
    if wins.outcome[held].sum() < MIN_HELD_OUTCOMES:
        return None
    network, weight = InteractionNetwork(basis), wins.weight / wins.weight.mean()
    descent = Descent(
        network,
        lambda rows: (wins.ids[rows], offset[rows], wins.outcome[rows], weight[rows]),
        run,
        evidence=float(weight.sum() / weight[wins.outcome == 1].mean()),
        priors={"embedding": 0.1, "weight": 0.5},
        rate=0.005,
    )
    rate = float(np.average(wins.outcome, weights=weight))
    descent.fit(~held, held, "Interactions", tolerance=2e-4 * rate)
    network.cpu().requires_grad_(False)
    outcome, before = wins.outcome[held], offset[held]
    after = predict(network, wins.ids[held], before, outcome)
    gains = weight[held] * (np.logaddexp(0, before) - outcome * before - after)
    return network if gains.sum() > 2 * np.sqrt(gains @ gains) else None
