"""The methods that backtests and the accuracy benchmark compare, built on one trained bundle."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit, softmax

from bidsight_models.arrays import Floats, Ints
from bidsight_models.scorer import Columns, Scorer
from bidsight_training.assessment.evaluation import importance
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Tilt
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.effects import Effects
from bidsight_training.sampling import sample_outcomes, some_rows
from bidsight_training.tilt import Sample, fit_tilt
from bidsight_training.trainer import SAMPLE_ROWS

BIDSIGHT = "Bidsight"
PLAIN = "Model on wins"
INVERSE = "Inverse win probability"
PUBLISHED = "Published ExTRA"
FINE_TUNED = "Fine-tuned with the weights"

MIN_WIN_PROBABILITY = 0.05
"""Inverse weights are capped, as is usual, so that a few lucky wins don't rule the fit."""


def predict_rates(
    scorer: Scorer, log: BidLog, ids: Ints, random: np.random.Generator
) -> dict[str, Floats]:
    """Each method's outcome rate for `ids`, having learned from the `log` that trained `scorer`."""
    wins, _ = sample_outcomes(log, random)
    traffic = log.take(some_rows(len(log), SAMPLE_ROWS, random))
    on_wins, wanted = scorer.columns(wins.ids), scorer.columns(ids)
    chance = scorer.market(wins.ids).win_probability(wins.bid)
    tune = _fine_tuner(Basis(log), wins, on_wins, ids, wanted)

    # The paper's statistics. With the click rate among them too, this form does far worse.
    published = Tilt("published", ("price_mean", "price_spread"))
    tilt = fit_tilt(
        tilt_sample(on_wins, wins.weight, published),
        wins.outcome,
        tilt_sample(scorer.columns(traffic.ids), traffic.weight, published),
        by_class=True,
    )
    target = tilt_sample(wanted, np.ones(len(ids)), published)
    return {
        BIDSIGHT: wanted["utility"],
        FINE_TUNED: tune(importance(on_wins, wins.outcome)),
        PLAIN: wanted["utility_won"],
        INVERSE: tune(1 / np.maximum(chance, MIN_WIN_PROBABILITY)),
        PUBLISHED: softmax(np.log(target.eta) + tilt.log_weights(target), axis=1)[:, 1],
    }


def tilt_sample(scores: Columns, weight: Floats, settings: Tilt) -> Sample:
    """Scored rows as the tilt sees them, so that any form can be fitted without training anew."""
    eta, utility = (np.column_stack([1 - scores[n], scores[n]]) for n in ("utility_won", "utility"))
    statistics = _statistics(scores)
    return Sample(
        np.column_stack([statistics[name] for name in settings.statistics]),
        eta,
        np.log(utility / eta) * (settings.form == "anchored"),
        weight,
    )


def _statistics(scores: Columns) -> dict[str, Floats]:
    return {
        "price_mean": np.log(scores["price_mean"]),
        "price_spread": np.log(scores["price_std"] / scores["price_mean"]),
        "logit_utility_won": logit(scores["utility_won"]),
        "log_support": np.log(scores["support"]),
    }


def _fine_tuner(
    basis: Basis, wins: BidLog, on_wins: Columns, ids: Ints, wanted: Columns
) -> Callable[[Floats], Floats]:
    """Gives a function from weights for the wins to the fine-tuned model's rates for `ids`.

    Fine-tuning starts at the model on wins, and moves every feature's effects and the slopes on
    the market's summaries as far as the weighted log-loss gives evidence for.
    """
    source, target = (np.column_stack([*_statistics(s).values()]) for s in (on_wins, wanted))
    centre, spread = source.mean(axis=0), np.maximum(source.std(axis=0), 0.1)

    def tune(weight: Floats) -> Floats:
        weighted = replace(wins, weight=wins.weight * weight)
        effects = Effects(basis, weighted, (source - centre) / spread)
        effects.coefficients[:] = 0
        effects.fit(weighted.weight, logit(on_wins["utility_won"]))
        table, slopes = effects.unpack(effects.coefficients)
        change = table[ids].sum(axis=1) + (target - centre) / spread @ slopes[:-1] + slopes[-1]
        rate: Floats = expit(logit(wanted["utility_won"]) + change)
        return rate

    return tune
