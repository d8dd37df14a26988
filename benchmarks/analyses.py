"""The analyses' coverage, robustness and speed: python -m benchmarks.analyses [--quick]"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import bidsight
from bidsight import analyze
from bidsight_training.simulator import Simulator
from tests.training.robust import worlds

ROWS = 100_000
LIFT = {"exposure": "spend", "outcome": "sales"}
POLICY = {"decision": "strategy", "cost": "cost", "propensity": "propensity"}


def shops(rng, rows, **settings):
    spend, sales, points = worlds.confounded(rng, rows, 0.5, **settings)
    return pl.DataFrame(points, ["a", "b"][: points.shape[1]]).with_columns(
        spend=spend, sales=sales
    )


def lift_covers(rng, rows, **settings):
    frame = shops(rng, rows, **settings)
    lift = analyze.lift(frame, location=frame.columns[:-2], **LIFT)
    return lift.low <= 0.5 <= lift.high


def policy_covers(rng, rows):
    policy = analyze.policy(worlds.treatments(rng, rows), **POLICY)
    *_, cost, limit = worlds.policy_costs(rng, policy, 5000)
    return (cost <= limit)[~np.isnan(limit)].mean()


def inventory_covers(rng, areas, **settings):
    points = rng.random((areas, 2))
    frame = pl.DataFrame(points, ["a", "b"])
    counts = worlds.area_counts(rng, points, **settings)
    forecast = analyze.inventory(frame.with_columns(count=counts), location="a,b").areas
    later = worlds.area_counts(rng, np.array([area.location for area in forecast]), **settings)
    return np.mean([area.low <= n <= area.high for area, n in zip(forecast, later, strict=True)])


def coverage(runs):
    cases = [
        ("`lift`, 400 rows on a line", 95, runs, lambda rng: lift_covers(rng, 400)),
        (
            "`lift`, 1,000 rows on a map, uneven effect",
            95,
            runs,
            lambda rng: lift_covers(rng, 1000, axes=2, slope=0.1),
        ),
        ("`policy`, 400 rows", 90, runs // 5, lambda rng: policy_covers(rng, 400)),
        ("`policy`, 10,000 rows", 90, runs // 5, lambda rng: policy_covers(rng, 10_000)),
        ("`inventory`, 200 areas, Poisson", 90, runs // 20, lambda rng: inventory_covers(rng, 200)),
        (
            "`inventory`, 200 areas, overdispersed",
            90,
            runs // 20,
            lambda rng: inventory_covers(rng, 200, dispersed=True),
        ),
    ]
    print("| Case | Runs | Stated | Covered |\n|---|---|---|---|")
    for name, stated, count, covers in cases:
        share = np.mean([covers(np.random.default_rng([7, run])) for run in range(count)])
        print(f"| {name} | {count:,} | {stated}% | {share:.1%} |", flush=True)


def mean_utility(log, features, **settings):
    try:
        bundle = bidsight.train(log, **settings)
    except bidsight.TrainingError:
        return np.nan
    return bidsight.Scorer(bundle).score(features)["utility"].mean()


def fraud(seeds):
    print("\n| Seed | Ranked last | Fraud | Fraud, `--robust-by` | Clean, `--robust-by` |")
    print("|---|---|---|---|---|")
    for seed in seeds:
        rng = np.random.default_rng(seed)
        log, features = worlds.publisher_logs(seed, 2 * ROWS)
        frauds = [f"p-{index}" for index in rng.permutation(100)[:5]]
        dirty = worlds.with_fraud(rng, log, frauds, 0.15)
        last = sum(s.source in frauds for s in analyze.outliers(dirty, by="publisher").sources[-5:])
        clean = mean_utility(log, features)
        changes = [
            f"{mean_utility(data, features, robust_by=column) / clean - 1:+.1%}"
            for data, column in ((dirty, None), (dirty, "publisher"), (log, "publisher"))
        ]
        print(f"| {seed} | {last} of 5 | {' | '.join(changes)} |", flush=True)


def speed(folder):
    rng = np.random.default_rng(0)
    timings = worlds.timings(rng, ROWS // 4)
    files = {
        "bids": Simulator().draw(ROWS).log(),
        "pings": pl.DataFrame(timings["anchors"], ["x", "y"]).with_columns(
            distance=np.abs(timings["distances"])
        ),
        "shops": shops(rng, ROWS, axes=2),
        "trials": worlds.treatments(rng, ROWS),
        "seen": pl.DataFrame(rng.normal(size=(ROWS, 2)), ["a", "b"]),
    }
    for name, frame in files.items():
        frame.write_csv(folder / f"{name}.csv")
    bidsight.train(files["bids"], folder / "model")
    print(f"\n| Command, on {ROWS:,} rows of CSV | CPU time |\n|---|---|")
    for command in (
        "outliers bids.csv --by publisher",
        "locate pings.csv",
        "lift shops.csv --exposure spend --outcome sales --location a,b",
        "policy trials.csv --decision strategy --cost cost --propensity propensity",
        "contexts model bids.csv --by exchange --value 0.15",
        "inventory seen.csv --location a,b",
    ):
        words = [sys.executable, "-m", "bidsight", "analyze", *command.split()]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"| `{command.split()[0]}` | {seconds:.1f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the runs, and one seed")
    quick = parser.parse_args().quick
    coverage(100 if quick else 1000)
    fraud([21] if quick else [21, 22, 23])
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder))


if __name__ == "__main__":
    main()
