"""The checks that a trained model must pass before it is published."""

import numpy as np
from scipy.special import pdtr, pdtrc

from bidsight_models.errors import TrainingError
from bidsight_models.scorer import Columns
from bidsight_training.config import Config
from bidsight_training.findings import Findings

_CHANCE = 1e-3
"""A miscalibration counts when chance alone would give it more seldom than this."""


def check_model(findings: Findings, scores: Columns, config: Config) -> None:
    """Raise `TrainingError` unless the model is finite, calibrated and not ruled by a few wins."""
    for name, column in scores.items():
        if not np.isfinite(column).all():
            _refuse(
                f"its {name} is not finite on some rows of the log. Look for extreme values in "
                "the bids, prices and sample weights."
            )
    predicted, observed = findings.held_out.predicted, findings.held_out.observed
    limit = config.max_miscalibration
    too_many = observed >= 1 and pdtrc(observed - 1, predicted * limit) < _CHANCE
    if too_many or pdtr(observed, predicted / limit) < _CHANCE:
        _refuse(
            f"it is not calibrated. It predicts {predicted:,.0f} outcomes on the held-out wins "
            f"(the latest, if the log has timestamps), which had {observed:,.0f}. Check that "
            "outcomes were logged to the end and that --attribution-window is long enough. If the "
            "market changed, train on the rows since then, or raise max_miscalibration in the "
            "config file."
        )
    if findings.effective_share < config.min_effective_share:
        _refuse(
            f"its weights' effective sample size is {findings.effective_share:.1%} of the wins, "
            f"under the limit of {config.min_effective_share:.1%}. Much of the traffic is almost "
            "never won: bid higher on a sample of it, leave it out of the log, or lower "
            f"min_effective_share in the config file. {' '.join(findings.notes)}".rstrip()
        )


def _refuse(reason: str) -> None:
    raise TrainingError(f"The model was not published: {reason}")
