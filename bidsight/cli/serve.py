"""`bidsight serve` and `bidsight rollback`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bidsight.cli import options


def serve(
    bundle: options.ServedBundle = None,
    host: Annotated[
        str | None, Option(help="Any but loopback needs a token.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="0 takes a free one.", show_default="8000")] = None,
    workers: Annotated[
        int | None, Option(help="Processes; give each a core.", show_default="1")
    ] = None,
    token: Annotated[
        str | None,
        Option(help="Guards scoring, events and status. Prefer BIDSIGHT_TOKEN: `ps` shows this."),
    ] = None,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    state: options.State = None,
    attribution_window: options.AttributionWindow = None,
    bid_expiry: options.BidExpiry = None,
    learning_memory: options.LearningMemory = None,
    shards: options.Shards = None,
    no_learner: Annotated[
        bool | None, Option("--no-learner", help="Leave learning to `bidsight learn`.")
    ] = None,
    no_debias: options.NoDebias = None,
    max_body: Annotated[
        int | None, Option(metavar="BYTES", help="The largest body.", show_default="8 MiB")
    ] = None,
    max_rows: Annotated[
        int | None, Option(help="The most rows in a request.", show_default="10000")
    ] = None,
    max_queue: Annotated[
        int | None, Option(help="Waiting rows past which a worker says 503.", show_default="20000")
    ] = None,
    read_timeout: Annotated[
        str | None, Option(metavar="TIME", help="For a request to arrive.", show_default="10s")
    ] = None,
    idle_timeout: Annotated[
        str | None, Option(metavar="TIME", help="For a silent connection.", show_default="5m")
    ] = None,
    drain: Annotated[
        int | None,
        Option(metavar="SECONDS", help="How long to serve on after SIGTERM.", show_default="1"),
    ] = None,
) -> None:
    """Score over HTTP, and learn from the outcomes.

    Each option is also a variable: --max-rows is BIDSIGHT_MAX_ROWS.
    """
    given = dict(locals())
    from bidsight_service import supervisor
    from bidsight_service.settings import Settings

    supervisor.serve(Settings.load(**given))


def rollback(bundle: Annotated[Path, Argument(help="The bundle's folder.")]) -> None:
    """Put back the bundle that the last training replaced. Running services follow."""
    from bidsight_models.bundle import roll_back

    version = roll_back(bundle).manifest.version
    typer.echo(f"{bundle} is model {version} again. Run this once more to undo it.")
