"""Evidence in spans of time, so that a change can be dated and what came before it set aside."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from bidsight_models import causes
from bidsight_models.arrays import Floats
from bidsight_models.causes import JUMP_VARIANCE, Prior
from bidsight_models.drift import DRIFT_ODDS, Estimate, Tolerance
from bidsight_models.predictor import CovarianceFit

HALF_LIFE = 4000.0
"""In ticks, for changes too slow to be dated."""
_SPANS = 8
_INSTANT = 1e-9
"""The age of a shard that has learned nothing yet."""
_HAZARD = 3e-6
"""The prior odds of a change in each tick. Columns share them as they do `DRIFT_ODDS`."""
_WOBBLE = 0.02
"""A coefficient may move this much, as a standard deviation, without counting as a change."""
_RUNNER_UP = 5.0
"""A column whose log-odds are this close to the best may be the one that really jumped."""
_LOOSENED = 0.1
"""The variance by which a diffuse change weakens older evidence."""


@dataclass
class Span:
    fit: CovarianceFit
    ticks: float = 0.0
    follows_change: bool = False
    """Changes come together, so another one at its start is likelier than elsewhere."""


@dataclass
class Memory:
    """The oldest span comes first. They grow with age, but the likeliest date stays a border."""

    spans: list[Span]
    calm: float = 0.0
    """The ticks since the last change, or since the start."""

    @classmethod
    def merged(cls, shards: Sequence[Memory]) -> Memory:
        """The spans of all shards, in the order in which they began."""
        spans = [span for shard in shards for span in shard.spans]
        ages = [np.cumsum([span.ticks for span in shard.spans[::-1]])[::-1] for shard in shards]
        return cls([spans[k] for k in np.argsort(-np.concatenate(ages), kind="stable")])

    @property
    def noise(self) -> float:
        """Fading takes more off the information since the last change than off its precision.

        With weights w, the standard error is this √(Σw² / Σw) over the root of the information.
        """
        return sqrt((1 + 0.5 ** (self.calm / HALF_LIFE)) / 2)

    def total(self, part: slice = slice(None)) -> CovarianceFit:
        """The evidence of these spans together."""
        whole = CovarianceFit(len(self.spans[0].fit.moment))
        for span in self.spans[part]:
            whole.merge(span.fit)
        return whole

    def add(self, step: CovarianceFit, ticks: float) -> None:
        """Take in the newest evidence."""
        self.spans.append(Span(step, ticks))
        self.calm += ticks

    def fade(self, ticks: float) -> None:
        """Weight all evidence down for so many ticks."""
        for span in self.spans:
            span.fit.forget(0.5 ** (ticks / HALF_LIFE))

    def review(self, estimate: Estimate, tolerance: Tolerance) -> bool:
        """Whether a border shows a change. If so, older evidence on what moved is set aside."""
        slope, information, doubt = self._surprises(estimate.working, tolerance.error)
        ages = _before_and_after([span.ticks for span in self.spans])[1].clip(_INSTANT)
        known = [span.follows_change for span in self.spans[1:]]
        odds = np.log(np.where(known, DRIFT_ODDS, np.minimum(_HAZARD * ages, DRIFT_ODDS)))
        jump_odds = odds[:, None] + np.where(estimate.jumps, 0, tolerance.stakes)
        priors = Prior(doubt, jump_odds, odds, tolerance.narrow)
        jumps, spread = causes.rough_odds(slope, information, priors)
        best = jumps.max(axis=1)
        if best.max() <= 0:
            best = np.maximum(best, spread)
        border, changed = int(best.argmax()), False
        if best[border] > 0:
            prior = Prior(doubt[border], jump_odds[border], odds[border], tolerance.narrow)
            gram = self.total(slice(border + 1, None)).gram
            jumped, diffuse = causes.explain(gram, slope[border], prior)
            if changed := bool(jumped.any()) or diffuse:
                jumped |= jumped.any() & (jumps[border] > best[border] - _RUNNER_UP)
                self.cut(border + 1, np.where(jumped, JUMP_VARIANCE, diffuse * _LOOSENED))
                ages, border = ages[border:], 0
        if len(self.spans) > _SPANS:
            self._join_two(ages, border)
        return changed

    def cut(self, place: int, variances: Floats) -> None:
        """Allow for a move of these variances just before the span at `place`.

        Older evidence loses its say on what moved, and keeps it on everything else.
        """
        past, (moved,) = self.total(slice(place)), variances.nonzero()
        precision = np.diag(1 / variances[moved])
        past.gram, past.moment, _ = causes.allow_for(past.gram, past.moment, moved, precision)
        self.spans[:place] = [Span(past, sum(span.ticks for span in self.spans[:place]))]
        self.spans[1].follows_change = True
        self.calm = sum(span.ticks for span in self.spans[1:])

    def _surprises(self, theta: Floats, error: Floats) -> tuple[Floats, Floats, Floats]:
        """By border and column: slope, information and doubt of what follows, given the past."""
        fits = [span.fit for span in self.spans]
        slopes = np.array([fit.moment for fit in fits])
        if theta.any():
            slopes -= [theta.dot(fit.gram) for fit in fits]
        past_slope, slope = _before_and_after(slopes)
        known, information = _before_and_after(np.abs([fit.gram.diagonal() for fit in fits]))
        doubt = 1 / (known + np.where(theta, 0, error**-2) + 1 / JUMP_VARIANCE)
        return slope - information * doubt * past_slope, information, doubt + _WOBBLE**2

    def _join_two(self, ages: Floats, likeliest: int) -> None:
        """Drop the border whose neighbours are closest in age."""
        scale = np.log([ages[0] + self.spans[0].ticks, *ages, ages[-1] / 4])
        gaps = scale[:-2] - scale[2:]
        gaps[likeliest] = np.inf
        border = int(gaps.argmin())
        later = self.spans.pop(border + 1)
        self.spans[border].fit.merge(later.fit)
        self.spans[border].ticks += later.ticks


def _before_and_after(values: Floats | Sequence[float]) -> tuple[Floats, Floats]:
    """The sums over the spans on either side of each border."""
    sums = np.cumsum(values, axis=0)
    return sums[:-1], sums[-1] - sums[:-1]
