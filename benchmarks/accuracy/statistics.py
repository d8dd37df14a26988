"""What a misspecified T(x) costs: where the tilt model is exactly true, and on auctions."""

import numpy as np
from scipy.special import expit

from benchmarks.accuracy.tables import print_table
from bidsight_models.scorer import Scorer
from bidsight_training.assessment.methods import tilt_sample
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Tilt
from bidsight_training.sampling import effective_size
from bidsight_training.tilt import Sample, fit_tilt

_THETA = np.array([[0.3, -0.2], [-0.2, 0.5]])
_ALPHA = np.array([0.0, 0.4])
_CLASSES = {"Both classes have anchor sets": (0, 4.0), "2% clicks, no anchor set": (-4.3, 1.0)}
"""The intercept and the slope of the source's log-odds."""
_TOY_STATISTICS = {
    "The true one, (x₁, x₂)": lambda x: x[:, :2],
    "With a needless x₃": lambda x: x,
    "x₂ left out": lambda x: x[:, :1],
    "The signs of x₁ and x₂": lambda x: np.sign(x[:, :2]),
    "x₃ alone": lambda x: x[:, 2:],
}
_AUCTION_STATISTICS = {
    "All four (the default)": Tilt().statistics,
    "Price mean and spread": ("price_mean", "price_spread"),
    "The win share alone": ("log_support",),
    "The click rate on wins alone": ("logit_utility_won",),
}
_FORMS = ("anchored", "published")


def run_on_toy(seed: int, rows: int = 100_000) -> dict:
    """The published form, where selection depends on x by a true tilt for each class."""
    random, figures = np.random.default_rng(seed), {}
    for classes, (intercept, slope) in _CLASSES.items():
        x = random.normal(size=(4 * rows, 3))
        chance = expit(intercept + slope * x.sum(axis=1) / 3**0.5)
        outcome = (random.random(len(x)) < chance).astype(int)
        source = np.arange(rows)
        true = np.exp(x[:, :2] @ _THETA + _ALPHA)[np.arange(len(x)), outcome]
        target = random.choice(len(x), rows, p=true / true.sum())
        eta = np.column_stack([1 - chance, chance])
        for name, statistics in _TOY_STATISTICS.items():
            wins, traffic = (
                Sample(statistics(x[part]), eta[part], np.zeros((rows, 2)), np.ones(rows))
                for part in (source, target)
            )
            tilt = fit_tilt(wins, outcome[source].astype(float), traffic, by_class=True)
            fitted = tilt.log_weights(wins)[source, outcome[source]]
            rate = np.average(outcome[source], weights=np.exp(fitted))
            figures[classes, name, "ratio"] = rate / np.average(outcome, weights=true)
            figures[classes, name, "error"] = np.std(fitted - np.log(true[source]))
    return figures


def print_on_toy(figures: dict) -> None:
    rows = (
        [
            name,
            *(
                f"{figures[c, name, 'ratio']:.2f}, {figures[c, name, 'error']:.2f}"
                for c in _CLASSES
            ),
        ]
        for name in _TOY_STATISTICS
    )
    title = "T(x) under a true tilt: weighted over true rate, and the error of the log weights"
    print_table(title, ["T(x)", *_CLASSES], rows)


def run_on_auctions(scorer: Scorer, log: BidLog, true_rate: float) -> dict:
    """Both forms, fitted anew on a trained bundle's scores."""
    wins, traffic = log.take(log.outcome >= 0), log.take(slice(None, None, 7))
    on_wins, on_traffic = scorer.columns(wins.ids), scorer.columns(traffic.ids)
    figures = {}
    for name, statistics in _AUCTION_STATISTICS.items():
        for form in _FORMS:
            settings = Tilt(form, statistics)
            source = tilt_sample(on_wins, wins.weight, settings)
            target = tilt_sample(on_traffic, traffic.weight, settings)
            tilt = fit_tilt(source, wins.outcome, target, by_class=form == "published")
            weight = np.exp(np.where(wins.outcome == 1, *tilt.log_weights(source).T[::-1]))
            figures[form, name, "ratio"] = np.average(wins.outcome, weights=weight) / true_rate
            figures[form, name, "size"] = effective_size(weight) / len(weight)
    return figures


def print_on_auctions(figures: dict) -> None:
    rows = (
        [
            name,
            *(f"{figures[f, name, 'ratio']:.2f}, {figures[f, name, 'size']:.0%}" for f in _FORMS),
        ]
        for name in _AUCTION_STATISTICS
    )
    title = "T(x) where rivals know something: weighted over true rate, and effective sample size"
    print_table(title, ["T(x)", "Anchored", "Published"], rows)
