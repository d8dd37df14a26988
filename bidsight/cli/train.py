"""`bidsight train`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from bidsight.cli import log_options
from bidsight.cli.progress import progress_bar


def train(
    logs: log_options.Logs,
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder to write.")],
    config: log_options.ConfigFile = None,
    seed: log_options.Seed = None,
    auction: log_options.Auction = None,
    currency: log_options.Currency = None,
    attribution_window: log_options.AttributionWindow = None,
    random_bids: log_options.RandomBids = None,
    complete: Annotated[
        bool | None, Option("--complete", help="The log holds wins alone because none was lost.")
    ] = None,
    robust_by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Weight down the corrupted traffic sources in this column."),
    ] = None,
    device: Annotated[
        str | None, Option(help="Where PyTorch trains, such as cuda.", show_default="cpu")
    ] = None,
) -> None:
    """Train on a bid log, check the model, and write its bundle and report."""
    from bidsight_training.config import make_config

    settings = make_config(
        config,
        seed=seed,
        auction=auction,
        currency=currency,
        attribution_window=attribution_window,
        random_bids=random_bids,
        complete=complete,
        robust_by=robust_by,
        device=device,
    )
    from bidsight_training import job

    say = print if job.is_leader() else lambda _: None
    with progress_bar(shown=job.is_leader()) as report:
        trained = job.train(logs, out, settings, say=say, report=report)
    say(f"\n{trained.summary}\n")
    say(f"Wrote model {trained.manifest.version} to {out}. Its report is {out / 'report.html'}.")
    say(f"Next: bidsight serve {shlex.quote(str(out))}")
