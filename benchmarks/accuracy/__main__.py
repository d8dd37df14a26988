"""Accuracy against the peers, as Markdown tables: python -m benchmarks.accuracy"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.accuracy import real, simulated, statistics
from benchmarks.accuracy.tables import average
from bidsight_training.worlds import WORLDS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="the first seed")
    add("--seeds", type=int, default=3, help="runs of each simulated world")
    add("--perturb", action="store_true", help="move each world's settings by up to 15%%")
    add("--worlds", nargs="+", choices=WORLDS, default=[*simulated.EIGHT, "random-wins"])
    add("--rows", type=int, default=1_000_000, help="auctions in each simulated log")
    add("--only", choices=["simulated", "real"])
    add("--data", type=Path, help=f"the folder of iPinYou's {' and '.join(real.FILES)}")
    add("--jobs", type=int, default=2, help="processes, each on one thread")
    options = parser.parse_args()
    if options.only != "simulated":
        if options.data and all((options.data / name).is_file() for name in real.FILES):
            return options
        if options.data or options.only:
            parser.error(f"--data must be a folder with {' and '.join(real.FILES)}")
        print("Without --data, the iPinYou replays are left out.", file=sys.stderr)
        options.only = "simulated"
    return options


def main() -> None:
    options = parse()
    seeds = range(options.seed, options.seed + options.seeds)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ[name] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        worlds = {
            name: [
                pool.submit(simulated.run, name, s, options.rows, options.perturb) for s in seeds
            ]
            for name in (options.worlds if options.only != "real" else ())
        }
        toys = [pool.submit(statistics.run_on_toy, s) for s in seeds if "informed" in worlds]
        files = {
            name: [
                pool.submit(real.run, options.data / name, options.seed, index)
                for index in range(real.REPLAYS)
            ]
            for name in (real.FILES if options.only != "simulated" else ())
        }
        if worlds:
            simulated.print_results(collect(worlds))
        if toys:
            statistics.print_on_toy(collect({"tilts": toys})["tilts"])
        if files:
            real.print_results(collect(files))


def collect(groups: dict) -> dict[str, dict]:
    results = {}
    for name, runs in groups.items():
        results[name] = average([run.result() for run in runs])
        print(f"Finished: {name}", file=sys.stderr)
    return results


if __name__ == "__main__":
    main()
