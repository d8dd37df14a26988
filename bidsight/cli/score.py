"""`bidsight score`."""

from pathlib import Path
from typing import Annotated

import typer

from bidsight.cli import log_options


def score(
    bundle: Annotated[Path, typer.Argument(help="A folder that `bidsight train` wrote.")],
    logs: log_options.Logs,
    out: Annotated[Path, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    value: Annotated[
        float | None, typer.Option(help="What one outcome is worth. Adds the best bid.")
    ] = None,
    auction: log_options.Auction = None,
) -> None:
    """Write the scores of each row of a table, in its order."""
    from bidsight_models.exporting import score_files
    from bidsight_models.scorer import Scorer

    rows, oddities = score_files(Scorer(bundle), logs, out, value, auction)
    for phrase, count in oddities.items():
        typer.echo(f"Note: {count:,} {phrase}", err=True)
    typer.echo(f"Scored {rows:,} rows into {out}")
