"""Endless bids and events from the demo's market, to give dashboards something to show."""

import itertools
import time

import typer

from bidsight.demo.bidder import Bidder, Unavailable, column
from bidsight.demo.market import SHIFT, open_market
from bidsight_models.errors import InputError
from bidsight_training.simulator import Auctions

BATCH = 20
SHIFT_SECONDS = 300


def send_traffic(url: str, token: str | None, rate: int) -> None:
    """Bid in `rate` auctions a second until interrupted, waiting for a service that is away."""
    market = open_market()
    bidder = Bidder(url, market.value, token)
    said = None
    for second in itertools.count():
        started = time.monotonic()
        shift = SHIFT if second // SHIFT_SECONDS % 2 else None
        news = f"Bidding in a market that {'has shifted' if shift else 'is as in training'}."
        try:
            if news != said:
                _check_model(bidder, market.draw(BATCH))
            bidder.score(market.draw(rate, shift), BATCH, report=True)
        except Unavailable as error:
            news = f"Waiting. {error}"
        if news != said:
            typer.echo(said := news, err=True)
        time.sleep(max(0, started + 1 - time.monotonic()))


def _check_model(bidder: Bidder, auctions: Auctions) -> None:
    if column(bidder.score(auctions, BATCH, report=False), "unknown_features").all():
        raise InputError(
            "This service's model is not from the demo's market, and made-up events would spoil "
            "what it has learned. Serve the bundle that `bidsight demo --train-only` writes."
        )
