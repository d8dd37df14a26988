"""The model's features, and where their values lie in its one lookup table.

Every feature value becomes a row number of that table. Row 0 is padding. Each feature then owns
a block of rows: `MISSING`, `UNSEEN`, `RARE`, and from `FIRST_VALUE` on one row for each frequent
category or each bin of a number.
"""

from typing import Literal

import msgspec

Kind = Literal["category", "number", "list"]

PADDING = 0
MISSING, UNSEEN, RARE, FIRST_VALUE = range(4)


class Feature(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column of the log as the model sees it."""

    name: str
    kind: Kind
    values: tuple[str, ...] = ()
    """Categories with a row of their own, the most frequent first."""
    rare: tuple[str, ...] = ()
    """Categories that the log held too seldom to learn alone. They share the `RARE` row."""
    edges: tuple[float, ...] = ()
    """Bin `i` of a number holds `edges[i - 1] <= value < edges[i]`."""
    centres: tuple[float, ...] = ()
    """A typical value of each bin."""
    whole: bool = False
    """Whether the number held integers alone, which may be codes as well as amounts."""
    slots: int = 1
    """Input columns taken: 1, or the most items that a list may use."""

    @property
    def size(self) -> int:
        """The rows of the table that this feature owns."""
        return FIRST_VALUE + len(self.centres if self.kind == "number" else self.values)
