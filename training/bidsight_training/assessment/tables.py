"""Results as rows of text, the header first, for the terminal and the report alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bidsight_training.assessment.evaluation import Evaluation
from bidsight_training.assessment.metrics import Estimate

if TYPE_CHECKING:
    from bidsight_training.assessment.backtest import Backtest

Table = Sequence[Sequence[str]]


def evaluation_table(evaluation: Evaluation) -> Table:
    """Each model's accuracy on the wins, and on all traffic."""
    populations = {"Wins": evaluation.on_wins, "All traffic": evaluation.all_traffic or {}}
    header = ("Auctions", "Model", "Log-loss", "AUC", "Predicted", "Observed", "Ratio (95%)")
    return [header] + [
        (
            population,
            name,
            f"{each.log_loss:#.5g}",
            _auc(each.auc),
            f"{each.predicted_rate:.3%}",
            f"{each.observed_rate:.3%}",
            interval(each.calibration),
        )
        for population, models in populations.items()
        for name, each in models.items()
    ]


def backtest_table(backtest: "Backtest") -> Table:
    """The methods from best to worst."""
    header = ("Method", "Log-loss", "Log-loss saved (95%)", "Predicted / true (95%)", "AUC")
    return [header] + [
        (
            method.name,
            f"{method.log_loss:#.5g}",
            interval(method.gain, "z.2%") if method.gain.value > -1 else "far worse",
            interval(method.calibration),
            _auc(method.auc),
        )
        for method in backtest.methods
    ]


def interval(estimate: Estimate | None, form: str = ".2f") -> str:
    """As in "0.97 (0.91 to 1.04)"."""
    if estimate is None:
        return "-"
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"


def _auc(auc: float | None) -> str:
    return "-" if auc is None else f"{auc:.4f}"
