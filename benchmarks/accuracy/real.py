"""Replays of lower bids over iPinYou's wins. Each replay holds out another tenth of the rows."""

from functools import cache
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from benchmarks.accuracy import peers
from benchmarks.accuracy.tables import judged, print_table
from bidsight_models.scorer import Scorer
from bidsight_training.assessment import methods
from bidsight_training.assessment.methods import BIDSIGHT, INVERSE, PLAIN
from bidsight_training.assessment.metrics import log_losses
from bidsight_training.assessment.replay import replay, usual_bids
from bidsight_training.bidlog import BidLog
from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.trainer import fit

CAMPAIGNS, MOBILE = FILES = ("campaigns.csv.gz", "mobile.csv.gz")
REPLAYS = 10
KAPLAN_MEIER, XGBOOST = "Kaplan-Meier", "XGBoost, censored regression"
_SMOOTHING = 0.01
"""Every price model is mixed with this share of a uniform one, so that no price is impossible."""


@cache
def read(file: Path) -> BidLog:
    return load_log(file, Config())


def split(file: Path, seed: int, index: int):
    """The true log, its replay, the rows held out of training, and a random generator."""
    truth, random = read(file), np.random.default_rng([seed, index])
    held = np.random.default_rng(seed).permutation(len(truth)) % REPLAYS == index
    return truth, replay(truth, usual_bids(truth), random), held, random


def price_edges(prices):
    """The ends of the interval that each whole price stands for."""
    return np.array([prices - 0.5, prices + 0.5])


def price_score(cdf) -> float:
    """The mean negative log probability of the prices, from the CDF at their `price_edges`."""
    return float(-np.log((1 - _SMOOTHING) * (cdf[1] - cdf[0]) + _SMOOTHING / 301).mean())


def run(file: Path, seed: int, index: int) -> dict:
    """One replay's figures, by (measure, method)."""
    truth, replayed, held, random = split(file, seed, index)
    log = replayed.take(~held)
    scorer = Scorer(fit(log, Config(seed=seed + index)).bundle)
    rates = methods.predict_rates(scorer, log, truth.ids, random)
    rates[peers.LIGHTGBM] = peers.lightgbm_rates(log, truth.ids, peers.LIGHTGBM_REAL, random)
    figures = {}
    for method, rate in rates.items():
        losses = log_losses(truth.outcome, rate)
        figures["ratio", method] = rate[held].mean() / truth.outcome.mean()
        figures["held", method] = losses[held].mean()
        figures["lost", method] = losses[~replayed.won].mean()
    if file.name == MOBILE:
        ids, edges = truth.ids[held], price_edges(truth.price[held])
        for method, cdf in {
            BIDSIGHT: ndtr(scorer.market(ids).normal_score(edges)),
            KAPLAN_MEIER: peers.kaplan_meier_cdf(log, edges),
            XGBOOST: peers.xgboost_cdf(log, ids, edges, peers.XGBOOST, random),
        }.items():
            figures["price", method] = price_score(cdf)
    return figures


def print_results(results: dict[str, dict]) -> None:
    """`results` holds each file's mean figures."""
    print_table("Targets on iPinYou", ["Target", "Result"], _targets(*map(results.get, FILES)))
    header = ["Method", "Predicted over true clicks", "Log-loss, held out", "Log-loss, lost"]
    for name, f in results.items():
        rows = (
            [m, f"{f['ratio', m]:.3f}", f"{f['held', m]:.5f}", f"{f['lost', m]:.5f}"]
            for measure, m in f
            if measure == "ratio"
        )
        print_table(f"Clicks on `{name}`", header, rows)
    rows = ([m, f"{score:.3f}"] for (key, m), score in results[MOBILE].items() if key == "price")
    print_table(f"Prices on `{MOBILE}`", ["Method", "Negative log probability"], rows)


def _targets(campaigns: dict, mobile: dict):
    ratio = campaigns["ratio", BIDSIGHT]
    yield "Campaigns: predicted clicks within 10%", judged(f"{ratio:.3f}", abs(ratio - 1) <= 0.1)
    for method in (PLAIN, peers.LIGHTGBM, INVERSE):
        gain = campaigns["lost", method] - campaigns["lost", BIDSIGHT]
        target = f"Campaigns: log-loss on lost auctions below that of: {method}"
        yield target, judged(f"by {gain:.5f}", gain > 0)
    for measure, rows in (("held", "held-out rows"), ("lost", "lost auctions")):
        gain = mobile[measure, PLAIN] - mobile[measure, BIDSIGHT]
        target = f"Mobile: log-loss on {rows} no worse than that of the model on wins"
        yield target, judged(f"better by {gain:.5f}", round(gain, 5) >= 0)
    for method, margin in ((KAPLAN_MEIER, 0.4), (XGBOOST, 0)):
        gain = mobile["price", method] - mobile["price", BIDSIGHT]
        target = f"Mobile: price score more than {margin} better than that of: {method}"
        yield target, judged(f"by {gain:.3f}", gain > margin)
