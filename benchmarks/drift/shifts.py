"""How closely `utility` follows a threefold shift in one segment, and how still it is without."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from rich.table import Table
from scipy.optimize import brentq
from scipy.special import expit, logit

import bidsight
from benchmarks.drift.cases import TRAINING_AUCTIONS, WORLD
from bidsight_models.arrays import Bools
from bidsight_models.evidence import Auctions, expected_outcomes
from bidsight_models.frames import encode_frame
from bidsight_models.online import OnlineModel
from bidsight_models.scorer import Scorer
from bidsight_training.simulator import WORLDS, Shift, Simulator

SEGMENTS = (("device", "desktop"), ("device", "tablet"), ("exchange", "x-2"))
AUCTIONS = {3.0: 180_000, 1 / 3: 450_000, 1.0: 270_000}
"""How many follow each shift of the odds. A third of them are won."""
CALM_AUCTIONS, PUBLISH_EVERY, PROBES = 90_000, 3000, 2000
CLOSE, STILL = 0.2, 0.02


class Run(NamedTuple):
    odds: float
    within: bool
    """Whether the segment ends close to the truth."""
    oracle_within: bool
    """The same for one who knows the segment and the date, and holds nothing back."""
    overshoot: float
    moved: bool
    """Whether traffic without a shift ever left the bundle's utility."""


def runs(seed: int, longer: int) -> Iterator[Run]:
    """Each shift of each segment. Odd seeds have the higher outcome rate."""
    market = Simulator(WORLD if seed % 2 else WORLDS["informed"], seed)
    scorer = Scorer(bidsight.train(market.draw(TRAINING_AUCTIONS).log()))
    for (feature, value), odds in product(SEGMENTS, AUCTIONS):
        shift, model = Shift(feature=feature, value=value, odds=odds), OnlineModel(scorer)
        probes = market.draw(PROBES, shift)
        inside = (probes.features[feature] == value).to_numpy()
        ids = encode_frame(scorer.encoder, probes.features)
        plain = scorer.columns(ids)["utility"]

        means = []
        for phase, count in ((None, CALM_AUCTIONS), (shift, longer * AUCTIONS[odds])):
            features, wins, outcome = _wins(scorer, market, count, phase)
            for rows in np.array_split(np.arange(len(wins)), count // PUBLISH_EVERY):
                model.learn_outcomes(wins.take(rows), outcome[rows])
                shifts = model.correction().shifts(ids)[:, 0]
                utility = plain / (plain + (1 - plain) * np.exp(-shifts))
                means.append([utility[inside].mean(), utility[~inside].mean()])
        moves = np.abs(np.array(means) / [plain[inside].mean(), plain[~inside].mean()] - 1)
        errors = np.array(means)[:, 0] / probes.rate[inside].mean() - 1
        shifted = (features[feature] == value).to_numpy()
        oracle = expit(
            logit(plain) + _likeliest_shift(scorer, wins.take(shifted), outcome[shifted])
        )
        yield Run(
            odds,
            within=abs(errors[-1]) <= CLOSE,
            oracle_within=abs(oracle[inside].mean() / probes.rate[inside].mean() - 1) <= CLOSE,
            overshoot=max(0.0, (errors * np.sign(odds - 1)).max()),
            moved=(moves if odds == 1 else moves[:, 1]).max() > STILL,
        )


def summary(seeds: range, longer: int) -> Table:
    """One row for each shift."""
    frame = pl.DataFrame([run._asdict() for seed in seeds for run in runs(seed, longer)])
    table = Table(
        "Odds", "Runs", "Within 20%", "The oracle", "Overshoots", "Largest", "Others moved over 2%"
    )
    for (odds,), part in frame.group_by("odds", maintain_order=True):
        within = part["within"].sum(), part["oracle_within"].sum()
        counts = (len(part), *within, (part["overshoot"] > CLOSE).sum())
        largest = f"{part['overshoot'].max():.0%}"
        table.add_row(f"×{odds:.2g}", *map(str, counts), largest, str(part["moved"].sum()))
    return table


def _wins(
    scorer: Scorer, market: Simulator, count: int, shift: Shift | None
) -> tuple[pl.DataFrame, Auctions, Bools]:
    """The wins among so many new auctions: their features, themselves and their outcomes."""
    drawn = market.draw(count, shift)
    won = np.random.default_rng(0).permutation(np.flatnonzero(drawn.wins(drawn.bid)))
    features, zeros = drawn.features[won], np.zeros(len(won))
    ids = encode_frame(scorer.encoder, features)
    wins = Auctions(ids, drawn.bid[won], zeros, drawn.price[won], zeros)
    return features, wins, drawn.outcome[won] == 1


def _likeliest_shift(scorer: Scorer, wins: Auctions, outcome: Bools) -> float:
    log_odds = logit(expected_outcomes(scorer.market(wins.ids), wins))
    return float(brentq(lambda shift: expit(log_odds + shift).sum() - outcome.sum(), -5, 5))
