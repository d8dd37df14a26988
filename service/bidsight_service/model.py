"""A bundle made ready to serve."""

import math
from dataclasses import dataclass
from typing import Self

from bidsight_models.bundle import Bundle
from bidsight_models.encoder import MANY_ROWS
from bidsight_models.errors import BundleError
from bidsight_models.openrtb import Flattener
from bidsight_models.schema import ScoreRequest
from bidsight_models.scorer import Scorer

_TRIALS = [
    ScoreRequest({}, bid=1, value=1, floor=0.5, auction="first"),
    ScoreRequest({}, bid=1, value=1, auction="second"),
]


@dataclass(frozen=True, slots=True)
class Model:
    """Everything that changes at once when a new bundle is swapped in."""

    scorer: Scorer
    flattener: Flattener

    @classmethod
    def load(cls, bundle: Bundle, *, debias: bool) -> Self:
        """Build the model and try it out, so that its first request meets no cold code."""
        try:
            scorer = Scorer(bundle, debias=debias)
            results = scorer.answer(_TRIALS * MANY_ROWS).results
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise BundleError(f"Model {bundle.manifest.version} can't be run: {error}") from error
        if not all(math.isfinite(result.utility) for result in results):
            raise BundleError(f"Model {scorer.version} gives scores that are not numbers.")
        return cls(scorer, Flattener(scorer.encoder, scorer.manifest.currency))
