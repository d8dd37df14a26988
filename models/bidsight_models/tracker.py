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
from bidsight_models.corrections import BOUND
from bidsight_models.drift import Estimate, Tolerance
from bidsight_models.evidence import Evidence
from bidsight_models.feed import Feed
from bidsight_models.predictor import CovarianceFit

HALF_LIVES = (12.0, 60.0, 300.0, 4000.0)
"""In ticks. The longest window gives the coefficients, and the others tell when it is stale."""
STEP = 6.0
_ROWS_AT_ONCE = 512
_HISTORY = 32


def shifts(coefficients: Floats, columns: Ints) -> Floats:
    """The shift of each row. `columns` lists the row's segments, padded with 0."""
    total: Floats = coefficients[0] + np.where(columns, coefficients[columns], 0).sum(axis=1)
    return total.clip(-BOUND, BOUND)


@dataclass
class Tracker:
    """Coefficient 0 applies to every row, and coefficient k to the rows of segment k."""

    tolerance: Tolerance
    feed: Feed
    estimate: Estimate
    windows: list[CovarianceFit]
    step: CovarianceFit
    """The rows since the estimate last moved."""
    step_ticks: float = 0.0
    history: list[tuple[float, Estimate]] = field(default_factory=list)
    """Some past estimates with their times, the further back the fewer."""

    @classmethod
    def start(cls, tolerance: Tolerance, feed: Feed) -> "Tracker":
        """A tracker without evidence."""
        width = len(tolerance.error)
        step, *windows = (CovarianceFit(width) for _ in range(len(HALF_LIVES) + 1))
        nothing = Estimate(np.zeros(width), np.zeros(width))
        return cls(tolerance, feed, nothing, windows, step, history=[(0.0, nothing)])

    @classmethod
    def merged(cls, shards: Sequence["Tracker"]) -> "Tracker":
        """The tracker of all shards' statistics added up."""
        whole = deepcopy(shards[0])
        for shard in shards[1:]:
            for window, theirs in zip(whole.windows, shard.windows, strict=True):
                window.merge(theirs)
            whole.feed.merge(shard.feed)
        previous = Estimate(
            np.mean([shard.estimate.working for shard in shards], axis=0),
            np.mean([shard.estimate.served for shard in shards], axis=0),
            any(shard.estimate.diffuse for shard in shards),
        )
        whole.estimate = drift.update(whole.windows, previous, whole.tolerance)
        return whole

    def learn(
        self, columns: Ints, time: Floats, judge: Callable[[slice, Floats], Evidence]
    ) -> Floats:
        """Learn from rows in order, and return the shift at which each was judged.

        `judge` gives the evidence of some rows at given shifts. These are the learner's own: the
        ones that were served may be long out of date, and learning from them would overshoot.
        """
        judged_at = np.zeros(len(columns))
        start = 0
        while start < len(columns):
            rows = slice(start, start + _ROWS_AT_ONCE)
            judged_at[rows] = shifts(self.estimate.working, columns[rows])
            evidence = judge(rows, judged_at[rows])
            due = self.step_ticks + evidence.ticks.cumsum() >= STEP
            (ends,) = (due & self.feed.signs_of_life(evidence.happened)).nonzero()
            count = int(ends[0]) + 1 if ends.size else len(due)
            rows = slice(start, start + count)
            self._add(columns[rows], judged_at[rows], Evidence._make(x[:count] for x in evidence))
            start += count
            if ends.size:
                self._close_step(float(time[start - 1]))
        return judged_at

    def undo_fall(self, since: float) -> None:
        """Go back to the estimate before that time, if the overall level has fallen from it."""
        kept = max(sum(time < since for time, _ in self.history), 1)
        _, earlier = self.history[kept - 1]
        if self.windows[0].gram[0] @ (earlier.served - self.estimate.served) >= 0:
            self.estimate = earlier
            del self.history[kept:]
            for window in self.windows:
                window.moment = window.gram @ earlier.working

    def _add(self, columns: Ints, judged_at: Floats, evidence: Evidence) -> None:
        design = np.zeros((len(columns), len(self.step.moment)))
        np.put_along_axis(design, columns, 1.0, axis=1)
        design[:, 0] = 1.0
        targets = judged_at + evidence.slope / evidence.information
        self.step.add(design, targets, precision=evidence.information)
        self.step_ticks += float(evidence.ticks.sum())
        self.feed.watch(evidence)

    def _close_step(self, time: float) -> None:
        if self.feed.close_step():
            for window, half_life in zip(self.windows, HALF_LIVES, strict=True):
                window.forget(0.5 ** (self.step_ticks / half_life))
                window.merge(self.step)
            self.estimate = drift.update(self.windows, self.estimate, self.tolerance)
            self._remember(time)
        self.step, self.step_ticks = CovarianceFit(len(self.step.moment)), 0.0

    def _remember(self, time: float) -> None:
        self.history.append((time, self.estimate))
        if len(self.history) > _HISTORY:
            ages = np.log1p(np.abs([time - then for then, _ in self.history]))
            del self.history[1 + int((ages[:-2] - ages[2:]).argmin())]
