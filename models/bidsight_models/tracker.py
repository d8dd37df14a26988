"""Follows one correction's coefficients through a stream of evidence.

Time is counted in ticks of evidence, not in seconds, and coefficients move in steps whose ends
depend on the rows alone. So neither the pace of the stream nor its batches change the result.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from bidsight_models import drift
from bidsight_models.arrays import Floats, Ints
from bidsight_models.causes import JUMP_VARIANCE
from bidsight_models.corrections import BOUND
from bidsight_models.drift import Estimate, Tolerance
from bidsight_models.evidence import Evidence
from bidsight_models.feed import Feed
from bidsight_models.memory import Memory, Span
from bidsight_models.novelty import Novelty
from bidsight_models.predictor import CovarianceFit

_STEP_ROWS, _STEP_TICKS, _REFIT_TICKS = 192, 12.0, 96.0
_NEWS = 1 / 32
"""Work waits until the evidence since the last change has grown by this share, but a step no
longer than `_STEP_TICKS`, and a refit than `_REFIT_TICKS`. A step has at least `_STEP_ROWS`."""
_ROWS_AT_ONCE = 512
_HISTORY = 32


def shifts(coefficients: Floats, columns: Ints) -> Floats:
    """The shift of each row. `columns` lists the row's segments, padded with 0."""
    if not coefficients.any():
        return np.zeros(len(columns))
    total: Floats = coefficients[0] + np.einsum("ij->i", np.append(0, coefficients[1:])[columns])
    return total.clip(-BOUND, BOUND)


@dataclass
class Tracker:
    """Coefficient 0 applies to every row, and coefficient k to the rows of segment k."""

    feed: Feed
    estimate: Estimate
    memory: Memory
    history: list[tuple[float, Estimate]]
    """Some past estimates with their times, the further back the fewer."""
    step: CovarianceFit
    """The rows that the memory has yet to take in."""
    step_ticks: float = 0.0
    novelty: Novelty = field(default_factory=Novelty)
    unfitted: float = 0.0
    """The ticks that the memory has taken in since the last refit."""

    @classmethod
    def start(cls, width: int, feed: Feed) -> Tracker:
        """A tracker without evidence."""
        nothing = Estimate(np.zeros(width), np.zeros(width))
        memory = Memory([Span(CovarianceFit(width))])
        return cls(feed, nothing, memory, [(0.0, nothing)], CovarianceFit(width))

    @classmethod
    def merged(cls, shards: Sequence[Tracker], tolerance: Tolerance) -> Tracker:
        """The tracker of all shards' statistics added up."""
        whole, *others = copies = deepcopy(shards)
        for shard in others:
            whole.feed.merge(shard.feed)
        whole.memory = Memory.merged([shard.memory for shard in copies])
        whole.novelty.strange = any(shard.novelty.strange for shard in shards)
        whole.estimate = Estimate(
            np.mean([shard.estimate.working for shard in shards], axis=0),
            np.mean([shard.estimate.served for shard in shards], axis=0),
            any(shard.estimate.diffuse for shard in shards),
        )
        whole.memory.review(whole.estimate, tolerance)
        whole._refit(tolerance)
        return whole

    def learn(
        self,
        columns: Ints,
        time: Floats,
        judge: Callable[[slice, Floats], Evidence],
        tolerance: Tolerance,
    ) -> Floats:
        """Learn from rows in order, and return the shift at which each was judged.

        `judge` gives the evidence of some rows at given shifts. These are the learner's own: the
        ones that were served may be long out of date, and learning from them would overshoot.
        """
        judged_at, unseen = np.zeros(len(columns)), tolerance.unseen[columns].any(axis=1)
        start = 0
        while start < len(columns):
            rows = slice(start, start + _ROWS_AT_ONCE)
            judged_at[rows] = shifts(self.estimate.working, columns[rows])
            evidence = judge(rows, judged_at[rows])
            due = self.step.weight + np.arange(1, len(evidence.ticks) + 1) >= _STEP_ROWS
            ripe = self.step_ticks + evidence.ticks.cumsum() >= self._wait(_STEP_TICKS)
            due &= ripe | self.novelty.turning(unseen[rows])
            (ends,) = (due & self.feed.signs_of_life(evidence.happened)).nonzero()
            count = int(ends[0]) + 1 if ends.size else len(due)
            rows = slice(start, start + count)
            self._add(columns[rows], judged_at[rows], Evidence._make(x[:count] for x in evidence))
            self.novelty.watch(unseen[rows])
            start += count
            if ends.size:
                self._close_step(float(time[start - 1]), tolerance)
        return judged_at

    def undo_fall(self, since: float) -> None:
        """Go back to the estimate before that time, if the overall level has fallen from it."""
        kept = max(sum(time < since for time, _ in self.history), 1)
        _, earlier = self.history[kept - 1]
        if self.memory.spans[-1].fit.gram[0] @ (earlier.served - self.estimate.served) >= 0:
            self.estimate = earlier
            del self.history[kept:]
            for span in self.memory.spans:
                span.fit.moment = span.fit.gram @ earlier.working

    def _add(self, columns: Ints, judged_at: Floats, evidence: Evidence) -> None:
        design = np.zeros((len(columns), len(self.step.moment)))
        cells = columns + np.arange(0, design.size, design.shape[1])[:, None]
        np.add.at(design.ravel(), cells.ravel(), 1.0)
        design[:, 0] = 1.0
        targets = judged_at + evidence.slope / evidence.information
        self.step.add(design, targets, precision=evidence.information)
        self.step_ticks += float(evidence.ticks.sum())
        self.feed.watch(evidence)

    def _close_step(self, time: float, tolerance: Tolerance) -> None:
        if self.feed.close_step():
            self.memory.add(self.step, self.step_ticks)
            turned = self.novelty.turn()
            # The break in the traffic dates a possible change long before outcomes could.
            if turned and self.novelty.strange and not self.estimate.served.any():
                self.memory.cut(-1, np.full(len(tolerance.error), JUMP_VARIANCE))
                self.memory.calm = 0.0
            changed = self.memory.review(self.estimate, tolerance)
            self.unfitted += self.step_ticks
            if turned or changed or self.unfitted >= self._wait(_REFIT_TICKS):
                self._refit(tolerance)
                self._remember(time)
        self.step, self.step_ticks = CovarianceFit(len(self.step.moment)), 0.0

    def _wait(self, longest: float) -> float:
        return min(_NEWS * self.memory.calm, longest)

    def _refit(self, tolerance: Tolerance) -> None:
        self.memory.fade(self.unfitted)
        self.unfitted = 0.0
        self.estimate = drift.estimate(
            self.memory.total(), self.estimate, tolerance, self.novelty.strange, self.memory.noise
        )

    def _remember(self, time: float) -> None:
        self.history.append((time, self.estimate))
        if len(self.history) > _HISTORY:
            ages = np.log1p(np.abs([time - then for then, _ in self.history]))
            del self.history[1 + int((ages[:-2] - ages[2:]).argmin())]
