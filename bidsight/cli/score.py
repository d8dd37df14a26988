"""`bidsight score`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class AuctionKind(StrEnum):
    first = "first"
    second = "second"


def score(
    bundle: Annotated[Path, typer.Argument(help="A folder that `bidsight train` wrote.")],
    logs: Annotated[
        list[str], typer.Argument(metavar="LOG...", help="Files, folders or globs to score.")
    ],
    out: Annotated[Path, typer.Option(help="The .csv, .tsv or .parquet file to write.")],
    value: Annotated[
        float | None, typer.Option(help="What one outcome is worth. Adds the best bid.")
    ] = None,
    auction: Annotated[
        AuctionKind | None,
        typer.Option(help="For rows that don't say. By default, as in the training log."),
    ] = None,
) -> None:
    """Write the scores of each row of a table, in its order."""
    from bidsight_models.exporting import score_files
    from bidsight_models.scorer import Scorer

    rows, oddities = score_files(Scorer(bundle), logs, out, value, auction and auction.value)
    for phrase, count in oddities.items():
        typer.echo(f"Note: {count:,} {phrase}", err=True)
    typer.echo(f"Scored {rows:,} rows into {out}")
