"""Bidsight: debiased click, price and bid estimates for real-time bidders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bidsight_models.errors import (
    BidsightError,
    BundleError,
    InputError,
    RequestError,
    TrainingError,
)

if TYPE_CHECKING:
    from bidsight.assessment import backtest, evaluate
    from bidsight.training import train
    from bidsight_models.scorer import Scorer

__all__ = [
    "BidsightError",
    "BundleError",
    "InputError",
    "RequestError",
    "Scorer",
    "TrainingError",
    "backtest",
    "evaluate",
    "train",
]

# Imported on first use: scoring must not load PyTorch, and the command line must start quickly.
_HOMES = {
    "backtest": "bidsight.assessment",
    "evaluate": "bidsight.assessment",
    "Scorer": "bidsight_models.scorer",
    "train": "bidsight.training",
}


def __getattr__(name: str) -> Any:
    if name == "analyze":
        return import_module("bidsight.analyze")
    if name not in _HOMES:
        raise AttributeError(f"module 'bidsight' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
