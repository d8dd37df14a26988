"""Simulated auctions whose truth is known, for the demo, the tests and the benchmarks.

The formulas differ from the estimator's on purpose: effects interact, numbers act through curves,
and outcomes depend on a hidden signal rather than on the price.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import expit, ndtr

from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_training.worlds import WORLDS, Shift, World

__all__ = ["WORLDS", "Auctions", "Shift", "Simulator", "World"]

_START = datetime(2026, 1, 5, tzinfo=UTC).timestamp()
_WEEK = 7 * 86_400
_MEDIAN_PRICE = 2.0
_GUMBEL_SCALE = np.sqrt(6) / np.pi
# Each category's levels, and the spread of its effects on outcome, log price and log bid.
CATEGORIES = {
    "publisher": ([f"p-{level}" for level in range(1, 1001)], (0.40, 0.30, 0.26)),
    "region": ([f"r-{level}" for level in range(1, 41)], (0.20, 0.15, 0.18)),
    "creative": ([f"c-{level}" for level in range(1, 21)], (0.30, 0.0, 0.18)),
    "exchange": ([f"x-{level}" for level in range(1, 6)], (0.15, 0.20, 0.18)),
    "device": (["phone", "desktop", "tablet", "tv"], (0.25, 0.15, 0.18)),
}


@dataclass(frozen=True)
class Auctions:
    """Auctions with all that a bidder never sees. Prices are CPM."""

    world: World
    features: pl.DataFrame
    time: Floats
    bid: Floats
    """What the logging policy bid."""
    usual_log_bid: Floats
    rival: Floats
    floor: Floats
    outcome: Ints
    """What would follow if the ad were shown."""
    chance: Floats
    """P(outcome) given the features and the hidden signal."""
    log_odds: Floats
    location: Floats
    scale: Floats

    @property
    def price(self) -> Floats:
        """The market price."""
        return np.maximum(self.rival, self.floor)

    @property
    def rate(self) -> Floats:
        """P(outcome) given the features alone: what `utility` estimates."""
        return _rate(self.world, self.log_odds)

    def wins(self, bid: Floats) -> Bools:
        """Which auctions these bids win."""
        return (bid > self.rival) & (bid >= self.floor)

    def profit(self, bid: Floats, value: float) -> float:
        """What these bids earn in all, counting outcomes by their chance to cut the noise."""
        paid = bid if self.world.auction == "first" else self.price
        return float(np.sum(value * self.chance - paid / 1000, where=self.wins(bid)))

    def best_bids(self, value: float) -> Floats:
        """The bids of a bidder who knows the market's formulas, but not the hidden signal."""
        world, edges = self.world, np.linspace(-4, 6, 121)
        signals, shares = signal_levels(world)
        noise = (edges - world.rivals_know * signals[:, None]) / np.sqrt(1 - world.rivals_know**2)
        below = shares[:, None] * noise_cdf(world, noise)
        wins = below.sum(axis=0)
        log_rivals: Floats = self.location[:, None] + self.scale[:, None] * edges
        rivals: Floats = np.exp(log_rivals)
        bids: Floats = np.maximum(rivals, self.floor[:, None])
        if world.auction == "first":
            cost = bids * wins
        else:
            between = np.sqrt(bids[:, 1:] * bids[:, :-1])
            middles = np.concatenate([bids[:, :1], between], axis=1)
            cost = (middles * np.diff(wins, prepend=0)).cumsum(axis=1)
        gain = 1000 * value * expit(self.log_odds[:, None] + world.signal * signals) @ below - cost
        return np.where(gain.max(axis=1) > 0, bids[np.arange(len(bids)), gain.argmax(axis=1)], 0)

    def log(self) -> pl.DataFrame:
        """The bid log that the logging policy would have kept."""
        won = self.wins(self.bid)
        paid = self.bid if self.world.auction == "first" else self.price
        frame = self.features.select(
            pl.format("a{}", pl.int_range(pl.len())).alias("id"),
            pl.from_epoch(pl.Series(self.time.astype(np.int64)))
            .dt.replace_time_zone("UTC")
            .alias("timestamp"),
            pl.all(),
            auction=pl.lit(self.world.auction),
            floor=self.floor,
            bid=self.bid,
            won=won.astype(np.int8),
            price=pl.Series(np.where(won, paid, np.nan), nan_to_null=True),
            outcome=pl.Series(self.outcome).set(pl.Series(~won), None),
        )
        return frame if self.world.floor_share else frame.drop("floor")

    def truth(self) -> pl.DataFrame:
        """What the log hides, in the log's order."""
        columns = {
            "true_utility": self.rate,
            "true_price": self.price,
            "true_outcome": self.outcome,
        }
        return pl.DataFrame(columns).insert_column(0, self.log()["id"])


