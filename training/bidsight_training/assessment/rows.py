"""The sample of a log's rows that backtests and reports share."""

from dataclasses import replace

import numpy as np

from bidsight_training.bidlog import BidLog
from bidsight_training.sampling import some_rows


def sample_classes(log: BidLog, most: int, random: np.random.Generator) -> BidLog:
    """At most `most` rows each with outcome 1, 0 and none, weighted back up."""
    kinds = (log.outcome == 1, log.outcome == 0, np.isnan(log.outcome))
    classes = [np.flatnonzero(kind) for kind in kinds]
    kept = [some_rows(rows, most, random) for rows in classes]
    factor = np.repeat([max(len(rows) / most, 1) for rows in classes], list(map(len, kept)))
    order = np.concatenate(kept).argsort()
    sample = log.take(np.concatenate(kept)[order])
    return replace(sample, weight=sample.weight * factor[order])
