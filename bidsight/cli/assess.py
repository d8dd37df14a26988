"""`bidsight evaluate` and `bidsight backtest`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bidsight.cli import log_options
from bidsight.cli.output import print_json, print_table
from bidsight.cli.progress import progress_bar

if TYPE_CHECKING:
    from bidsight_training.assessment.backtest import Backtest
    from bidsight_training.assessment.evaluation import Evaluation

_EVALUATION_REPORT, _BACKTEST_REPORT = "evaluation-report.html", "backtest-report.html"


def evaluate(
    bundle: Annotated[Path, Argument(help="A folder that `bidsight train` wrote.")],
    logs: log_options.Logs,
    predictions: Annotated[
        str | None, Option(metavar="COLUMN", help="Evaluate your own model's rates as well.")
    ] = None,
    json: log_options.Json = False,
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="The HTML page to write.", show_default=_EVALUATION_REPORT),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="A TOML file of column names, if not the training log's."),
    ] = None,
    attribution_window: Annotated[
        str | None, Option(metavar="TIME", help="As for `train`.", show_default="the bundle's")
    ] = None,
) -> None:
    """Measure accuracy on a log's wins, and reweighted to all traffic."""
    from bidsight import assessment
    from bidsight_training.assessment.tables import evaluation_table

    report = report or _default_report(_EVALUATION_REPORT)
    result = assessment.evaluate(
        bundle,
        logs,
        predictions=predictions,
        config=config,
        attribution_window=attribution_window,
        report=report,
    )
    _deliver(result, evaluation_table(result), json, report)


def backtest(
    logs: log_options.Logs,
    json: log_options.Json = False,
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="The HTML page to write.", show_default=_BACKTEST_REPORT),
    ] = None,
    config: log_options.ConfigFile = None,
    seed: log_options.Seed = None,
    auction: log_options.Auction = None,
    currency: log_options.Currency = None,
    attribution_window: log_options.AttributionWindow = None,
    random_bids: log_options.RandomBids = None,
) -> None:
    """Replay lower bids over your own wins, to see whether debiasing helps you."""
    from bidsight import assessment
    from bidsight_training.assessment.tables import backtest_table

    report = report or _default_report(_BACKTEST_REPORT)
    with progress_bar(shown=not json) as progress:
        result = assessment.backtest(
            logs,
            config=config,
            report=report,
            progress=progress,
            seed=seed,
            auction=auction,
            currency=currency,
            attribution_window=attribution_window,
            random_bids=random_bids,
        )
    _deliver(result, backtest_table(result), json, report)


def _default_report(name: str) -> Path | None:
    """A report that nobody asked for must not cost the result."""
    if not (find_spec("matplotlib") and find_spec("jinja2")):
        typer.echo("No report is written, since that needs the `train` extra.", err=True)
    elif not os.access(".", os.W_OK):
        typer.echo("No report is written, since this folder is read-only: see --report.", err=True)
    else:
        return Path(name)
    return None


def _deliver(
    result: "Evaluation | Backtest", table: Sequence[Sequence[str]], json: bool, report: Path | None
) -> None:
    if json:
        print_json(result)
        return
    typer.echo(f"{result.summary}\n")
    if table[1:]:
        print_table(table[0], table[1:])
        typer.echo()
    for note in result.notes:
        typer.echo(note)
    if report:
        typer.echo(f"Wrote the report to {report}.")
