"""`bidsight simulate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bidsight_models.errors import InputError
from bidsight_models.outputs import make_room

_WRITERS: dict[str, Callable[[Any, Any], None]] = {
    "csv": lambda frame, file: frame.write_csv(file),
    "tsv": lambda frame, file: frame.write_csv(file, separator="\t"),
    "jsonl": lambda frame, file: frame.write_ndjson(file),
    "parquet": lambda frame, file: frame.write_parquet(file),
}


def simulate(
    out: Annotated[Path, Option(metavar="LOG", help="A .csv, .tsv, .jsonl or .parquet file.")],
    rows: Annotated[int, Option(min=1, max=50_000_000, help="How many auctions.")] = 500_000,
    world: Annotated[
        str, Option(help="The kind of market. An unknown name lists them.")
    ] = "informed",
    seed: Annotated[int, Option(min=0, help="The same seed gives the same log.")] = 0,
) -> None:
    """Write a simulated bid log, and beside it the truth that the log hides."""
    import gzip

    from bidsight_training.simulator import WORLDS, Simulator

    if world not in WORLDS:
        choices = "".join(f"\n  {name}: {each.about}" for name, each in WORLDS.items())
        raise InputError(f"There is no world {world!r}. Choose one of:{choices}")
    name, _, kind = out.name.removesuffix(".gz").rpartition(".")
    if kind not in _WRITERS:
        raise InputError(f"--out must end in .{', .'.join(_WRITERS)}, not {out.name!r}.")
    truth = out.with_name(f"{name}.truth{out.name.removeprefix(name)}")
    make_room(out)
    simulator = Simulator(WORLDS[world], seed)
    auctions = simulator.draw(rows)
    for frame, path in ((auctions.log(), out), (auctions.truth(), truth)):
        with gzip.open(path, "wb", 3) if path.suffix == ".gz" else path.open("wb") as file:
            _WRITERS[kind](frame, file)
    won = auctions.wins(auctions.bid)
    print(f"Wrote {rows:,} bids to {out}, of which {won.mean():.0%} won, and the truth to {truth}.")
    print(
        f"The true outcome rate is {auctions.rate.mean():.2%} over all auctions. "
        f"An outcome worth {simulator.value:g} makes the average auction break even."
    )
