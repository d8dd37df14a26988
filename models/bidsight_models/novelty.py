"""Notices when most traffic has values that the log never had, so that the bundle only guesses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bidsight_models.arrays import Bools, Ints
from bidsight_models.manifest import RARE_LABEL, UNSEEN_LABEL, Segment

_HOLD = 3
"""Strange traffic stays so until the known rows outnumber the others this many times over."""


def unseen_segments(segments: Sequence[Segment]) -> Bools:
    """Which segments hold values that the log never had, nor any like them.

    A feature with a long tail always has new values, and the bundle knows what to expect of them.
    One with no common value is all tail.
    """
    common = {each.feature for each in segments if each.share}
    common -= {each.feature for each in segments if each.label == RARE_LABEL}
    return np.array([s.label == UNSEEN_LABEL and s.feature in common for s in segments], bool)


@dataclass
class Novelty:
    """A CUSUM test, in which each row votes for a turn of the traffic or against it."""

    strange: bool = False
    lead: int = 0
    needed: int = 96
    """It doubles whenever strange traffic ends, so that bursts soon stop counting as turns."""

    def turning(self, unseen: Bools) -> Bools:
        """After which of the next rows a turn is due. `unseen` marks those with such a value."""
        return self._leads(unseen) > self.needed

    def watch(self, unseen: Bools) -> None:
        """Take in the next rows."""
        self.lead = int(self._leads(unseen)[-1])

    def turn(self) -> bool:
        """Go from familiar to strange or back if that is due, and say whether it was."""
        if due := self.lead > self.needed:
            self.needed *= 2 if self.strange else 1
            self.strange, self.lead = not self.strange, 0
        return due

    def _leads(self, unseen: Bools) -> Ints:
        votes = np.where(unseen, -_HOLD, 1) if self.strange else np.where(unseen, 1, -1)
        sums = self.lead + votes.cumsum()
        leads: Ints = sums - np.minimum.accumulate(np.minimum(sums, 0))
        return leads
