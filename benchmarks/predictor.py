"""The predictor's learning speed beside River and Vowpal Wabbit: python -m benchmarks.predictor

Every library gets 64 columns, already in its own format, and has fresh coefficients after each
batch of 2,000 rows. The figures are rows for each second of CPU, on one thread.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from river import linear_model
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits
from vowpalwabbit import Workspace

from bidsight_models.arrays import Floats
from bidsight_models.predictor import CovarianceFit

COLUMNS, BATCH = 64, 2000
LEVELS = (3, 8, 20, 32)
Job = Callable[[], None]


def dense(rng: np.random.Generator) -> Floats:
    return rng.normal(size=(BATCH, COLUMNS)) / 8


def one_hot(rng: np.random.Generator) -> Floats:
    blocks = [np.eye(levels)[rng.integers(levels, size=BATCH)] for levels in LEVELS]
    return np.column_stack([np.ones(BATCH), *blocks])


def as_dicts(rows: Floats) -> list[dict[int, float]]:
    return [{k: value for k, value in enumerate(row) if value} for row in rows.tolist()]


def bidsight(encode: Callable[[Floats], Any], batches: list[tuple[Floats, Floats]]) -> Job:
    fit = CovarianceFit(COLUMNS)
    batches = [(encode(rows), targets) for rows, targets in batches]

    def job() -> None:
        for rows, targets in batches:
            fit.forget(0.99)
            fit.add(rows, targets)
            fit.solve()

    return job


def river(batches: list[tuple[Floats, Floats]]) -> Job:
    model = linear_model.LinearRegression()
    pairs = [pair for x, y in batches for pair in zip(as_dicts(x), y.tolist(), strict=True)]

    def job() -> None:
        for row, target in pairs:
            model.learn_one(row, target)

    return job


def river_batched(batches: list[tuple[Floats, Floats]]) -> Job:
    model = linear_model.LinearRegression()
    frames = [(pd.DataFrame(rows), pd.Series(targets)) for rows, targets in batches]

    def job() -> None:
        for rows, targets in frames:
            model.learn_many(rows, targets)

    return job


def vowpal_wabbit(batches: list[tuple[Floats, Floats]]) -> Job:
    model = Workspace("--quiet")
    examples = [
        model.example(f"{target} | " + " ".join(f"{k}:{value}" for k, value in row.items()))
        for rows, targets in batches
        for row, target in zip(as_dicts(rows), targets, strict=True)
    ]

    def job() -> None:
        for example in examples:
            model.learn(example)

    return job


METHODS = {
    "Bidsight, float32 rows (as Vowpal Wabbit's)": partial(bidsight, np.float32),
    "Bidsight, float64 rows": partial(bidsight, np.float64),
    "Bidsight, sparse rows (as River's and Vowpal Wabbit's)": partial(bidsight, csr_array),
    "River, learn_one": river,
    "Vowpal Wabbit": vowpal_wabbit,
    "River, learn_many (one gradient step a batch)": river_batched,
}


def cpu_seconds(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=10)
    count, rng = parser.parse_args().batches, np.random.default_rng(0)
    theta = rng.normal(size=COLUMNS) * (rng.random(COLUMNS) < 0.2)
    for draw in (dense, one_hot):
        batches = [(x := draw(rng), x @ theta + rng.normal(size=BATCH)) for _ in range(count)]
        jobs = [prepare(batches) for prepare in METHODS.values()]
        with threadpool_limits(1):
            seconds = np.median([[cpu_seconds(job) for job in jobs] for _ in range(7)], axis=0)
        print(f"\n{draw.__name__ + ' columns':56}{'rows a second':>14}{'time':>8}")
        for name, taken in zip(METHODS, seconds, strict=True):
            print(f"{name:56}{count * BATCH / taken:14,.0f}{taken / seconds[0]:7.1f}×")


if __name__ == "__main__":
    main()
