"""`bidsight analyze`: the robust analyses."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bidsight.cli.log_options import Auction, ConfigFile, Json, Logs
from bidsight.cli.output import print_json, print_table

app = typer.Typer(
    help="Answer a bidding team's questions with robust methods.", no_args_is_help=True
)

Files = Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or globs.")]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Draw a picture too: .png, .svg, .pdf or .jpg.")
]
Confidence = Annotated[float, Option(help="The probability with which the answer must hold.")]

_MAX_ROWS = 40


@app.command()
def outliers(
    log: Logs,
    by: Annotated[str, Option(metavar="COLUMN", help="The column of traffic sources.")],
    config: ConfigFile = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Which traffic sources are corrupted, by click fraud or a broken price feed?"""
    from bidsight import analyze
    from bidsight_training.config import read_config

    result = analyze.outliers(log, by=by, config=read_config(config) if config else None)
    if _deliver(result, json, plot):
        return
    flagged = sum(source.finding is not None for source in result.sources)
    shown = result.sources[-max(_MAX_ROWS, flagged) :]
    _table(
        [by, "weight", "wins", "clicks", "click ratio", "price ratio", "finding"],
        [
            (
                s.source or "(missing)",
                f"{s.weight:.3f}",
                s.wins,
                s.clicks,
                s.click_ratio,
                s.price_ratio,
                s.finding or "",
            )
            for s in shown
        ],
        len(result.sources),
    )
    typer.echo(f"{flagged:,} of {len(result.sources):,} sources look corrupted.")


