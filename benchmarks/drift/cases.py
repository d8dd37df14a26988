"""Streams of wins whose outcomes drift, each with a bundle trained before the drift."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit, log_expit, logit

import bidsight
from benchmarks.drift.learners import Batch, Maker
from bidsight_models.arrays import Bools, Floats
from bidsight_models.evidence import Auctions
from bidsight_models.frames import encode_frame
from bidsight_models.scorer import Scorer
from bidsight_training.simulator import WORLDS, Simulator

BATCH = 200
TRAINING_AUCTIONS = 300_000
WORLD = replace(WORLDS["informed"], outcome_rate=0.05)
DIFFUSE_SPREAD = 0.25


@dataclass(frozen=True)
class Case:
    batches: list[Batch]
    outcome: Bools
    truth: Floats
    """What predictions are judged against: the true chance where that is known."""
    oracle: Floats | None = None
    """The true shift. With it, the loss is the regret against knowing it."""

    def loss(self, make: Maker) -> float:
        """The mean log-loss of a learner that predicts each batch and then learns from it."""
        learner, shifts = make(self.batches[0].scorer), []
        for number, batch in enumerate(self.batches):
            shifts.append(learner.shifts(batch))
            learner.learn(batch, self.outcome[number * BATCH :][:BATCH])
        loss = self._log_loss(np.concatenate(shifts))
        return loss if self.oracle is None else loss - self._log_loss(self.oracle)

    def _log_loss(self, shifts: Floats) -> float:
        log_odds = np.concatenate([batch.offset for batch in self.batches]) + shifts
        return -float(np.mean(self.truth * log_odds + log_expit(-log_odds)))


def simulated(wins: int, seed: int) -> dict[str, Case]:
    """The simulator's wins, with each kind of drift from half-way on."""
    market = Simulator(WORLD, seed)
    scorer = Scorer(bidsight.train(market.draw(TRAINING_AUCTIONS).log()))
    random = np.random.default_rng(seed)
    drawn = market.draw(int(1.1 * wins / WORLD.win_rate))
    rows = random.permutation(np.flatnonzero(drawn.wins(drawn.bid)))[:wins]
    features = drawn.features[rows]
    batches = _batches(scorer, features, drawn.bid[rows], drawn.price[rows])

    def having(feature: str, value: str) -> Bools:
        return (features[feature] == value).to_numpy()

    tablet, exchange = having("device", "tablet"), having("exchange", "x-2")
    levels = [features[name].rank("dense") for name in ("region", "creative", "exchange", "device")]
    drifts = {
        "None": 0.0,
        "Segment ×3": np.log(3) * tablet,
        "Segment ×0.4": np.log(0.4) * tablet,
        "All ×0.5": np.log(0.5),
        "Mixed": np.log(0.7) + np.log(3) * tablet + np.log(0.4) * exchange,
        "Diffuse": sum(random.normal(0, DIFFUSE_SPREAD, 100)[level] for level in levels),
    }
    luck, cases = random.random(len(rows)), {}
    for name, drift in drifts.items():
        shift = drift * (np.arange(len(rows)) >= len(rows) / 2)
        chance = expit(logit(drawn.chance[rows]) + shift)
        cases[name] = Case(batches, luck < chance, chance, shift)
    return cases


def mobile(path: Path, seed: int) -> dict[str, Case]:
    """Train on half of the first day, then stream its other half and the second day.

    The file has no order within a day, so the seed shuffles each day.
    """
    log = pl.read_csv(path, infer_schema_length=None).sample(fraction=1, shuffle=True, seed=seed)
    first, second = log.sort("weekday", maintain_order=True).partition_by("weekday")
    return {"Two days": _real(first, second, seed)}


def campaigns(path: Path, seed: int) -> dict[str, Case]:
    """For each advertiser: train on half of the others' wins, then stream the rest and its own."""
    log = pl.read_csv(path, infer_schema_length=None).sample(fraction=1, shuffle=True, seed=seed)
    return {
        f"New: {name}": _real(
            log.filter(pl.col("advertiser") != name), log.filter(advertiser=name), seed
        )
        for name in log["advertiser"].unique().sort()
    }


def _real(first: pl.DataFrame, second: pl.DataFrame, seed: int) -> Case:
    scorer = Scorer(bidsight.train(first[: len(first) // 2], seed=seed))
    stream = pl.concat([first[len(first) // 2 :], second])
    bid, price = (stream[name].cast(float).to_numpy() for name in ("bidprice", "payprice"))
    clicked = stream["click"].to_numpy() == 1
    return Case(_batches(scorer, stream, bid, price), clicked, clicked * 1.0)


def _batches(scorer: Scorer, features: pl.DataFrame, bid: Floats, price: Floats) -> list[Batch]:
    ids, zeros = encode_frame(scorer.encoder, features), np.zeros(len(bid))
    wins = Auctions(ids, bid, zeros, price, zeros)
    starts = range(0, len(wins), BATCH)
    return [Batch(scorer, wins.take(slice(start, start + BATCH))) for start in starts]
