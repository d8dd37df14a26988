"""Memory over time under traffic, events and model swaps.

python -m benchmarks.soak [--minutes 10] [--rate 1000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import bidsight
from benchmarks import workload
from benchmarks.learning import BATCH, a_third_win, auction_bodies
from bidsight_models.bundle import Bundle
from tests.service.harness import Service, serve
from tests.service.learning.parts import learned, learner_of, redis_of

SWAP_EVERY = 20
WARM_UP = 180
"""Seconds. Under a window of 2 s, the stream has reached its full length after about 130."""


def memory(service: Service) -> dict[str, float]:
    """Resident megabytes."""
    processes = {
        "supervisor": psutil.Process(service.process.pid),
        "worker": service.workers()[0],
        "learner": learner_of(service),
        "Redis": redis_of(service),
    }
    return {name: process.memory_info().rss / 1e6 for name, process in processes.items()}


def soak(minutes: float, rate: int, folder: Path) -> None:
    log, live = a_third_win(100 * BATCH), folder / "live"
    bidsight.train(workload.make_log(50_000, seed=3), folder / "other", auction="second")
    bundles = [Bundle.read(workload.bundle_path()), Bundle.read(folder / "other")]
    bundles[0].write(live)
    samples, sent, wins, swaps = [], 0, 0, 0
    with serve(live, "--attribution-window", "2s") as service:
        start = time.monotonic()
        while (now := time.monotonic() - start) < 60 * minutes:
            part = log.slice(sent % len(log), BATCH)
            ((requests, events),) = auction_bodies(part, str(sent))
            service.client.post("/v1/score", content=requests).raise_for_status()
            service.client.post("/v1/events", content=events).raise_for_status()
            sent, wins = sent + BATCH, wins + part["won"].sum()
            samples.append((now, memory(service)))
            if now > SWAP_EVERY * (swaps + 1):
                swaps += 1
                bundles[swaps % 2].write(live)
            time.sleep(max(start + sent / rate - time.monotonic(), 0))
        total = learned(service)["learned"]["win"]
        restarts = service.log().count("starting")

    print(f"{sent} requests, {swaps} swaps, {total} of {wins} wins learned, {restarts} restarts")
    names = list(samples[0][1])
    times = np.array([time for time, _ in samples])
    sizes = np.array([list(sample.values()) for _, sample in samples])
    # Two swaps to a row, so that each holds both models.
    period = 2 * SWAP_EVERY * (times // (2 * SWAP_EVERY))
    peaks = {int(second): sizes[period == second].max(axis=0) for second in np.unique(period)}
    steady = {second: row for second, row in peaks.items() if second >= WARM_UP}
    rows = {f"peak MB from {second} s": row for second, row in peaks.items()}
    if len(steady) > 2:
        rows["MB a minute after warm-up"] = 60 * np.polyfit([*steady], [*steady.values()], 1)[0]
    print(" " * 26 + "".join(f"{name:>12}" for name in names))
    for label, row in rows.items():
        print(f"{label:26}" + "".join(f"{size:12.1f}" for size in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=int, default=1000, help="requests a second")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(options.minutes, options.rate, Path(folder))


if __name__ == "__main__":
    main()
