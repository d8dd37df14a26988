"""Scoring outside the service, against the bare parts: python -m benchmarks.batch [--rows N]

Bare ONNX Runtime gets rows that are already encoded, on one thread, at its best batch size.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import bidsight
from benchmarks import workload
from bidsight_models.frames import encode_frame
from bidsight_models.graph import Graph

BARE_TYPER = "import typer; app = typer.Typer(); app.command()(lambda: None); app(['--help'])"


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(job: Callable[[], object], repeats: int = 3) -> np.ndarray:
    """The least wall time and the least CPU time of a few runs."""
    runs = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), cpu_seconds()
        job()
        runs.append((time.perf_counter() - wall, cpu_seconds() - cpu))
    return np.min(runs, axis=0)


def in_batches(job: Callable, rows, size: int) -> None:
    for start in range(0, len(rows), size):
        job(rows[start : start + size])


def python(*arguments: object) -> Callable[[], object]:
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def report(name: str, ours: np.ndarray, bare: np.ndarray, rows: int | None = None) -> None:
    scale, unit = (1e3, "ms") if rows is None else (1e6 / rows, "µs a row")
    wall, cpu = ours / bare
    times = f"{ours[0] * scale:.2f} {unit} | {bare[0] * scale:.2f} {unit}"
    print(f"| {name} | {times} | {wall:.1f} | {cpu:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    bundle = workload.bundle_path()
    scorer = bidsight.Scorer(bundle)
    run = Graph(scorer.bundle.graph).run
    log = workload.make_log(rows, seed=1)
    frame = log.select(*workload.FEATURES)
    ids = encode_frame(scorer.encoder, frame)
    print("| Job | Bidsight | Bare | Ratio, wall | Ratio, CPU |\n|---|---|---|---|---|")

    requests = workload.make_requests(10_000)
    for size in (1, 64, 10_000):
        ours = measure(partial(in_batches, scorer.score, requests, size))
        bare = measure(partial(in_batches, run, ids[: len(requests)], size))
        report(f"`Scorer` on dicts, {size:,} at a time", ours, bare, len(requests))

    sizes = (1024, 4096, 65_536)
    bare = np.min([measure(partial(in_batches, run, ids, size), 1) for size in sizes], axis=0)
    report("`Scorer` on a frame", measure(partial(scorer.score, frame), 2), bare, rows)
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "rows.parquet"), Path(folder, "scores.parquet")
        score = python("-m", "bidsight", "score", bundle, source, "--out", out)
        for name, table in (("features", frame), ("a log with bids", log)):
            table.write_parquet(source)
            report(f"`bidsight score` on {name}", measure(score, 2), bare, rows)

    ours, bare = (
        measure(job, 5) for job in (python("-m", "bidsight", "--help"), python("-c", BARE_TYPER))
    )
    report("`bidsight --help`, against bare Typer", ours, bare)


if __name__ == "__main__":
    main()
