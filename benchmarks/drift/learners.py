"""Bidsight's online correction and its peers behind one interface.

All get the same wins, the same segments as 0/1 columns, and the bundle's log-odds as an offset.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from river import linear_model, optim
from scipy.special import logit
from vowpalwabbit import Workspace

from bidsight_models.arrays import Bools, Floats
from bidsight_models.evidence import Auctions, expected_outcomes
from bidsight_models.online import OnlineModel
from bidsight_models.scorer import Scorer


@dataclass(frozen=True)
class Batch:
    """Wins that are all predicted before any is learned from."""

    scorer: Scorer
    wins: Auctions

    @cached_property
    def offset(self) -> Floats:
        return logit(expected_outcomes(self.scorer.market(self.wins.ids), self.wins))

    @cached_property
    def design(self) -> Floats:
        ids = self.wins.ids
        inside = [((s.start <= ids) & (ids < s.stop)).any(1) for s in self.scorer.manifest.segments]
        return np.column_stack([np.ones(len(ids), bool), *inside])

    @cached_property
    def dicts(self) -> list[dict[int, float]]:
        return [dict.fromkeys(row.nonzero()[0].tolist(), 1.0) for row in self.design]

    @cached_property
    def lines(self) -> list[str]:
        rows = zip(self.offset, self.dicts, strict=True)
        return [f"1 {offset:.5f} | {' '.join(map(str, row))}" for offset, row in rows]


class Learner(Protocol):
    def shifts(self, batch: Batch) -> Floats:
        """What to add to the bundle's log-odds."""

    def learn(self, batch: Batch, outcome: Bools) -> None: ...


class Uncorrected:
    def __init__(self, scorer: Scorer) -> None:
        pass

    def shifts(self, batch: Batch) -> Floats:
        return np.zeros(len(batch.wins))

    def learn(self, batch: Batch, outcome: Bools) -> None:
        pass


class Bidsight:
    def __init__(self, scorer: Scorer) -> None:
        self.model = OnlineModel(scorer)

    def shifts(self, batch: Batch) -> Floats:
        return self.model.correction().shifts(batch.wins.ids)[:, 0]

    def learn(self, batch: Batch, outcome: Bools) -> None:
        self.model.learn_outcomes(batch.wins, outcome)


class River:
    """River has no offset, so its intercept is held fixed and set to that for each row."""

    def __init__(self, optimizer: Callable[[], optim.base.Optimizer] | None, _: Scorer) -> None:
        self.model = linear_model.LogisticRegression(optimizer and optimizer(), intercept_lr=0)

    def shifts(self, batch: Batch) -> Floats:
        weights = self.model.weights
        return batch.design @ [weights.get(k, 0.0) for k in range(batch.design.shape[1])]

    def learn(self, batch: Batch, outcome: Bools) -> None:
        for row, offset, label in zip(
            batch.dicts, batch.offset.tolist(), outcome.tolist(), strict=True
        ):
            self.model.intercept = offset
            self.model.learn_one(row, label)


class VowpalWabbit:
    def __init__(self, options: str, _: Scorer) -> None:
        self.model = Workspace(f"--quiet --loss_function logistic --noconstant {options}")

    def shifts(self, batch: Batch) -> Floats:
        return batch.design @ [self.model.get_weight(k) for k in range(batch.design.shape[1])]

    def learn(self, batch: Batch, outcome: Bools) -> None:
        for line, label in zip(batch.lines, outcome.tolist(), strict=True):
            self.model.learn(f"{1 if label else -1} {line}")


Maker = Callable[[Scorer], Learner]

PEERS: dict[str, dict[str, Maker]] = {
    "River": {
        "default": partial(River, None),
        **{f"SGD {r}": partial(River, partial(optim.SGD, r)) for r in (0.0025, 0.005, 0.02, 0.04)},
        **{f"AdaGrad {r}": partial(River, partial(optim.AdaGrad, r)) for r in (0.05, 0.1)},
    },
    "Vowpal Wabbit": {
        "default": partial(VowpalWabbit, ""),
        **{f"-l {r}": partial(VowpalWabbit, f"-l {r}") for r in (0.125, 0.25)},
        **{
            f"--sgd -l {r}": partial(VowpalWabbit, f"--sgd --power_t 0 -l {r}")
            for r in (0.0025, 0.005, 0.01, 0.02, 0.04)
        },
    },
}
"""The settings that each peer is tuned over."""
