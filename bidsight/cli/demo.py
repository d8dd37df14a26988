"""`bidsight demo` and its parts."""

import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(subcommand_metavar="[traffic]")


@app.callback(invoke_without_command=True)
def demo(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder for the model.")] = Path(
        "bidsight-demo/model"
    ),
    rows: Annotated[
        int, Option(min=100_000, max=10_000_000, help="Auctions in the training log.")
    ] = 1_000_000,
    train_only: Annotated[bool, Option("--train-only", help="Write the model and stop.")] = False,
) -> None:
    """Train, serve and bid in a simulated market. It needs no data and no network."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if context.invoked_subcommand:
        return
    from bidsight.demo import market, tour

    if train_only:
        trained = market.train_model(market.open_market(), rows, out)
        print(f"Wrote model {trained.manifest.version} to {out}.")
    else:
        tour.run_tour(out, rows)


@app.command()
def traffic(
    url: Annotated[
        str, Argument(help="A service with the demo's model.")
    ] = "http://127.0.0.1:8000",
    rate: Annotated[int, Option(min=1, max=100_000, help="Auctions a second.")] = 1000,
    token: Annotated[
        str | None, Option(envvar="BIDSIGHT_TOKEN", help="The service's token.")
    ] = None,
) -> None:
    """Send bids and events until Ctrl-C. Every five minutes the market shifts, or shifts back."""
    from bidsight.demo.traffic import send_traffic

    send_traffic(url, token, rate)
