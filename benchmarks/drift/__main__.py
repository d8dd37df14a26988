"""How well the online correction follows drift, beside no correction, River and Vowpal Wabbit.

Each peer runs at its default, and at the setting that did best on a seed that is not reported.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.drift import shifts
from benchmarks.drift.cases import Case, campaigns, mobile, simulated
from benchmarks.drift.learners import PEERS, Bidsight, Maker, Uncorrected

TUNING_SEED = 0


def compare(title: str, cases: Callable[[int], dict[str, Case]], seeds: range) -> Table:
    """Tune the peers on one seed, then run every method on these."""
    cases = cache(cases)

    def losses(make: Maker, seed: int) -> list[float]:
        return [case.loss(make) for case in cases(seed).values()]

    methods: dict[str, Maker] = {"No correction": Uncorrected}
    for peer, settings in PEERS.items():
        best = min(settings.items(), key=lambda item: sum(losses(item[1], TUNING_SEED)))
        methods |= {f"{peer}, default": settings["default"], f"{peer}, tuned ({best[0]})": best[1]}
    methods["Bidsight"] = Bidsight

    table = Table("Method", *cases(TUNING_SEED), "Mean ± its error", title=title)
    for name, make in methods.items():
        runs = 1e6 * np.array([losses(make, seed) for seed in seeds])
        error = runs.mean(axis=1).std(ddof=1) / np.sqrt(len(seeds))
        cells = [f"{loss:.0f}" for loss in runs.mean(axis=0)]
        table.add_row(name, *cells, f"{runs.mean():.0f} ± {error:.0f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wins", type=int, default=100_000, help="in each simulated stream")
    parser.add_argument("--seeds", type=int, default=3, help="to report; at least 2")
    parser.add_argument("--first-seed", type=int, default=TUNING_SEED + 1)
    parser.add_argument("--longer", type=int, default=1, help="times the wins after each shift")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--mobile", type=Path, help="run on iPinYou's mobile.csv.gz instead")
    instead.add_argument("--campaigns", type=Path, help="run on iPinYou's campaigns.csv.gz instead")
    instead.add_argument("--shifts", action="store_true", help="follow threefold shifts instead")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    if options.shifts:
        table = shifts.summary(seeds, options.longer)
    elif path := options.mobile or options.campaigns:
        cases = partial(mobile if options.mobile else campaigns, path)
        table = compare("Log-loss, 1e-6 nats a win", cases, seeds)
    else:
        table = compare("Regret, 1e-6 nats a win", partial(simulated, options.wins), seeds)
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
