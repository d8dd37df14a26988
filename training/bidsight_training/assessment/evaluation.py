"""A model's accuracy on a log's wins, and reweighted to all traffic. It needs no PyTorch."""

import msgspec
import numpy as np

from bidsight_models.arrays import Floats
from bidsight_models.errors import InputError
from bidsight_models.scorer import Columns, Scorer
from bidsight_models.tables import Sources
from bidsight_training.assessment import metrics
from bidsight_training.assessment.metrics import Estimate
from bidsight_training.bidlog import BidLog
from bidsight_training.config import make_config
from bidsight_training.loading import load_log
from bidsight_training.sampling import effective_size

FEW_OUTCOMES = 100
_MAX_POLICY_CHANGE = 1.15
"""The factor by which a log's wins may differ from those that the training bids would have got."""
_CHUNK = 250_000


class Accuracy(msgspec.Struct, frozen=True):
    """One model's accuracy on one population of auctions."""

    log_loss: float
    auc: float | None
    predicted_rate: float
    observed_rate: float
    calibration: Estimate | None
    """Predicted over observed outcomes."""


class Evaluation(msgspec.Struct, frozen=True):
    """Accuracies by model: the user's predictions if given, `utility` and `utility_won`."""

    summary: str
    model: str
    debiased: bool
    rows: int
    wins: int
    """Those whose outcome is known."""
    outcomes: int
    effective_share: float
    """The importance weights' effective sample size, as a share of that of the wins."""
    on_wins: dict[str, Accuracy]
    all_traffic: dict[str, Accuracy] | None
    """None if the bundle was trained on wins alone."""
    notes: list[str]


def importance(scores: Columns, outcome: Floats) -> Floats:
    """w(x, u) for scored wins."""
    return np.where(outcome == 1, scores["weight_positive"], scores["weight_negative"])


def load_for(
    scorer: Scorer,
    sources: Sources,
    columns: dict[str, str],
    attribution_window: str | None,
    predictions: str | None,
) -> BidLog:
    """Read a log as the bundle's was, with the column of `predictions` in its `extra`."""
    manifest = scorer.manifest
    window = np.format_float_positional(manifest.attribution_window, trim="-") + "s"
    config = make_config(
        columns=manifest.columns | columns,
        auction=manifest.auction,
        currency=manifest.currency,
        attribution_window=attribution_window or window,
    )
    numbers = [] if predictions is None else [predictions]
    log = load_log(sources, config, encoder=scorer.encoder, numbers=numbers)
    for name, rate in log.extra.items():
        wrong = np.flatnonzero((log.outcome >= 0) & ~((rate >= 0) & (rate <= 1)))
        if len(wrong):
            found = "empty" if np.isnan(rate[wrong[0]]) else f"{rate[wrong[0]]:g}"
            raise InputError(
                f"Column {name!r} must hold a probability from 0 to 1 on every win, but does not "
                f"on {len(wrong):,}: in row {wrong[0] + 1:,} of the log it is {found}."
            )
    return log


def evaluate_log(scorer: Scorer, log: BidLog) -> Evaluation:
    """Evaluate the bundle, and each column of predictions in `log.extra`."""
    known = log.outcome >= 0
    if not known.any():
        raise InputError(
            "The log has no win with a known outcome, so there is nothing to evaluate. Use a "
            "longer log: wins whose attribution window was open at its end don't count."
        )
    wins = log.take(known)
    scores = _score(scorer, wins, "utility", "utility_won", "weight_positive", "weight_negative")
    own = {_own_label(name): np.asarray(rate, float) for name, rate in wins.extra.items()}
    rates = own | {name: scores[name] for name in ("utility", "utility_won")}
    reweighted = wins.weight * importance(scores, wins.outcome)

    def measure(weight: Floats) -> dict[str, Accuracy]:
        return {name: _accuracy(wins.outcome, rate, weight) for name, rate in rates.items()}

    on_wins = measure(wins.weight)
    all_traffic = measure(reweighted) if scorer.manifest.losses_known else None
    outcomes = int(wins.outcome.sum())
    return Evaluation(
        summary=_summary(next(iter(own), None), on_wins, all_traffic),
        model=scorer.version,
        debiased=scorer.debiased,
        rows=len(log),
        wins=len(wins),
        outcomes=outcomes,
        effective_share=effective_size(reweighted) / effective_size(wins.weight),
        on_wins=on_wins,
        all_traffic=all_traffic,
        notes=_notes(scorer, log, outcomes),
    )