class Simulator:
    """One market. The seed fixes its effects, and every `draw` gives new auctions from it."""

    def __init__(self, world: World = WORLDS["informed"], seed: int = 0) -> None:
        self.world = world
        self._random = random = np.random.default_rng(seed)
        self.effects = {
            name: random.normal(size=(len(levels), 4)) * (*spreads, 0.08)
            for name, (levels, spreads) in CATEGORIES.items()
        }
        """For each level of a category: its own effects on outcome, price, bid and price spread."""
        self._pairs = random.normal(size=(4, 5, 4)) * (0.12, 0.08, 0, 0)
        # A pilot sets the levels that give the world's outcome rate and win rate.
        self._intercept = self._bid_level = 0.0
        pilot = self.draw(40_000)
        self._intercept = brentq(
            lambda level: _rate(world, pilot.log_odds + level).mean() - world.outcome_rate, -30, 10
        )
        self._bid_level = float(np.quantile(np.log(pilot.rival / pilot.bid), world.win_rate))
        self.value = float(f"{pilot.price.mean() / world.outcome_rate / 1000:.2g}")
        """A value of one outcome at which the average auction just breaks even."""

    def draw(self, rows: int, shift: Shift | None = None) -> Auctions:
        """A week of auctions."""
        world, random = self.world, self._random
        time = _START + np.sort(random.uniform(0, _WEEK, rows))
        features, effects = self._draw_features(time)
        quality, price, bid, spread = effects.T
        location = np.log(_MEDIAN_PRICE) + world.feature_prices * (price + 0.35 * quality)
        usual_bid = self._bid_level + world.feature_prices * (bid + 0.6 * price + 0.5 * quality)
        scale = world.price_spread * np.exp(world.feature_prices * spread)
        log_odds = self._intercept + quality
        if shift:
            inside = (features[shift.feature].cast(pl.String) == shift.value).to_numpy()
            log_odds = log_odds + inside * np.log(shift.odds)
            location = location + inside * np.log(shift.price)

        signal = self._draw_signal(rows)
        noise = random.normal(size=rows)
        if world.skewed:
            noise = _GUMBEL_SCALE * (random.gumbel(size=rows) - np.euler_gamma)
        rival = np.exp(location + scale * _mix(signal, noise, world.rivals_know))
        jitter = world.jitter * _mix(signal, random.normal(size=rows), world.we_know)
        floor = random.choice([0.5, 1.0, 1.5], rows) * (random.random(rows) < world.floor_share)
        chance = expit(log_odds + world.signal * signal)
        return Auctions(
            world=world,
            features=features,
            time=time,
            bid=np.exp(usual_bid + jitter).round(5),
            usual_log_bid=usual_bid,
            rival=rival.round(5),
            floor=floor,
            outcome=(random.random(rows) < chance).astype(np.int8),
            chance=chance,
            log_odds=log_odds,
            location=location,
            scale=scale,
        )

    def _draw_signal(self, rows: int) -> Floats:
        if self.world.signal_share is None:
            return self._random.normal(size=rows)
        levels, shares = signal_levels(self.world)
        return self._random.choice(levels, rows, p=shares)

    def _draw_features(self, time: Floats) -> tuple[pl.DataFrame, Floats]:
        """The features, and their summed effects on outcome, price, bid and price spread."""
        random, rows = self._random, len(time)
        effects = np.zeros((rows, 4))
        codes, columns = {}, {}
        for name, (levels, _) in CATEGORIES.items():
            zipf = 1 / np.arange(1, len(levels) + 1) ** 1.1
            codes[name] = random.choice(len(levels), rows, p=zipf / zipf.sum())
            columns[name] = pl.Series(levels).gather(codes[name])
            effects += self.effects[name][codes[name]]
        effects += self._pairs[codes["device"], codes["exchange"]]
        hour = (time // 3600 % 24).astype(np.int64)
        viewability = random.beta(4, 2.5, rows).round(3)
        days_since_visit = random.lognormal(1.5, 1, rows).round(2)
        effects += np.outer(np.cos((hour - 20) * np.pi / 12), (0.15, 0.12, 0, 0.03))
        effects += np.outer(np.tanh(4 * (viewability - 0.6)), (0.4, 0.15, 0, 0))
        effects += np.outer(np.exp(-days_since_visit / 3) - 0.3, (0.9, 0, 0, 0.1))
        numbers = {"hour": hour, "viewability": viewability, "days_since_visit": days_since_visit}
        return pl.DataFrame(columns | numbers), effects


def _mix(signal: Floats, noise: Floats, correlation: float) -> Floats:
    mixed: Floats = correlation * signal + np.sqrt(1 - correlation**2) * noise
    return mixed


def signal_levels(world: World) -> tuple[Floats, Floats]:
    """The hidden signal's values and their shares: exact if it is on/off, else a quadrature."""
    if (share := world.signal_share) is not None:
        levels = np.array([-share, 1 - share]) / np.sqrt(share * (1 - share))
        return levels, np.array([1 - share, share])
    levels, weights = np.polynomial.hermite_e.hermegauss(15)
    return levels, weights / weights.sum()


def noise_cdf(world: World, noise: Floats) -> Floats:
    """The distribution of the part of the log price that the hidden signal leaves open."""
    below: Floats = (
        np.exp(-np.exp(-noise / _GUMBEL_SCALE - np.euler_gamma)) if world.skewed else ndtr(noise)
    )
    return below


def _rate(world: World, log_odds: Floats) -> Floats:
    rate = np.zeros(len(log_odds))
    for level, share in zip(*signal_levels(world), strict=True):
        rate += share * expit(log_odds + world.signal * level)
    return rate
