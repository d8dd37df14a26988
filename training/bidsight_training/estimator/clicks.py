"""The outcome models: the plain one for wins, η(x), and the one that sets the price apart, s(x).

Both are a shrunk additive part, slopes on the market network's summaries, and a shared network for
interactions, which is kept only if it helps on held-out wins.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from bidsight_models.arrays import Bools, Floats
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis, Embedding
from bidsight_training.estimator.effects import Effects
from bidsight_training.estimator.evidence import (
    MAX_ERROR,
    PriceTerm,
    shrink,
    shrink_slopes,
)
from bidsight_training.estimator.loop import Descent, Run, predict
from bidsight_training.findings import Bias, HeldOut

WIDTH, HIDDEN = 8, 32
_MIN_HELD_OUTCOMES = 50
"""With fewer, held-out wins can't tell whether interactions help or the slope is off."""


@dataclass(frozen=True)
class LinearPart:
    """log-odds = Σ table[ids] + summaries · slopes + intercept + gain · interactions(ids)"""

    table: Floats
    slopes: Floats
    intercept: float
    gain: float = 1.0

    def rescaled(self, slope: float, shift: float) -> "LinearPart":
        """The part whose log-odds are `slope` times these, plus `shift`."""
        return LinearPart(
            slope * self.table,
            slope * self.slopes,
            slope * self.intercept + shift,
            slope * self.gain,
        )


class InteractionNetwork(nn.Module):
    """What the additive part leaves unexplained. It starts at 0."""

    def __init__(self, basis: Basis) -> None:
        super().__init__()
        self.embedding = Embedding(basis, WIDTH)
        self.hidden = nn.Linear(WIDTH, HIDDEN)
        self.output = nn.Linear(HIDDEN, 1, bias=False)

    def log_odds(self, ids: Tensor) -> Tensor:
        """The network's addition to the log-odds."""
        hidden = self.hidden(self.embedding(ids)).relu() - self.hidden.bias.relu()
        added: Tensor = self.output(hidden)[:, 0]
        return added

    def forward(self, ids: Tensor, offset: Tensor, outcome: Tensor) -> Tensor:
        log_odds = offset + self.log_odds(ids)
        return binary_cross_entropy_with_logits(log_odds, outcome, reduction="none")


@dataclass(frozen=True)
class OutcomeModels:
    """The fitted η and s, and what was found on the way."""

    won: LinearPart
    base: LinearPart
    interactions: InteractionNetwork | None
    bias: Bias | None
    held_out: HeldOut


def fit_outcomes(
    wins: BidLog,
    held: Bools,
    summaries: Floats,
    term: PriceTerm | None,
    basis: Basis,
    run: Run,
    *,
    timed: bool,
) -> OutcomeModels:
    """Fit η and, given the price `term`, s. `timed` says that the `held` wins are the latest."""
    run.report("Outcomes on wins", 0)
    centre, spread = summaries.mean(axis=0), np.maximum(summaries.std(axis=0), 0.1)
    effects = Effects(basis, wins, (summaries - centre) / spread)

    def linear_part() -> LinearPart:
        slopes = effects.slopes[:-1] / spread
        return LinearPart(effects.table, slopes, effects.slopes[-1] - centre @ slopes)

    # Held-out wins judge a first fit. The additive part then learns from them too.
    judging = held if wins.outcome[~held].any() else np.zeros_like(held)
    effects.fit(wins.weight * ~judging, tune=True)
    first = effects.log_odds()
    interactions = _fit_interactions(wins, judging, first, basis, run)
    added = predict(interactions.log_odds, wins.ids) if interactions else np.zeros(len(wins))
    judged, judged_odds = wins.take(judging), (first + added)[judging]
    effects.fit(wins.weight, added, tune=True)
    won = base = linear_part()
    log_odds = effects.log_odds() + added
    slope = _calibration_slope(judged, judged_odds)
    shift = _level(wins, slope * log_odds)[0] if slope != 1 else 0.0
    drift = 0.0
    if timed and judged.outcome.any():
        level, error = _level(judged, (slope * log_odds + shift)[judging])
        drift = shrink(level, error, spread=0.3, odds=0.1)

    bias = None
    if term is not None:
        run.report("Outcomes given the price", 0)

        def with_interactions(slopes: Floats) -> tuple[Floats, Floats]:
            value, jacobian = term(slopes)
            return value + added, jacobian

        estimate, covariance = effects.fit_term(wins.weight, with_interactions, size=2)
        if covariance[0, 0] < MAX_ERROR**2:
            bias = Bias(estimate, covariance, shrink_slopes(estimate, covariance))
        if bias and bias.slopes.any():
            effects.fit(wins.weight, with_interactions(bias.slopes)[0], tune=True)
            base = linear_part()
    held_out = replace(_compare(judged, judged_odds), slope=slope, drift=drift)
    won, base = (part.rescaled(slope, shift + drift) for part in (won, base))
    return OutcomeModels(won, base, interactions, bias, held_out)


def _fit_interactions(
    wins: BidLog, held: Bools, offset: Floats, basis: Basis, run: Run
) -> InteractionNetwork | None:
    if wins.outcome[held].sum() < _MIN_HELD_OUTCOMES:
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
    descent.fit(
        held, "Interactions", tolerance=2e-4 * float(np.average(wins.outcome, weights=weight))
    )
    network.cpu().requires_grad_(False)
    outcome, before = wins.outcome[held], offset[held]
    after = predict(network, wins.ids[held], before, outcome)
    gains = weight[held] * (np.logaddexp(0, before) - outcome * before - after)
    return network if gains.sum() > 2 * np.sqrt(gains @ gains) else None


def _logistic(wins: BidLog, columns: Floats, offset: Floats) -> tuple[Floats, Floats]:
    """A small logistic regression: its coefficients and their sandwich standard errors."""
    coefficients = np.zeros(len(columns))
    for _ in range(12):
        chance = expit(offset + coefficients @ columns)
        hessian = (columns * wins.weight * chance * (1 - chance)) @ columns.T
        influence = np.linalg.pinv(hessian) @ columns * (wins.weight * (wins.outcome - chance))
        coefficients += influence.sum(axis=1).clip(-1, 1)
    return coefficients, np.sqrt(np.square(influence).sum(axis=1)) + 1e-6


def _level(wins: BidLog, log_odds: Floats) -> tuple[float, float]:
    """What to add to the log-odds so that they give the outcomes seen, and its standard error."""
    (level,), (error,) = _logistic(wins, np.ones((1, len(wins))), log_odds)
    return level, error


def _calibration_slope(held: BidLog, log_odds: Floats) -> float:
    """Platt's slope on held-out wins, as far as it surely differs from 1."""
    if held.outcome.sum() < _MIN_HELD_OUTCOMES:
        return 1.0
    columns = np.array([log_odds - log_odds.mean(), np.ones(len(held))])
    (change, _), (error, _) = _logistic(held, columns, log_odds)
    return 1 + float(np.clip(shrink(change, error, spread=0.15, odds=0.25), -0.5, 0.5))


def _compare(held: BidLog, log_odds: Floats) -> HeldOut:
    positive = held.weight[held.outcome == 1]
    chance = expit(log_odds)
    unit = float(positive.mean()) if len(positive) else float(held.weight.min(initial=1))
    return HeldOut(
        predicted=float(held.weight @ chance) / unit,
        observed=float(positive.sum()) / unit,
    )