@app.command()
def locate(
    file: Files,
    speed: Annotated[
        float, Option(help="The signal's, in m/s: 2e8 in fibre, 3e8 by radio.", show_default="2e8")
    ] = 2e8,
    delayed: Annotated[float, Option(help="The most measurements that are bad, as a share.")] = 0.3,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Where is a client, from timings to known points of which some are delayed?

    A row holds a point (x and y in metres, or lat and lon) and one of distance, rtt, rtt_ms, tdoa
    and tdoa_ms. A time difference is against a second point (x2 and y2, or lat2 and lon2).
    """
    from bidsight import analyze

    result = analyze.locate(file, speed=speed, delayed=delayed)
    if _deliver(result, json, plot):
        return
    anchors = sorted(result.anchors, key=lambda anchor: anchor.weight)
    rows = [(*_place(at.location), at.measurements, f"{at.weight:.3f}") for at in anchors]
    _table([*result.axes, "measurements", "weight"], rows[:_MAX_ROWS], len(rows))
    robust, plain = (", ".join(_place(at)) for at in (result.position, result.plain_position))
    typer.echo(f"The client is at {robust}, with a misfit of {_spell(result.misfit)}.")
    typer.echo(f"Trusting every measurement would give {plain}.")


@app.command()
def lift(
    file: Files,
    exposure: Annotated[str, Option(metavar="COLUMN", help="The cause, such as spend.")],
    outcome: Annotated[str, Option(metavar="COLUMN", help="The result, such as conversions.")],
    location: Annotated[
        str, Option(metavar="A,B", help="One or two coordinates, or a column of regions.")
    ],
    confidence: Confidence = 0.95,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Did the exposure cause the outcome, or do both just follow geography?"""
    from bidsight import analyze

    result = analyze.lift(
        file, exposure=exposure, outcome=outcome, location=location, confidence=confidence
    )
    if _deliver(result, json, plot):
        return
    largest = sorted(result.local, key=lambda area: -area.rows)[:_MAX_ROWS]
    rows = [(*_place(a.location), a.rows, a.effect) for a in result.local if a in largest]
    _table([*result.axes, "rows", "local effect"], rows, len(result.local))
    effect, low, high, naive = map(
        _spell, (result.effect, result.low, result.high, result.naive_effect)
    )
    typer.echo(f"Average effect: {effect} ({confidence * 100:g}% interval {low} to {high}).")
    typer.echo(f"Ignoring the location would give {naive}.")


@app.command()
def policy(
    file: Files,
    decision: Annotated[str, Option(metavar="COLUMN", help="The strategy that was used.")],
    cost: Annotated[str, Option(metavar="COLUMN", help="What it cost. Lower is better.")],
    propensity: Annotated[
        str, Option(metavar="COLUMN", help="The probability with which it was chosen.")
    ],
    features: Annotated[
        str | None,
        Option(metavar="A,B", help="What is known of a request.", show_default="the other columns"),
    ] = None,
    confidence: Confidence = 0.9,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Which strategy keeps the worst costs lowest for each kind of request?"""
    from bidsight import analyze

    result = analyze.policy(
        file,
        decision=decision,
        cost=cost,
        propensity=propensity,
        features=features,
        confidence=confidence,
    )
    if _deliver(result, json, plot):
        return
    unknown = "not enough data"
    rows = [
        (
            *kind.kind.values(),
            kind.rows,
            kind.decision or unknown,
            *(unknown if limit is None else limit for limit in kind.limits.values()),
        )
        for kind in result.kinds
    ]
    limits = [f"limit of {name}" for name in result.kinds[0].limits]
    _table([*result.features, "rows", f"best {decision}", *limits], rows, len(rows))
    typer.echo(
        f"The best choice costs at most its limit on {confidence * 100:g}% of requests or more."
    )


@app.command()
def contexts(
    bundle: Annotated[Path, Argument(help="The bundle's folder.")],
    log: Logs,
    by: Annotated[str, Option(metavar="COLUMN", help="The contexts, such as exchanges.")],
    value: Annotated[float, Option(help="What one outcome is worth.")],
    auction: Auction = None,
    periods: Annotated[
        int | None,
        Option(help="Independent looks at the mix in the log.", show_default="its days, or 1"),
    ] = None,
    confidence: Confidence = 0.95,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Which single bid multiplier has the least regret when tomorrow's mix is unknown?"""
    from bidsight import analyze

    result = analyze.contexts(
        bundle, log, by=by, value=value, auction=auction, periods=periods, confidence=confidence
    )
    for note in result.notes:
        typer.echo(f"Note: {note}.", err=True)
    if _deliver(result, json, plot):
        return
    rows = [
        (c.context, f"{c.share:.1%}", c.best_multiplier, c.surplus, c.regret)
        for c in result.contexts
    ]
    _table([by, "share", "own best multiplier", "surplus", "regret"], rows, len(rows))
    typer.echo(
        f"Bid {result.multiplier:g} × 1000 × utility × value. At the worst mix, its regret "
        f"for 1,000 auctions is {_spell(result.worst_regret)}."
    )
    typer.echo(
        "The best multiplier for today's mix is "
        f"{result.usual_multiplier:g}, which risks {_spell(result.usual_worst_regret)}."
    )


@app.command()
def inventory(
    file: Files,
    location: Annotated[str, Option(metavar="A,B", help="One or two coordinates.")],
    count: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Each row's impressions.",
            show_default="`count` or `impressions`, or else 1",
        ),
    ] = None,
    confidence: Confidence = 0.9,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """How many impressions will each area bring, in a period as long as the file's?"""
    from bidsight import analyze

    result = analyze.inventory(file, location=location, count=count, confidence=confidence)
    if _deliver(result, json, plot):
        return
    rows = [
        (*_place(area.location), area.observed, area.expected, area.low, area.high)
        for area in result.areas[:_MAX_ROWS]
    ]
    _table([*result.axes, "observed", "expected", "low", "high"], rows, len(result.areas))
    counted = f"the column {result.count_column!r}" if result.count_column else "one for each row"
    typer.echo(f"Low to high is a {confidence * 100:g}% interval. Impressions are {counted}.")
    if result.cell_size:
        typer.echo(f"Each area is a cell of {' by '.join(map(_spell, result.cell_size))}.")


def _deliver(result: object, json: bool, plot: Path | None) -> bool:
    """Do what all the commands share, and say whether that was all."""
    from bidsight import analyze

    if skipped := getattr(result, "skipped_rows", 0):
        typer.echo(
            f"Rows left out for an unknown location or an empty cell: {skipped:,}.", err=True
        )
    if plot is not None:
        analyze.plot(result, plot)
    if json:
        print_json(result)
    return json


def _table(headers: Sequence[str], rows: Sequence[Iterable[object]], total: int) -> None:
    print_table(list(map(_spell, headers)), (map(_spell, row) for row in rows))
    typer.echo(f"({len(rows)} of {total:,} shown; --json has all.)\n" if total > len(rows) else "")


def _place(location: str | list[float]) -> list[str]:
    return [location] if isinstance(location, str) else [f"{axis:.7g}" for axis in location]


def _spell(cell: object) -> str:
    if isinstance(cell, int | float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
    text = "-" if cell is None else str(cell)
    return text if text.isprintable() else repr(text)
