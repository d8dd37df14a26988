"""The guided run: train, bid, and recover from a shift. Every figure is measured as it goes."""

import json
import shlex
import shutil
import sys
import textwrap
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import typer

from bidsight.cli.output import print_table
from bidsight.cli.progress import progress_bar
from bidsight.demo.bidder import Bidder, column
from bidsight.demo.market import SHIFT, open_market, train_model
from bidsight.demo.service import running_service
from bidsight_models.errors import ServiceError
from bidsight_models.scorer import Scorer
from bidsight_training.simulator import Simulator
from bidsight_training.summary import verdict

BATCH = 500
ROUNDS = 8
ROUND_SHARE = 0.01
"""The auctions of one round, as a share of those in the training log."""
_LEARNER_PATIENCE = 60

_wrap = partial(textwrap.fill, width=79, break_long_words=False, break_on_hyphens=False)


def run_tour(bundle: Path, rows: int) -> None:
    """Leave the trained model at `bundle`, and nothing running."""
    market, size = open_market(), int(rows * ROUND_SHARE)
    _heading("1. Train on a bid log")
    _say(
        f"The log holds {rows:,} simulated auctions. Rivals know which users will click and "
        "outbid us for them, so the auctions that we win are not a fair sample."
    )
    _say(verdict(train_model(market, rows, bundle).findings))

    _heading("2. Bid through the service")
    with running_service(bundle) as url, closing(Bidder(url, market.value)) as bidder:
        _say(
            f"The service is at {url}. It scores {ROUNDS * size:,} new second-price auctions, "
            f"and a click is worth ${market.value:.2f}."
        )
        _compare_bidders(market, bidder, size)
        _heading("3. Follow a market that shifts")
        if (learning := bidder.learning())["state"] != "learning":
            _say(f"Skipped. {learning['reason']}")
        else:
            _follow_shift(market, bidder, Scorer(bundle), size)
    _suggest(market, bundle)


def _compare_bidders(market: Simulator, bidder: Bidder, size: int) -> None:
    clicks: dict[str, float] = defaultdict(float)
    profit: dict[str, float] = defaultdict(float)
    with progress_bar() as report:
        for number in range(ROUNDS):
            report("Bidding", number / ROUNDS)
            auctions = market.draw(size)
            results = bidder.score(auctions, BATCH, report=False)
            plain = column(results, "utility_won")
            for name, rate, bids in (
                ("Plain model", plain, 1000 * market.value * plain),
                ("Bidsight", column(results, "utility"), column(results, "best_bid")),
                ("Best possible", auctions.rate, auctions.best_bids(market.value)),
            ):
                clicks[name] += float(rate.sum())
                profit[name] += auctions.profit(bids, market.value)
    print_table(
        ["Bidder", "Clicks predicted", "Error", "Profit", "Of the best"],
        [
            [
                name,
                f"{clicks[name]:,.0f}",
                f"{clicks[name] / clicks['Best possible'] - 1:+.1%}",
                _dollars(profit[name]),
                f"{profit[name] / profit['Best possible']:.1%}",
            ]
            for name in clicks
        ],
    )
    print()
    _say(
        "The plain model learns from wins alone, and bids what it thinks an impression is worth. "
        "The best possible bidder knows the simulator's formulas. Profit counts each impression by "
        "its true chance of a click, so luck plays little part."
    )


def _follow_shift(market: Simulator, bidder: Bidder, frozen: Scorer, size: int) -> None:
    _say(
        f"On {SHIFT.value}s, the odds of a click now fall by {1 - SHIFT.odds:.0%}, and rivals bid "
        f"{SHIFT.price - 1:.0%} more. The bidder reports its wins, losses and clicks, and the "
        "service learns from them through Redis."
    )
    print(f"{'':11}{f' Clicks on {SHIFT.value}s ':─^24}  {' Profit in this round ':─^37}")
    _row("Auctions", "Predicted", "True", "No learning", "Bidsight", "Best")
    for number in range(1, ROUNDS + 1):
        auctions = market.draw(size, SHIFT)
        results = bidder.score(auctions, BATCH, report=True)
        inside = (auctions.features[SHIFT.feature] == SHIFT.value).to_numpy()
        rates = column(results, "utility"), auctions.rate
        bids = (
            frozen.score(auctions.features, market.value)["best_bid"].to_numpy(),
            column(results, "best_bid"),
            auctions.best_bids(market.value),
        )
        _row(
            f"{number * size:,}",
            *(f"{rate[inside].mean():.2%}" for rate in rates),
            *(_dollars(auctions.profit(each, market.value)) for each in bids),
        )
        _await_learner(bidder)
    print()
    _report_corrections(bidder)


def _await_learner(bidder: Bidder) -> None:
    """Let the last wins wait out their attribution window, so each run tells the same story."""
    deadline = time.monotonic() + _LEARNER_PATIENCE
    while (learning := bidder.learning())["pending"]:
        if time.monotonic() > deadline:
            raise ServiceError(f"The learner is stuck: {learning['reason'] or learning['state']}")
        time.sleep(0.1)


def _report_corrections(bidder: Bidder) -> None:
    learning = bidder.learning()
    found = "; ".join(
        f"{' = '.join(filter(None, (each['feature'], each['segment'])))} has "
        f"{each['odds_factor']:.2f} times the odds and {each['price_factor']:.2f} times the price"
        for each in learning["corrections"][:3]
    )
    _say(
        f"Nobody told the service what had changed. From {learning['wins']:,} wins and "
        f"{learning['outcomes']:,} clicks, it estimates that {found or 'nothing has, so far'}. "
        "So as not to overshoot, it holds part of a change back until more clicks confirm it."
    )


def _suggest(market: Simulator, bundle: Path) -> None:
    _heading("Try it yourself")
    _say(f"Open {bundle / 'report.html'} to see what training found.")
    _say("The demo's service has stopped. Start it again, then ask for a bid in a second terminal:")
    print(f"  {shlex.join([*_program(), 'serve', str(bundle)])}\n")
    request = {"value": market.value, "features": market.draw(1).features.row(0, named=True)}
    curl = f"curl http://127.0.0.1:8000/v1/score -d '{json.dumps({'requests': [request]})}'"
    print(_wrap(curl, initial_indent="  ", subsequent_indent="    "))


def _program() -> list[str]:
    """How this user can run `bidsight`, whose virtual environment may not be active."""
    if shutil.which("bidsight"):
        return ["bidsight"]
    return [sys.executable, "-m", "bidsight"] if sys.argv[0].endswith(".py") else sys.argv[:1]


def _dollars(amount: float) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):.2f}"


def _row(auctions: str, *cells: str) -> None:
    print(f"{auctions:>9}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


def _heading(text: str) -> None:
    typer.secho(f"{text}\n", bold=True)


def _say(text: str) -> None:
    typer.echo(f"{_wrap(text)}\n")
