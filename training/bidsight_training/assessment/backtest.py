"""Does debiasing help on this log? Replay lower bids over its wins, where the truth is known.

Each replay trains every method on four fifths of the wins, as a lower bidder would have logged
them. The last fifth judges the methods, whether that bidder would have won its rows or not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from bidsight_models.errors import InputError
from bidsight_models.scorer import Scorer
from bidsight_training.assessment import metrics
from bidsight_training.assessment.methods import BIDSIGHT, PLAIN, predict_rates
from bidsight_training.assessment.metrics import Estimate
from bidsight_training.assessment.replay import WIN_RATE, replay, usual_bids
from bidsight_training.assessment.rows import sample_classes
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Config
from bidsight_training.identification import MIN_PRICED_SHARE
from bidsight_training.trainer import fit

FOLDS = 5
MIN_OUTCOMES = 30
"""With fewer of either outcome, nothing is trained."""
ENOUGH_OUTCOMES = 3000
"""The replays stop once this many outcomes have judged the methods."""
MAX_ROWS = 1_000_000
_TOLERATED_BIAS = 0.1
_NEGLIGIBLE_GAIN = 1e-5
"""About what a rate that is 1% off costs."""

Verdict = Literal["helps", "hurts", "no difference", "too small to tell"]


class Method(msgspec.Struct, frozen=True):
    """One method's accuracy on the hidden outcomes."""

    name: str
    log_loss: float
    gain: Estimate
    """The share of the log-loss of the model on wins that this method saves."""
    calibration: Estimate
    """Predicted over true outcomes."""
    auc: float | None


class Backtest(msgspec.Struct, frozen=True):
    """The verdict on debiasing, and the methods from best to worst."""

    verdict: Verdict
    summary: str
    wins: int
    """Those with a known price and outcome."""
    outcomes: int
    replays: int
    methods: list[Method]
    notes: list[str]


@dataclass(frozen=True)
class Trial:
    """What the replays leave to draw: the judged rows, and the last replay with its model."""

    judged: BidLog
    """Its `extra` holds each method's rates."""
    scorer: Scorer
    replayed: BidLog


def run_backtest(
    log: BidLog, config: Config, report: Callable[[str, float], None]
) -> tuple[Backtest, Trial | None]:
    """Backtest on a log's wins. There is no trial if they are too few to train on."""
    wins, notes = _replayable(log)
    outcomes = int(wins.outcome.sum())
    trial, replays = _replay_folds(wins, config, report)
    if trial is None:
        summary = (
            f"The log is too small to tell. Its {len(wins):,} wins with a price have {outcomes:,} "
            "outcomes, which leaves too few to train on once most are hidden. A backtest needs "
            "several hundred."
        )
        return Backtest("too small to tell", summary, len(wins), outcomes, 0, [], notes), None
    methods = rank_methods(trial.judged)
    verdict, summary = judge(methods, outcomes)
    return Backtest(verdict, summary, len(wins), outcomes, replays, methods, notes), trial


def _replayable(log: BidLog) -> tuple[BidLog, list[str]]:
    known = log.outcome >= 0
    priced = known & (log.price >= 0)
    if np.count_nonzero(priced & (log.price > log.floor)) <= MIN_PRICED_SHARE * known.sum():
        raise InputError(
            "This log can't be replayed: its wins show no market prices, so there is no telling "
            "which of them a lower bid would have lost. A first-price payment or a floor is no "
            "market price. Log the exchange's minimum to win as `price`."
        )
    counts = {"wins with no market price (not replayed)": int(np.sum(known & ~priced))}
    counts |= log.facts.oddities
    return log.take(priced), [f"Counted: {n:,} {what}" for what, n in counts.items() if n]


