"""How long the join waits for what. All follows from the attribution window."""

from typing import Self

import msgspec

LATEST_BILLING = 30 * 60.0
"""OpenRTB lets a billing notice come this many seconds after its auction."""


class Waits(msgspec.Struct, frozen=True):
    """Seconds of stream time."""

    window: float
    """From a win until it is learned from, with its outcome or without."""
    expiry: float
    """From a decision until its bid, if it has not won, is a loss."""

    @classmethod
    def of(cls, window: float, expiry: float | None = None) -> Self:
        return cls(window, expiry or min(window, LATEST_BILLING))

    @property
    def grace(self) -> float:
        """For the messages of one auction that were sent together and took different ways."""
        return min(self.window, self.expiry, 10)

    @property
    def patience(self) -> float:
        """From a decision until a bid, win or loss for it is no longer taken."""
        return max(self.expiry, min(60 * self.window, LATEST_BILLING), 120)

    @property
    def horizon(self) -> float:
        """From a decision until nothing more can come of it."""
        return self.patience + self.window

    @property
    def file_span(self) -> float:
        """The time that one file of the joined log covers."""
        return min(max(self.window / 6, 5), 300)
