"""Choosing rows of a log: those held out, and samples that bound the cost of the smaller fits."""

from dataclasses import replace

import numpy as np

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_training.bidlog import BidLog

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 200_000
MAX_POSITIVES = 250_000
MAX_NEGATIVES = 1_000_000
NEGATIVES_PER_POSITIVE = 30
"""More than this adds under 2% to the precision of any estimate."""
MIN_NEGATIVES = 60_000
_CHUNK = 500_000


def is_timed(log: BidLog) -> bool:
    """Whether the log's timestamps tell its latest rows from the others."""
    return log.time is not None and bool(np.mean(log.time == np.nanmax(log.time)) < 0.5)


def count_ids(log: BidLog) -> Ints:
    """How often the log uses each row of the lookup table."""
    counts = np.zeros(log.encoder.rows, np.int64)
    for start in range(0, len(log), _CHUNK):
        counts += np.bincount(log.ids[start : start + _CHUNK].ravel(), minlength=len(counts))
    return counts


def hold_out(log: BidLog, random: np.random.Generator) -> Bools:
    """Mark the rows that judge the fit: the latest where there are timestamps, else any.

    If most of the latest wins still await their outcome, the latest rows before those judge too.
    Where a value is new in the latest rows, half of its rows stay in, so that it is learned.
    """
    count = min(max(round(HELD_OUT_SHARE * len(log)), 1), MAX_HELD_OUT)
    held = np.zeros(len(log), dtype=bool)
    if log.time is not None and is_timed(log):
        latest, known = _latest(log.time, count), log.outcome >= 0
        if known[latest].mean() < known.mean() / 2:
            settled = np.flatnonzero(log.time <= log.time[known].max())
            more = min(int(HELD_OUT_SHARE * len(settled)), MAX_HELD_OUT)
            latest = np.union1d(latest, settled[_latest(log.time[settled], more)])
        ids = log.ids[latest]
        counts = np.bincount(ids.ravel(), minlength=log.encoder.rows)
        new = (counts >= 10) & (2 * counts > count_ids(log))
        held[latest] = ~new[ids].any(axis=1) | (random.random(len(latest)) < 0.5)
    else:
        held[random.choice(len(log), count, replace=False)] = True
    return held


def _latest(time: Floats, count: int) -> Ints:
    return np.sort(np.argpartition(-time, count)[:count])


def some_rows(rows: Ints | int, most: int, random: np.random.Generator) -> Ints:
    """At most `most` of these rows (or of that many), in order."""
    count = rows if isinstance(rows, int) else len(rows)
    return np.sort(random.choice(rows, min(count, most), replace=False))


def sample_outcomes(log: BidLog, random: np.random.Generator) -> tuple[BidLog, Ints]:
    """The wins with a known outcome, sampled down by class and weighted back up, and their rows."""
    positives, negatives = np.flatnonzero(log.outcome == 1), np.flatnonzero(log.outcome == 0)
    most = np.clip(NEGATIVES_PER_POSITIVE * len(positives), MIN_NEGATIVES, MAX_NEGATIVES)
    kept = some_rows(positives, MAX_POSITIVES, random), some_rows(negatives, int(most), random)
    rows = np.sort(np.concatenate(kept))
    wins = log.take(rows)
    factor = np.where(
        wins.outcome == 1,
        len(positives) / max(len(kept[0]), 1),
        len(negatives) / max(len(kept[1]), 1),
    )
    return replace(wins, weight=wins.weight * factor), rows


def effective_size(weight: Floats) -> float:
    """How many equally weighted rows would give as precise a mean: (Σw)² / Σw²."""
    return float(weight.sum(dtype=np.float64) ** 2 / np.square(weight).sum(dtype=np.float64))
