"""How closely `utility` follows a threefold shift in one segment, and how still it is without."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from rich.table import Table

import bidsight
from benchmarks.drift.cases import TRAINING_AUCTIONS, WORLD
from bidsight_models.evidence import Auctions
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
    overshoot: float
    moved: bool
    """Whether traffic without a shift ever left the bundle's utility."""


def runs(seed: int) -> Iterator[Run]:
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
        for phase, count in ((None, CALM_AUCTIONS), (shift, AUCTIONS[odds])):
            for _ in _teach(model, scorer, market, count, phase):
                shifts = model.correction().shifts(ids)[:, 0]
                utility = plain / (plain + (1 - plain) * np.exp(-shifts))
                means.append([utility[inside].mean(), utility[~inside].mean()])
        moves = np.abs(np.array(means) / [plain[inside].mean(), plain[~inside].mean()] - 1)
        errors = np.array(means)[:, 0] / probes.rate[inside].mean() - 1
        yield Run(
            odds,
            within=abs(errors[-1]) <= CLOSE,
            overshoot=max(0.0, (errors * np.sign(odds - 1)).max()),
            moved=(moves if odds == 1 else moves[:, 1]).max() > STILL,
        )


def summary(seeds: range) -> Table:
    """One row for each shift."""
    frame = pl.DataFrame([run._asdict() for seed in seeds for run in runs(seed)])
    table = Table("Odds", "Runs", "Within 20%", "Overshoots", "Largest", "Others moved over 2%")
    for (odds,), part in frame.group_by("odds", maintain_order=True):
        counts = (len(part), part["within"].sum(), (part["overshoot"] > CLOSE).sum())
        largest = f"{part['overshoot'].max():.0%}"
        table.add_row(f"×{odds:.2g}", *map(str, counts), largest, str(part["moved"].sum()))
    return table


def _teach(
    model: OnlineModel, scorer: Scorer, market: Simulator, count: int, shift: Shift | None
) -> Iterator[None]:
    """Teach the outcomes of so many new auctions, and pause whenever it would publish."""
    drawn = market.draw(count, shift)
    won = np.random.default_rng(0).permutation(np.flatnonzero(drawn.wins(drawn.bid)))
    ids, zeros = encode_frame(scorer.encoder, drawn.features[won]), np.zeros(len(won))
    wins = Auctions(ids, drawn.bid[won], zeros, drawn.price[won], zeros)
    for rows in np.array_split(np.arange(len(won)), count // PUBLISH_EVERY):
        model.learn_outcomes(wins.take(rows), drawn.outcome[won[rows]] == 1)
        yield
