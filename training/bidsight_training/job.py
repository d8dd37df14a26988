"""The whole training job: read the log, fit, check, and publish the bundle."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from bidsight_models.bundle import REPORT, Bundle, check_destination
from bidsight_models.outputs import make_room
from bidsight_models.scorer import Scorer
from bidsight_models.tables import Sources
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Config
from bidsight_training.findings import Findings
from bidsight_training.loading import load_log
from bidsight_training.report.pages import training_page
from bidsight_training.robust.outliers import source_weights
from bidsight_training.summary import describe_findings, describe_log
from bidsight_training.trainer import fit


@dataclass(frozen=True, repr=False)
class TrainedBundle(Bundle):
    """A bundle fresh from training, with what was found on the way."""

    findings: Findings
    summary: str
    """The findings in plain words."""
    reading: str
    """How the log was read: its columns, those left out, its odd rows, and any warnings."""

    def __repr__(self) -> str:
        return f"<TrainedBundle {self.manifest.version}>\n{self.reading}\n\n{self.summary}"


def is_leader() -> bool:
    """False in all but the first process under `torchrun`. That one alone prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def train(
    sources: Sources,
    out: str | os.PathLike[str] | None,
    config: Config,
    *,
    say: Callable[[str], None] = lambda _: None,
    report: Callable[[str, float], None] = lambda *_: None,
) -> TrainedBundle:
    """Train on a log and, given `out`, write the bundle there.

    `say` is told how the log was read, and `report` each step and its progress.
    """
    if out is not None and is_leader():
        make_room(check_destination(out))
    report("Reading the log", 0)
    log = read_log(sources, config)
    say(reading := describe_log(log))
    fitted = fit(log, config, report)
    bundle, findings = fitted.bundle, fitted.findings
    if out is not None and is_leader():
        bundle.write(out, {REPORT: training_page(Scorer(bundle), log, findings)})
    summary = describe_findings(findings)
    return TrainedBundle(
        bundle.manifest_json, bundle.features_json, bundle.graph, findings, summary, reading
    )


def read_log(sources: Sources, config: Config) -> BidLog:
    """The log to train on: without its corrupted sources, if `robust_by` is set."""
    log = load_log(sources, config, groups=[config.robust_by] if config.robust_by else ())
    return _without_corruption(log, config.robust_by) if config.robust_by else log


def _without_corruption(log: BidLog, column: str) -> BidLog:
    trust = source_weights(log, column)
    corrupted = trust == 0
    sources = len(set(log.extra[column][corrupted].tolist()))
    phrase = f"rows from {sources:,} corrupted sources in {column!r} (left out)"
    facts = replace(log.facts, oddities=log.facts.oddities | {phrase: int(corrupted.sum())})
    return replace(log, weight=log.weight * trust, facts=facts).take(~corrupted)
