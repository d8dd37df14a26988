"""Options that `serve` and `learn` share. None means not given: `Settings` holds the defaults."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ServedBundle = Annotated[
    Path | None, Argument(help="The bundle's folder. A new bundle there is picked up.")
]
Redis = Annotated[
    str | None, Option(metavar="URL", help="A Redis server: redis://, rediss:// or unix://.")
]
Namespace = Annotated[
    str | None,
    Option(metavar="NAME", help="Keeps two models on one Redis apart.", show_default="bidsight"),
]
State = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="For the private Redis and the joined log.",
        show_default="bidsight-state",
    ),
]
AttributionWindow = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="How long after a win its outcome may come, such as 30m.",
        show_default="the bundle's",
    ),
]
NoDebias = Annotated[
    bool | None, Option("--no-debias", help="Use the plain model trained on wins.")
]
Shards = Annotated[
    int | None,
    Option(help="Streams that ids are spread over; the same everywhere.", show_default="1"),
]
BidExpiry = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="How long after its decision a bid with no win is a loss.",
        show_default="the window, up to 30m",
    ),
]
LearningMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="For each shard's recent decisions and events, in Redis and the learner.",
        show_default="2GiB",
    ),
]
