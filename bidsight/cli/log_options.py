"""Options of the commands that read a bid log. None means not given."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Logs = Annotated[
    list[str],
    Argument(metavar="LOG...", help="CSV, TSV, Parquet or JSON Lines: files, folders or globs."),
]
ConfigFile = Annotated[
    Path | None, Option(metavar="FILE", help="A TOML file of column names, kinds and settings.")
]
Seed = Annotated[int | None, Option(help="The same seed gives the same result.", show_default="0")]
Auction = Annotated[
    Literal["first", "second"] | None, Option(help="The kind of auction, for rows that don't say.")
]
Currency = Annotated[str | None, Option(help="Of the bids and prices.", show_default="USD")]
AttributionWindow = Annotated[
    str | None,
    Option(metavar="TIME", help="How long after a win its outcome may come.", show_default="30m"),
]
RandomBids = Annotated[
    bool | None,
    Option("--random-bids", help="For the same features, the bids varied only at random."),
]
Json = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