def _own_label(column: str) -> str:
    """The name of a user's predictions, kept apart from those of the bundle's."""
    return f"{column} (column)" if column in ("utility", "utility_won") else column


def _score(scorer: Scorer, log: BidLog, *names: str) -> Columns:
    chunks = (scorer.columns(log.ids[at : at + _CHUNK]) for at in range(0, len(log), _CHUNK))
    table = np.hstack([[chunk[name] for name in names] for chunk in chunks])
    return dict(zip(names, table, strict=True))


def _accuracy(outcome: Floats, rate: Floats, weight: Floats) -> Accuracy:
    return Accuracy(
        log_loss=float(np.average(metrics.log_losses(outcome, rate), weights=weight)),
        auc=metrics.auc(outcome, rate, weight),
        predicted_rate=float(np.average(rate, weights=weight)),
        observed_rate=float(np.average(outcome, weights=weight)),
        calibration=metrics.calibration(outcome, rate, weight),
    )


def _summary(
    own: str | None, on_wins: dict[str, Accuracy], all_traffic: dict[str, Accuracy] | None
) -> str:
    sentences = [_sentence("On the wins", own or "utility_won", on_wins)]
    if all_traffic:
        sentences.append(_sentence("Reweighted to all traffic", own or "utility", all_traffic))
    return " ".join(sentences)


def _sentence(where: str, name: str, accuracies: dict[str, Accuracy]) -> str:
    ratio = accuracies[name].calibration
    if ratio is None:
        return f"{where}, there is no outcome to hold `{name}` against."
    error = ratio.value - 1
    size = f"{abs(error):.0%} too {'low' if error < 0 else 'high'}"
    if ratio.low <= 1 <= ratio.high:
        size = "calibrated within the sampling error"
    return (
        f"{where}, `{name}` is {size}: it predicts {ratio.value:.2f} times the outcomes "
        f"(95% interval {ratio.low:.2f} to {ratio.high:.2f})."
    )


def _notes(scorer: Scorer, log: BidLog, outcomes: int) -> list[str]:
    notes = []
    if not scorer.manifest.losses_known:
        notes.append(
            "The bundle is not debiased: it was trained on wins alone, so nothing can be said of "
            "all traffic. Train on a log with its lost bids."
        )
    elif not scorer.debiased:
        notes.append(
            "The bundle is not debiased: its log could not measure the bias. The reweighting "
            "corrects for which requests were won, but not for what rivals knew of the users."
        )
    if scorer.manifest.losses_known and not log.won.all():
        sample = log.take(slice(None, None, -(-len(log) // _CHUNK)))
        usual = np.average(_score(scorer, sample, "support")["support"], weights=sample.weight)
        won = metrics.mean(log.won.astype(float), log.weight)
        if won.low > usual * _MAX_POLICY_CHANGE or won.high < usual / _MAX_POLICY_CHANGE:
            notes.append(
                f"This log won {won.value:.0%} of its bids, where the training log's bidding "
                f"would have won {usual:.0%}. The weights undo that bidding's selection, so the "
                "all-traffic figures are off here. Train on a log with today's bidding."
            )
    if outcomes < FEW_OUTCOMES:
        notes.append(f"With {outcomes} outcomes, these figures are rough. Use a longer log.")
    return notes + [f"Counted: {count:,} {what}" for what, count in log.facts.oddities.items()]
