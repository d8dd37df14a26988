"""Follows one correction's coefficients through a stream of evidence.

Time is counted in ticks of evidence, not in seconds, and coefficients move in steps whose ends
depend on the rows alone. So neither the pace of the stream nor its batches change the result.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg.lapack import dposv

from bidsight_models import drift
from bidsight_models.arrays import Floats, Ints
from bidsight_models.corrections import BOUND
from bidsight_models.evidence import Evidence
from bidsight_models.feed import Feed
from bidsight_models.predictor import CovarianceFit

HALF_LIVES = (40.0, 400.0, 4000.0)
"""In ticks. The longest window gives the coefficients, and the others tell when it is stale."""
STEP = 6.0
_ROWS_AT_ONCE = 512
_HISTORY = 32
_JUMP_VARIANCE = 1.0
_RESTLESSNESS = 0.02


@dataclass
class Tracker:
    """Coefficient 0 applies to every row, and coefficient k to the rows of segment k."""

    error: Floats
    """How far the bundle itself may be off in each column, as a standard deviation."""
    feed: Feed
    coefficients: Floats
    windows: list[CovarianceFit]
    step: CovarianceFit
    """The rows since the coefficients last moved."""
    step_ticks: float = 0.0
    history: list[tuple[float, Floats]] = field(default_factory=list)
    """Some past coefficients with their times, the further back the fewer."""

    @classmethod
    def start(cls, error: Floats, feed: Feed) -> "Tracker":
        """A tracker without evidence."""
        step, *windows = (CovarianceFit(len(error)) for _ in range(len(HALF_LIVES) + 1))
        return cls(error, feed, np.zeros(len(error)), windows, step)

    @classmethod
    def merged(cls, shards: Sequence["Tracker"]) -> "Tracker":
        """The tracker of all shards' statistics added up."""
        whole = deepcopy(shards[0])
        for shard in shards[1:]:
            for window, theirs in zip(whole.windows, shard.windows, strict=True):
                window.merge(theirs)
            whole.feed.merge(shard.feed)
        whole.coefficients = np.mean([shard.coefficients for shard in shards], axis=0)
        whole._solve()
        return whole

    def shifts(self, columns: Ints) -> Floats:
        """The shift of each row. `columns` lists the row's segments, padded with 0."""
        own: Floats = np.where(columns, self.coefficients[columns], 0).sum(axis=1)
        return np.clip(own + self.coefficients[0], -BOUND, BOUND)

    def learn(
        self, columns: Ints, time: Floats, judge: Callable[[slice, Floats], Evidence]
    ) -> Floats:
        """Learn from rows in order, and return the shift that each had when its turn came.

        `judge` gives the evidence of some rows at given shifts. These are the learner's own: the
        ones that were served may be long out of date, and learning from them would overshoot.
        """
        shifts = np.zeros(len(columns))
        start = 0
        while start < len(columns):
            rows = slice(start, start + _ROWS_AT_ONCE)
            shifts[rows] = self.shifts(columns[rows])
            evidence = judge(rows, shifts[rows])
            due = self.step_ticks + evidence.ticks.cumsum() >= STEP
            (ends,) = (due & self.feed.signs_of_life(evidence.happened)).nonzero()
            count = int(ends[0]) + 1 if ends.size else len(due)
            rows = slice(start, start + count)
            self._add(columns[rows], shifts[rows], Evidence(*(part[:count] for part in evidence)))
            start += count
            if ends.size:
                self._close_step(float(time[start - 1]))
        return shifts

    def undo_falls(self, since: float) -> None:
        """Take back what the coefficients have fallen after that time, and the evidence for it."""
        earlier = [coefficients for time, coefficients in self.history if time < since]
        restored = np.maximum(self.coefficients, earlier[-1] if earlier else 0.0)
        for window in self.windows:
            window.moment = window.gram @ restored
        self.coefficients = restored
        self.history = [*self.history[: len(earlier)], (since, restored)]

    def _solve(self) -> None:
        """Move the coefficients to where the evidence puts them."""
        memory = self.windows[-1]
        limits = drift.thresholds(len(self.error))
        restless = np.full(len(limits), _RESTLESSNESS)
        _, settled, _ = dposv(memory.gram + drift.PRIOR * np.eye(len(limits)), memory.moment)
        for place, recent in enumerate(self.windows[:-1]):
            noise = recent.weight_square / (recent.weight or 1) or 1.0
            slope = (recent.moment - recent.gram @ settled) / noise
            jumped, variance = drift.find(recent.gram / noise, slope, limits, restless)
            if variance or jumped.any():
                variances = np.where(jumped, _JUMP_VARIANCE, variance)
                for longer in self.windows[place + 1 :]:
                    drift.loosen(longer, recent, variances)
                break
        self.coefficients = drift.estimate(memory, self.coefficients, self.error)

    def _add(self, columns: Ints, shifts: Floats, evidence: Evidence) -> None:
        design = np.zeros((len(columns), len(self.coefficients)))
        np.put_along_axis(design, columns, 1.0, axis=1)
        design[:, 0] = 1.0
        targets = shifts + evidence.slope / evidence.information
        self.step.add(design, targets, precision=evidence.information)
        self.step_ticks += float(evidence.ticks.sum())
        self.feed.watch(evidence)

    def _close_step(self, time: float) -> None:
        if self.feed.close_step():
            for window, half_life in zip(self.windows, HALF_LIVES, strict=True):
                window.forget(0.5 ** (self.step_ticks / half_life))
                window.merge(self.step)
            self._solve()
            self._remember(time)
        self.step, self.step_ticks = CovarianceFit(len(self.coefficients)), 0.0

    def _remember(self, time: float) -> None:
        self.history.append((time, self.coefficients))
        if len(self.history) > _HISTORY:
            ages = np.log1p(np.abs([time - then for then, _ in self.history]))
            del self.history[1 + int((ages[:-2] - ages[2:]).argmin())]
