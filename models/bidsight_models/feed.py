"""Guards on a feed of evidence: a fault is not learned as drift, and a flood is sampled."""

from dataclasses import dataclass

import numpy as np

from bidsight_models.arrays import Bools, Floats
from bidsight_models.evidence import Evidence

HALF_LIFE = 64.0
"""Of the recent sums, in ticks."""
LATE_SHARE = 0.2
_FEWEST_LATE = 10


@dataclass
class Feed:
    """Outcomes after wins, or wins among auctions.

    A step of learning ends only on a sign of life, so a silence is never learned while it lasts,
    and the step is dropped if the silence proves too long to be chance.
    """

    patience: float
    """A silence is too long once this many signs of life were expected in it."""
    two_sided: bool = False
    """Whether a run of wins is a silence too, as a run of losses is."""
    last: bool = True
    missed: float = 0.0
    """The signs of life expected since the latest one."""
    spoiled: bool = False
    rows: float = 0.0
    observed: float = 0.0
    expected: float = 0.0
    expected_by_bundle: float = 0.0
    late: float = 0.0

    @property
    def silent(self) -> bool:
        """Whether signs of life have stopped."""
        return self.missed > self.patience

    @property
    def late_share(self) -> float:
        """The share of recent outcomes that came after their window."""
        return self.late / (self.late + self.observed) if self.late else 0.0

    @property
    def tardy(self) -> bool:
        """Whether too many outcomes come after their window."""
        return self.late >= _FEWEST_LATE and self.late_share > LATE_SHARE

    def signs_of_life(self, happened: Bools) -> Bools:
        """Which of the next rows show that the feed works."""
        return happened ^ self._before(happened)

    def watch(self, evidence: Evidence) -> None:
        """Take in the next rows."""
        before = self._before(evidence.happened)
        missed = self.missed + np.abs(before - evidence.chance).cumsum()
        ends = np.concatenate([[0], missed[evidence.happened != before], missed[-1:]])
        gaps = ends[1:] - ends[:-1]
        self.missed, self.last = float(gaps[-1]), bool(evidence.happened[-1])
        self.spoiled |= bool(gaps.max() > self.patience)

        ticks = evidence.ticks.cumsum()
        weights, kept = (
            0.5 ** ((ticks[-1] - ticks) / HALF_LIFE),
            float(0.5 ** (ticks[-1] / HALF_LIFE)),
        )
        self.rows = kept * self.rows + float(weights.sum())
        self.observed = kept * self.observed + float(weights @ evidence.happened)
        self.expected = kept * self.expected + float(weights @ evidence.chance)
        self.expected_by_bundle = kept * self.expected_by_bundle + float(
            weights @ evidence.unshifted
        )
        self.late *= kept

    def note_late(self, count: int) -> None:
        """Count outcomes that came after their window. A flood fades as quickly as a stream."""
        self.late = min(self.late + count, max(self.expected, self.observed, _FEWEST_LATE))

    def close_step(self) -> bool:
        """Whether the rows since the last call can be trusted."""
        spoiled, self.spoiled = self.spoiled, False
        return not (spoiled or self.tardy)

    def merge(self, other: "Feed") -> None:
        """Add another shard's sums, and take the longer silence."""
        if other.missed > self.missed:
            self.missed, self.last = other.missed, other.last
        self.rows += other.rows
        self.observed += other.observed
        self.expected += other.expected
        self.expected_by_bundle += other.expected_by_bundle
        self.late += other.late

    def _before(self, happened: Bools) -> Bools:
        if self.two_sided:
            return np.concatenate([[self.last], happened[:-1]])
        return np.zeros(len(happened), bool)


@dataclass
class Quota:
    """Admits the first `limit` rows of each second."""

    limit: int
    second: float = 0.0
    seen: int = 0

    def admit(self, time: Floats) -> Bools:
        """Which of the next rows are within the quota."""
        seconds = np.append(self.second, np.floor(time))
        places = np.arange(len(time))
        firsts = np.maximum.accumulate(np.where(np.diff(seconds) > 0, places, -self.seen))
        self.second, self.seen = float(seconds[-1]), int(len(time) - firsts[-1])
        admitted: Bools = places - firsts < self.limit
        return admitted
