"""Evaluation and backtests from Python. Each returns what its command prints with `--json`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bidsight_models.bundle import GRAPH, MANIFEST, Bundle
from bidsight_models.errors import InputError
from bidsight_models.outputs import make_room
from bidsight_models.scorer import Scorer
from bidsight_models.tables import Sources
from bidsight_training.assessment.evaluation import Evaluation, evaluate_log, load_for
from bidsight_training.config import make_config

if TYPE_CHECKING:
    from bidsight_training.assessment.backtest import Backtest

File = str | os.PathLike[str]


def evaluate(
    bundle: Bundle | File,
    log: Sources,
    *,
    predictions: str | None = None,
    config: File | None = None,
    attribution_window: str | None = None,
    report: File | None = None,
) -> Evaluation:
    """Log-loss, AUC and calibration on a log's wins, and reweighted to all traffic.

    `predictions` names a column of your own model's rates, to evaluate beside the bundle's. The log
    is read as the training log was, but for the `[columns]` of the TOML file `config` and the
    `attribution_window`. Only the HTML `report` needs the `train` extra.
    """
    page = _check_report(report)
    scorer = Scorer(bundle)
    rows = load_for(scorer, log, make_config(config).columns, attribution_window, predictions)
    evaluation = evaluate_log(scorer, rows)
    if page:
        from bidsight_training.report.pages import evaluation_page

        page.write_bytes(evaluation_page(scorer, rows, evaluation))
    return evaluation


def backtest(
    log: Sources,
    *,
    config: File | None = None,
    report: File | None = None,
    progress: Callable[[str, float], None] = lambda *_: None,
    **settings: Any,
) -> "Backtest":
    """Replay lower bids over a log's wins, and rank the methods on the outcomes that this hides.

    `config` and `settings` are those of `train`. `progress` is told each step, and how far the
    whole has come. It needs the `train` extra.
    """
    page, chosen = _check_report(report), make_config(config, **settings)
    from bidsight_training.assessment.backtest import run_backtest
    from bidsight_training.job import read_log
    from bidsight_training.report.pages import backtest_page

    progress("Reading the log", 0)
    result, trial = run_backtest(read_log(log, chosen), chosen, progress)
    if page:
        page.write_bytes(backtest_page(result, trial))
    return result


def _check_report(report: File | None) -> Path | None:
    """Refuse a place that can't or shouldn't take the report, before any long work."""
    if report is None:
        return None
    path = Path(report)
    folder = path.resolve().parent
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report must be a file that ends in .html, not {path}.")
    if (folder / MANIFEST).exists() and (folder / GRAPH).exists():
        raise InputError(f"{folder} is a bundle, with its own report. Choose another --report.")
    make_room(path)
    return path
