"""Picks the slices of traffic that online learning may correct on their own."""

from collections.abc import Iterator

import numpy as np

from bidsight_models.arrays import Floats
from bidsight_models.features import FIRST_VALUE, MISSING, RARE, UNSEEN, Feature
from bidsight_models.manifest import RARE_LABEL, UNSEEN_LABEL, Segment
from bidsight_training.bidlog import BidLog

MIN_SHARE = 0.01
MAX_SEGMENTS = 255
_SAMPLE_ROWS = 200_000
_RANGE_SHARE = 0.12
_CODE_SHARE = 0.025
"""A bin of whole numbers with this share may be a code, such as an hour, so it stands alone."""


def choose_segments(log: BidLog) -> tuple[Segment, ...]:
    """The largest categories, list items and ranges of numbers, in table order. None overlap."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(len(log), min(len(log), _SAMPLE_ROWS), replace=False))
    encoder, weight = log.encoder, log.weight[rows] / log.weight[rows].sum()
    shares = np.bincount(log.ids[rows].ravel(), weight.repeat(encoder.slots), encoder.rows)
    found, unseen = [], []
    for feature, offset in zip(encoder.features, map(int, encoder.offsets), strict=True):
        own = shares[offset : offset + feature.size].astype(float)
        for label, start, stop in _candidates(feature, own):
            share = round(float(own[start:stop].sum()), 4)
            if MIN_SHARE <= share <= 1 - MIN_SHARE:
                found.append(Segment(feature.name, label, offset + start, offset + stop, share))
        if feature.kind == "category":  # Absent from the log, but a new publisher can be large.
            row = offset + UNSEEN
            unseen.append(Segment(feature.name, UNSEEN_LABEL, row, row + 1, 0.0))
    largest = sorted(found + unseen, key=lambda segment: -segment.share)[:MAX_SEGMENTS]
    return tuple(sorted(largest, key=lambda segment: segment.start))


def _candidates(feature: Feature, shares: Floats) -> Iterator[tuple[str, int, int]]:
    """Each label with its rows, counted from the start of the feature's block."""
    yield "(missing)", MISSING, MISSING + 1
    if feature.kind == "number":
        for start, stop in _ranges(shares[FIRST_VALUE:], feature.whole):
            yield _range_label(feature, start, stop), FIRST_VALUE + start, FIRST_VALUE + stop
    else:
        yield RARE_LABEL, RARE, RARE + 1
        for index in np.flatnonzero(shares[FIRST_VALUE:] >= MIN_SHARE).tolist():
            yield feature.values[index], FIRST_VALUE + index, FIRST_VALUE + index + 1


def _ranges(shares: Floats, whole: bool) -> Iterator[tuple[int, int]]:
    """Runs of neighbouring bins that together cover a number."""
    alone = shares >= (_CODE_SHARE if whole else _RANGE_SHARE)
    start = 0
    for stop in range(1, len(shares) + 1):
        full = shares[start:stop].sum() >= _RANGE_SHARE and shares[stop:].sum() >= _RANGE_SHARE / 2
        if stop == len(shares) or full or alone[stop - 1] or alone[stop]:
            yield start, stop
            start = stop


def _range_label(feature: Feature, start: int, stop: int) -> str:
    edges = (-np.inf, *feature.edges, np.inf)
    return f"[{edges[start]:g}, {edges[stop]:g})"
