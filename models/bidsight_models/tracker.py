"""Follows one correction's coefficients through a stream of evidence.

Time is counted in ticks of evidence, not in seconds, and coefficients move in steps whose ends
depend on the rows alone. So neither the pace of the stream nor its batches change the result.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from bidsight_models import drift
from bidsight_models.arrays import Floats, Ints
from bidsight_models.causes import JUMP_VARIANCE
from bidsight_models.corrections import BOUND
from bidsight_models.drift import Estimate, Tolerance
from bidsight_models.evidence import Evidence
from bidsight_models.feed import Feed
from bidsight_models.memory import Memory, Span
from bidsight_models.predictor import CovarianceFit

_STEP_ROWS = 192
"""A step ends on the first sign of life from this row on."""
_STRANGE_FROM, _STRANGE_UNTIL = 0.5, 0.25
"""The share of a step's rows with unseen values above which the traffic becomes strange, and below
which it is familiar again."""
_ROWS_AT_ONCE = 512
_HISTORY = 32


def shifts(coefficients: Floats, columns: Ints) -> Floats:
    """The shift of each row. `columns` lists the row's segments, padded with 0."""
    total: Floats = coefficients[0] + np.where(columns, coefficients[columns], 0).sum(axis=1)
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
    """The rows since the estimate last moved."""
    step_ticks: float = 0.0
    step_unseen: int = 0
    strange: bool = False

    @classmethod
    def start(cls, width: int, feed: Feed) -> "Tracker":
        """A tracker without evidence."""
        nothing = Estimate(np.zeros(width), np.zeros(width))
        memory = Memory([Span(CovarianceFit(width))])
        return cls(feed, nothing, memory, [(0.0, nothing)], CovarianceFit(width))

    @classmethod
    def merged(cls, shards: Sequence["Tracker"], tolerance: Tolerance) -> "Tracker":
        """The tracker of all shards' statistics added up."""
        whole, *others = copies = deepcopy(shards)
        for shard in others:
            whole.feed.merge(shard.feed)
        whole.memory = Memory.merged([shard.memory for shard in copies])
        whole.strange = any(shard.strange for shard in shards)
        whole.estimate = Estimate(
            np.mean([shard.estimate.working for shard in shards], axis=0),
            np.mean([shard.estimate.served for shard in shards], axis=0),
            any(shard.estimate.diffuse for shard in shards),
        )
        whole._update(tolerance)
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
            (ends,) = (due & self.feed.signs_of_life(evidence.happened)).nonzero()
            count = int(ends[0]) + 1 if ends.size else len(due)
            rows = slice(start, start + count)
            self._add(columns[rows], judged_at[rows], Evidence._make(x[:count] for x in evidence))
            self.step_unseen += int(unseen[rows].sum())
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
        np.add.at(design, (np.arange(len(columns))[:, None], columns), 1.0)
        design[:, 0] = 1.0
        targets = judged_at + evidence.slope / evidence.information
        self.step.add(design, targets, precision=evidence.information)
        self.step_ticks += float(evidence.ticks.sum())
        self.feed.watch(evidence)

    def _close_step(self, time: float, tolerance: Tolerance) -> None:
        if self.feed.close_step():
            self.memory.add(self.step, self.step_ticks)
            was, share = self.strange, self.step_unseen / self.step.weight
            self.strange = share > (_STRANGE_UNTIL if was else _STRANGE_FROM)
            # The break in the traffic dates a possible change long before outcomes could.
            if self.strange and not was and not self.estimate.served.any():
                self.memory.cut(-1, np.full(len(tolerance.error), JUMP_VARIANCE))
            self._update(tolerance)
            self._remember(time)
        self.step, self.step_ticks, self.step_unseen = CovarianceFit(len(self.step.moment)), 0.0, 0

    def _update(self, tolerance: Tolerance) -> None:
        self.memory.review(self.estimate, tolerance)
        self.estimate = drift.estimate(self.memory.total(), self.estimate, tolerance, self.strange)

    def _remember(self, time: float) -> None:
        self.history.append((time, self.estimate))
        if len(self.history) > _HISTORY:
            ages = np.log1p(np.abs([time - then for then, _ in self.history]))
            del self.history[1 + int((ages[:-2] - ages[2:]).argmin())]
