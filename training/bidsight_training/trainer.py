"""From a checked bid log to a bundle, in the steps that docs/method.md describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from bidsight_models.bidding import TOLERANCE
from bidsight_models.bundle import Bundle
from bidsight_models.durations import parse_duration
from bidsight_models.graph import OUTPUTS
from bidsight_models.manifest import Manifest
from bidsight_models.scorer import Columns, Scorer
from bidsight_training.assessment.evaluation import importance
from bidsight_training.baseline import usual_shift
from bidsight_training.bidlog import BidLog
from bidsight_training.checks import check_model
from bidsight_training.config import Config, Tilt
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.bounds import Bounds
from bidsight_training.estimator.clicks import Rows, fit_outcomes
from bidsight_training.estimator.evidence import PriceTerm, correction_interval, marginalise
from bidsight_training.estimator.export import export
from bidsight_training.estimator.fusion import Trunk
from bidsight_training.estimator.loop import Run, predict, training_run
from bidsight_training.estimator.model import CLASS_GAP, LOG_ETA, STATISTICS, BidModel
from bidsight_training.estimator.price_fitting import MarketFitter
from bidsight_training.findings import Findings
from bidsight_training.identification import assess
from bidsight_training.sampling import (
    hold_out,
    is_timed,
    sample_outcomes,
    some_rows,
)
from bidsight_training.segments import choose_segments
from bidsight_training.tilt import FittedTilt, Sample, classes_without_anchors, fit_tilt

SAMPLE_ROWS = 150_000
"""Rows of all traffic for the steps that have few parameters."""
_LOW_SUPPORT, _MUCH_TRAFFIC = 0.01, 0.1


@dataclass(frozen=True)
class Fitted:
    """A bundle that has passed its checks, and what training found."""

    bundle: Bundle
    findings: Findings


def fit(
    log: BidLog, config: Config, report: Callable[[str, float], None] = lambda *_: None
) -> Fitted:
    """Fit every part, export it and check it. `report` is told each step and its progress."""
    window = parse_duration(config.attribution_window)
    with training_run(config.seed, config.device, report) as run:
        return _fit(log, config, window, run)


def _fit(log: BidLog, config: Config, window: float, run: Run) -> Fitted:
    held = hold_out(log, run.random)
    traffic = log.take(some_rows(len(log), SAMPLE_ROWS, run.random))
    wins, win_rows = sample_outcomes(log, run.random)
    design, basis = assess(log, traffic, config), Basis(log)

    fitter = MarketFitter(log, traffic, basis, held, run, own_signal=design.own_signal)
    market = fitter.fit(~held)
    calibration = market.calibrate(log.take(held))
    on_wins, on_traffic = fitter.read_wins(market, wins, win_rows), market.read(traffic)
    design = design.given_bid_variation(on_traffic.bid_variation)
    residual = on_wins.residual * design.own_signal
    term = PriceTerm(on_wins.score, Bounds.of(wins).exact, residual, market.bid_effect)
    outcomes = fit_outcomes(
        Rows(wins, on_wins.summaries),
        held[win_rows],
        Rows(traffic, on_traffic.summaries),
        fitter.shares(market, win_rows),
        None if design.unmeasured else term,
        basis,
        run,
        timed=is_timed(log),
    )
    if outcomes.bias is None:
        design = design.failing("the log has too few outcomes to show how they go with the price")

    run.report("Importance weights", 0)
    rate = float(np.average(wins.outcome, weights=wins.weight))
    marginal = marginalise(outcomes.bias, term, on_traffic.residual, traffic.weight, rate, len(log))
    model = BidModel(Trunk(basis, market, outcomes), market, calibration, marginal)
    notes = _add_weights(model, wins, traffic if design.losses_known else None, config.tilt)

    run.report("Export and checks", 0)
    manifest = Manifest(
        currency=config.currency.upper(),
        auction=log.facts.auction,
        attribution_window=window,
        columns=log.facts.columns,
        debiased=design.unmeasured is None,
        losses_known=design.losses_known,
        price_knots=tuple(np.exp(market.log_knots).tolist()),
        tie_edge=log.facts.tie_edge,
        kappa=marginal.kappa,
        bend=marginal.bend,
        bid_tolerance=TOLERANCE,
        wins=int(np.count_nonzero(log.outcome >= 0)),
        outcome_rate=rate,
        win_rate=float(np.average(log.won, weights=log.weight)),
        segments=choose_segments(log),
        outputs=OUTPUTS,
    )
    graph = export(model, np.ascontiguousarray(traffic.ids[-1000:]))
    scorer = Scorer(Bundle.seal(manifest, tuple(log.encoder.features), graph))
    manifest = msgspec.structs.replace(manifest, usual_shift=usual_shift(scorer, traffic, wins))
    bundle = Bundle.seal(manifest, scorer.bundle.features, graph)

    scores, won = scorer.columns(traffic.ids), scorer.columns(wins.ids)
    weight = importance(won, wins.outcome)
    findings = Findings(
        rows=len(log),
        wins=int(np.count_nonzero(log.won)),
        outcomes=int(np.count_nonzero(log.outcome == 1)),
        rate_plain=float(np.average(scores["utility_won"], weights=traffic.weight)),
        rate_debiased=float(np.average(scores["utility"], weights=traffic.weight)),
        correction_interval=None,
        unmeasured=design.unmeasured,
        bias=outcomes.bias,
        held_out=outcomes.held_out,
        effective_share=float(1 / np.average(weight**2, weights=wins.weight)),
        extrapolated_share=float(np.average(scores["price_extrapolated"], weights=traffic.weight)),
        notes=notes,
    )
    if outcomes.bias:
        standing_for = wins.outcome * wins.weight * weight
        interval = correction_interval(
            findings.correction, outcomes.bias, term, standing_for, won["utility"]
        )
        findings = replace(findings, correction_interval=interval)
    check_model(findings, scores, config)
    return Fitted(bundle, replace(findings, notes=notes + _seldom_won(scores, traffic)))


def _seldom_won(scores: Columns, traffic: BidLog) -> tuple[str, ...]:
    """A warning, if the wins say next to nothing about much of the traffic."""
    support = scores.get("support", np.ones(len(traffic)))
    share = np.average(support < _LOW_SUPPORT, weights=traffic.weight)
    if share < _MUCH_TRAFFIC:
        return ()
    return (
        f"Warning: {share:.0%} of the auctions are of kinds that the log almost never won "
        f"(`support` under {_LOW_SUPPORT:.0%}). Their rates, and so the mean correction, are "
        "extrapolation and can be far off. Bid higher on a sample of them, and train again.",
    )


def _add_weights(
    model: BidModel, wins: BidLog, traffic: BidLog | None, settings: Tilt
) -> tuple[str, ...]:
    """Fit ExTRA, unless all `traffic` is unknown, and return any warnings about it."""
    published = settings.form == "published"
    statistics = np.column_stack([STATISTICS[name] for name in settings.statistics])
    offset = CLASS_GAP * (not published)

    def sample(rows: BidLog) -> Sample:
        logs = predict(model.logs, rows.ids)
        eta = np.exp(logs @ LOG_ETA)
        return Sample(logs @ statistics, eta, logs @ offset, rows.weight.astype(np.float64))

    if traffic is None:
        model.set_tilt(FittedTilt.flat(statistics.shape[1]), statistics, offset)
        return ()
    source = sample(wins)
    tilt = fit_tilt(source, wins.outcome, sample(traffic), by_class=published)
    model.set_tilt(tilt, statistics, offset)
    return tuple(
        f"The published ExTRA weights are not identified: no anchor set holds outcome {label} "
        'alone, so they can be off many times over. Use the default, form = "anchored".'
        for label in (classes_without_anchors(source) if published else ())
    )
