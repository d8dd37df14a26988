"""The three reports: of a training run, of an evaluation and of a backtest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from bidsight_models.scorer import Scorer
from bidsight_training.assessment import tables
from bidsight_training.assessment.evaluation import Evaluation, importance
from bidsight_training.assessment.rows import sample_classes
from bidsight_training.bidlog import BidLog
from bidsight_training.findings import Findings
from bidsight_training.identification import MIN_PRICED_SHARE
from bidsight_training.report import charts
from bidsight_training.report.drawing import BLUE, GREEN, ORANGE, chart_style, data_url
from bidsight_training.report.landscape import landscape
from bidsight_training.report.segments import SegmentRow, segment_rows
from bidsight_training.summary import describe_findings, describe_log

if TYPE_CHECKING:
    from bidsight_training.assessment.backtest import Backtest, Trial

ROWS_OF_A_CLASS = 25_000
"""The charts draw on a sample, so that a report takes the same short time for any log."""
_PLAIN, _DEBIASED = ("Model on wins", ORANGE), ("Bidsight", BLUE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"interval": tables.interval, "log2": np.log2}


@dataclass(frozen=True)
class Diagnosis:
    """What every report shows of a bundle on a log."""

    images: dict[str, str]
    segments: list[SegmentRow]
    priced: bool
    debiased: bool
    losses_known: bool


def training_page(scorer: Scorer, log: BidLog, findings: Findings) -> bytes:
    """The report that goes into a bundle."""
    verdict, *notes = describe_findings(findings).splitlines()
    return _render(
        "training",
        summary=verdict,
        notes=notes,
        findings=findings,
        model=scorer.version,
        reading=describe_log(log).splitlines(),
        diagnosis=_diagnose(scorer, log),
    )


def evaluation_page(scorer: Scorer, log: BidLog, evaluation: Evaluation) -> bytes:
    """The report of `evaluate`."""
    column = next(iter(log.extra), None)
    return _render(
        "evaluation",
        summary=evaluation.summary,
        notes=evaluation.notes,
        evaluation=evaluation,
        table=tables.evaluation_table(evaluation),
        column=column,
        diagnosis=_diagnose(scorer, log, own=column),
    )


def backtest_page(backtest: "Backtest", trial: "Trial | None") -> bytes:
    """The report of `backtest`."""
    from bidsight_training.assessment.methods import BIDSIGHT, PLAIN  # It loads PyTorch.

    by_name = {method.name: method for method in backtest.methods}
    diagnosis = None
    if trial:
        diagnosis = _diagnose(trial.scorer, trial.replayed, calibrate=False)
        judged = sample_classes(trial.judged, ROWS_OF_A_CLASS, np.random.default_rng(0))
        views = {
            name: (judged.weight, {(name, colour): np.asarray(judged.extra[name], float)})
            for name, colour in ((PLAIN, ORANGE), (BIDSIGHT, BLUE))
        }
        with chart_style():
            ranking = charts.ranking(backtest.methods, BIDSIGHT, PLAIN)
            diagnosis.images["ranking"] = data_url(ranking)
            diagnosis.images["calibration"] = data_url(charts.calibration(judged.outcome, views))
    headline, summary = backtest.summary.split(". ", 1)
    return _render(
        "backtest",
        headline=headline,
        summary=summary,
        notes=backtest.notes,
        backtest=backtest,
        compared=[by_name[name] for name in (PLAIN, BIDSIGHT) if trial],
        table=tables.backtest_table(backtest),
        diagnosis=diagnosis,
    )


def _render(name: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(f"{name}.html").render(values).encode()


def _diagnose(
    scorer: Scorer, log: BidLog, *, own: str | None = None, calibrate: bool = True
) -> Diagnosis:
    """Draw the charts that the log has evidence for. `own` names the user's predictions."""
    log = sample_classes(log, ROWS_OF_A_CLASS, np.random.default_rng(0))
    scores, known = scorer.columns(log.ids), log.outcome >= 0
    wins, weights = log.take(known), importance(scores, log.outcome)[known]
    plain, losses_known = scores["utility_won"], scorer.manifest.losses_known
    seen = wins.price > 0
    priced = bool(seen.mean() >= MIN_PRICED_SHARE)
    judged = plain if own is None else np.asarray(log.extra[own], float)
    theirs = {} if own is None else {("Your predictions", GREEN): judged[known]}
    views = {"On the wins": (wins.weight, theirs | {_PLAIN: plain[known]})}
    if losses_known:
        ours = {_DEBIASED: scores["utility"][known]} if scorer.debiased else {}
        others = theirs or {_PLAIN: plain[known]}
        views["Reweighted to all traffic"] = (wins.weight * weights, others | ours)

    with chart_style():
        shown = seen if priced else np.ones(len(wins), bool)
        figures = {
            "price": charts.outcomes_by_price(scorer, wins.take(shown), plain[known][shown], priced)
        }
        if calibrate:
            figures["calibration"] = charts.calibration(wins.outcome, views)
        if losses_known:
            figures["weights"] = charts.weights(wins, weights)
        if losses_known and not log.won.all() and log.bid.any():
            figures["wins"] = charts.win_rates(scorer, log.take(log.bid > 0))
            figures["landscape"] = landscape(log, scores, scorer.manifest.currency)
        images = {name: data_url(figure) for name, figure in figures.items()}
    segments = segment_rows(scorer.manifest.segments, log, scores, judged)
    return Diagnosis(images, segments, priced, scorer.debiased, losses_known)
