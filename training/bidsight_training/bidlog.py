"""A checked and encoded bid log: the arrays that training, evaluation and backtests work on."""

from dataclasses import dataclass, field, replace

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.encoder import Encoder
from bidsight_models.schema import Auction
from bidsight_training.intake.ticks import Ticks


@dataclass(frozen=True)
class LogFacts:
    """What was decided while the log was read."""

    columns: dict[str, str] = field(default_factory=dict)
    """The column that plays each role."""
    auction: Auction | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """Columns that are not features, each with the reason."""
    oddities: dict[str, int] = field(default_factory=dict)
    """Rows of each odd kind, by a phrase that says what they are and how they were treated."""
    doubts: tuple[str, ...] = ()
    """What looks like a mistake in the log, but may be right."""
    ticks: Ticks | None = None

    @property
    def tie_edge(self) -> float:
        """A bid beats rivals up to its amount plus this."""
        return self.ticks.edge if self.ticks else 0.0


@dataclass(frozen=True)
class BidLog:
    """One entry for each bid, in the log's order. The arrays may be mapped from disk."""

    encoder: Encoder
    facts: LogFacts
    ids: Ints
    """The encoded features, `[rows, encoder.slots]`."""
    bid: Floats
    won: Bools
    price: Floats
    """The market price, or NaN where it was not seen. A first-price payment is not one."""
    outcome: Floats
    """0 or 1, or NaN on a loss and on a win whose attribution window was still open."""
    floor: Floats
    weight: Floats
    time: Floats | None = None
    """Unix seconds."""
    extra: dict[str, Floats | Ints] = field(default_factory=dict)
    """Further columns that the caller asked for."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each column of codes in `extra`, what each code stands for. A missing value is ""."""

    def __len__(self) -> int:
        return len(self.bid)

    def take(self, rows: Ints | Bools | slice) -> BidLog:
        """The log of these rows alone."""
        return replace(
            self,
            ids=self.ids[rows],
            bid=self.bid[rows],
            won=self.won[rows],
            price=self.price[rows],
            outcome=self.outcome[rows],
            floor=self.floor[rows],
            weight=self.weight[rows],
            time=None if self.time is None else self.time[rows],
            extra={name: column[rows] for name, column in self.extra.items()},
        )