def _replay_folds(
    wins: BidLog, config: Config, report: Callable[[str, float], None]
) -> tuple[Trial | None, int]:
    if min(wins.outcome.sum(), (1 - wins.outcome).sum()) < MIN_OUTCOMES:
        return None, 0
    random = np.random.default_rng(config.seed)
    wins = sample_classes(wins, MAX_ROWS, random)
    # A replay's model is judged here and never published, so it need not pass the checks.
    config = msgspec.structs.replace(
        config, complete=False, max_miscalibration=1e9, min_effective_share=0
    )
    replays = min(FOLDS, int(np.ceil(FOLDS * ENOUGH_OUTCOMES / wins.outcome.sum())))
    folds = np.array_split(random.permutation(len(wins)), FOLDS)[:replays]
    usual, predicted = usual_bids(wins), []
    for index, fold in enumerate(folds):
        report(f"Replay {index + 1} of {replays}", index / replays)
        replayed = replay(wins, usual, random).take(np.delete(np.arange(len(wins)), fold))
        if not ((replayed.outcome == 1).any() and (replayed.outcome == 0).any()):
            return None, 0
        scorer = Scorer(fit(replayed, config).bundle)
        predicted.append(predict_rates(scorer, replayed, wins.ids[fold], random))
    rates = {name: np.concatenate([each[name] for each in predicted]) for name in predicted[0]}
    return Trial(replace(wins.take(np.concatenate(folds)), extra=rates), scorer, replayed), replays


def rank_methods(judged: BidLog) -> list[Method]:
    """The methods in `judged.extra` by their log-loss. There must be an outcome of 1."""
    outcome, weight = judged.outcome, judged.weight
    rates = {name: np.asarray(rate, float) for name, rate in judged.extra.items()}
    plain, methods = metrics.log_losses(outcome, rates[PLAIN]), []
    unit = np.average(plain, weights=weight)
    for name, rate in rates.items():
        losses = metrics.log_losses(outcome, rate)
        calibration = metrics.calibration(outcome, rate, weight)
        assert calibration is not None
        gain = metrics.mean((plain - losses) / unit, weight)
        auc = metrics.auc(outcome, rate, weight)
        methods.append(Method(name, metrics.mean(losses, weight).value, gain, calibration, auc))
    # Rounded, so that methods that differ only in their last digits keep their order.
    return sorted(methods, key=lambda method: float(f"{method.log_loss:.6g}"))


def judge(methods: list[Method], outcomes: int) -> tuple[Verdict, str]:
    """The verdict on Bidsight against the model on wins, and the same in plain words."""
    ours, plain = (next(m for m in methods if m.name == name) for name in (BIDSIGHT, PLAIN))
    facts = (
        f"With bids lowered to win {WIN_RATE:.0%} of these auctions, the model on wins predicts "
        f"{_share(plain.calibration)} of the hidden outcomes, and Bidsight "
        f"{_share(ours.calibration)}."
    )
    change = f"{abs(ours.gain.value):.2%}"
    if ours.gain.low > _NEGLIGIBLE_GAIN:
        return "helps", (
            f"Debiasing helps here. {facts} Its log-loss is {change} lower, which is more than "
            "chance would give."
        )
    if ours.gain.high < -_NEGLIGIBLE_GAIN:
        return "hurts", (
            f"Debiasing hurts here. {facts} Its log-loss is {change} higher. Use `utility_won`, "
            "or serve with --no-debias."
        )
    bias = max(1 - plain.calibration.low, plain.calibration.high - 1)
    if bias <= _TOLERATED_BIAS or outcomes >= ENOUGH_OUTCOMES:
        return "no difference", f"Debiasing makes no measurable difference here. {facts}"
    return "too small to tell", (
        f"The log is too small to tell whether debiasing helps. {facts} With {outcomes:,} "
        f"outcomes, the difference in log-loss may be chance. About {ENOUGH_OUTCOMES:,} settle it."
    )


def _share(ratio: Estimate) -> str:
    return f"{ratio.value:.0%} (95% interval {ratio.low:.0%} to {ratio.high:.0%})"
