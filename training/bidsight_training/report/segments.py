"""Calibration on the wins of each segment."""

from dataclasses import dataclass

import numpy as np

from bidsight_models.arrays import Floats
from bidsight_models.manifest import Segment
from bidsight_models.scorer import Columns
from bidsight_training.assessment import metrics
from bidsight_training.assessment.metrics import Estimate
from bidsight_training.bidlog import BidLog
from bidsight_training.matrices import one_hot

MAX_SHOWN = 16
_MIN_EXPECTED = 10
"""A segment needs this many outcomes, seen or expected, to be judged."""
_SURELY_OFF = 3.5
"""Standard errors that are seldom reached by chance, even among hundreds of segments."""


@dataclass(frozen=True)
class SegmentRow:
    """One line of the report's table."""

    segment: Segment
    share: float
    win_rate: float
    outcome_rate: float
    correction: float
    """The mean `utility` over the mean `utility_won`."""
    calibration: Estimate | None
    """None if the segment had no outcome, although it should have had."""

    @property
    def off(self) -> float:
        """By how many standard errors the calibration misses 1, or 0 if that may be chance."""
        ratio = self.calibration
        if ratio is None or not ratio.value:
            return np.inf
        errors = metrics.Z * abs(np.log(ratio.value)) / (np.log(ratio.high / ratio.value) + 1e-9)
        return float(errors) if errors > _SURELY_OFF else 0.0


def segment_rows(
    segments: tuple[Segment, ...], log: BidLog, scores: Columns, rate: Floats
) -> list[SegmentRow]:
    """The segments in which `rate` is surely off, and then the largest."""
    members, found = one_hot(log).tocsc(), []
    for segment in segments:
        rows = members.indices[members.indptr[segment.start] : members.indptr[segment.stop]]
        wins = rows[log.outcome[rows] >= 0]
        weight, outcome = log.weight[rows], log.outcome[wins]
        if max(outcome.sum(), rate[wins].sum()) >= _MIN_EXPECTED:
            debiased, plain = (float(weight @ scores[f][rows]) for f in ("utility", "utility_won"))
            row = SegmentRow(
                segment,
                share=float(weight.sum() / log.weight.sum()),
                win_rate=weight @ log.won[rows] / weight.sum(),
                outcome_rate=float(np.average(outcome, weights=log.weight[wins])),
                correction=debiased / plain,
                calibration=metrics.calibration(outcome, rate[wins], log.weight[wins]),
            )
            found.append(row)
    return sorted(found, key=lambda row: (-row.off, -row.share))[:MAX_SHOWN]
