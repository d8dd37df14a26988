"""The demo's market, and its model. It is the one that `bidsight simulate` writes by default."""

from pathlib import Path
from typing import TYPE_CHECKING

from bidsight.cli.progress import progress_bar
from bidsight_training.simulator import WORLDS, Shift, Simulator

if TYPE_CHECKING:
    from bidsight_training.job import TrainedBundle

SHIFT = Shift(feature="device", value="phone", odds=0.4, price=1.2)


def open_market() -> Simulator:
    """The same market every time."""
    return Simulator(WORLDS["informed"], seed=0)


def train_model(market: Simulator, rows: int, out: Path) -> "TrainedBundle":
    """Train on a log of that many auctions. Nothing else in the demo needs PyTorch."""
    with progress_bar() as report:
        report("Simulating the log", 0)
        from bidsight_training import job
        from bidsight_training.config import Config

        return job.train(market.draw(rows).log(), out, Config(), report=report)
