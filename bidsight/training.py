"""Training from Python. It needs the `train` extra."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bidsight_models.tables import Sources
    from bidsight_training.job import TrainedBundle


def train(
    log: "Sources",
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "TrainedBundle":
    """Train on a Polars or pandas frame, or on files, folders or globs.

    The bundle is written to `out`, if given, and returned: `Scorer` takes it, its `reading` says
    how the log was read, and its `summary` how large the bias was. `settings` are those of the TOML
    file `config`, and override it, as in `train(frame, "model", auction="second", seed=1)`.
    """
    from bidsight_training import job
    from bidsight_training.config import make_config

    return job.train(log, out, make_config(config, **settings))
