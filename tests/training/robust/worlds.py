"""Small worlds with a known truth for the analyses. The benchmark draws from them too."""

import numpy as np
import polars as pl

from bidsight_training.simulator import Simulator

ANCHORS = np.array([(x, y) for x in (-10, 10, -30, 30) for y in (-10, 10)], dtype=float)
CLIENT = np.array([5.0, 5.0])


def timings(rng, rounds=100, *, differences=False):
    """Rounds to the four nearest and the four farthest anchors in turn, 15% of them delayed."""
    by_distance = ANCHORS[np.argsort(np.linalg.norm(ANCHORS - CLIENT, axis=1), kind="stable")]
    points = by_distance.reshape(2, 4, 2)[np.arange(rounds) % 2]
    ranges = np.linalg.norm(points - CLIENT, axis=2)
    truth = np.diff(ranges) if differences else 2 * ranges
    width = truth.shape[1]
    covariance = 0.81 * (np.eye(width) + (np.eye(width, k=1) + np.eye(width, k=-1)) / 3)
    noise = rng.multivariate_normal(np.zeros(width), covariance, rounds)
    late = rng.permutation(rounds)[: round(0.15 * rounds)]
    noise[late] = rng.exponential(22.5, (len(late), width))
    return {
        "anchors": points[:, -width:].reshape(-1, 2),
        "distances": (truth + noise).ravel() / (1 if differences else 2),
        "references": points[:, :-1].reshape(-1, 2) if differences else None,
        "rounds": np.repeat(np.arange(rounds), width),
    }


def confounded(rng, rows, effect, *, axes=1, slope=0.0):
    """Exposure and outcome that share a wave over space. `slope` tilts the effect across it."""
    points = rng.uniform(0, 10, (rows, axes))
    wave = (np.sqrt(2) * np.sin(2 * np.pi * points / 10)).prod(axis=1)
    exposure = wave + rng.normal(0, 0.5, rows)
    local = effect + slope * (points[:, 0] - 5)
    return exposure, local * exposure + wave + rng.normal(0, 0.2, rows), points


def reward(rng, x, treated):
    """The thesis's example 3.4: treating pays on average where x < 0.6, but is risky."""
    noise = rng.normal(size=len(x))
    return 1 + 3 * treated + x - 5 * treated * x + (1 + treated + 2 * treated * x) * noise


def treatments(rng, rows):
    """A log of that example, in which the chance of treatment rises with x."""
    x = rng.random(rows)
    chance = 0.15 + 0.7 * x
    treated = (rng.random(rows) < chance).astype(int)
    return pl.DataFrame(
        {
            "x": x,
            "strategy": treated,
            "cost": -reward(rng, x, treated),
            "propensity": np.where(treated, chance, 1 - chance),
        }
    )


def policy_costs(rng, policy, rows):
    """New requests of that example under a policy: their x, decision, cost and limit."""
    x = rng.random(rows)
    treated, limit = np.zeros(rows), np.full(rows, np.nan)
    for kind in policy.kinds:
        inside = np.ones(rows, dtype=bool)
        for end in kind.kind["x"].split(" to ") if kind.kind else ():
            inside &= x < float(end[1:]) if end[0] == "<" else x >= float(end.lstrip(">="))
        if kind.decision is not None:
            treated[inside], limit[inside] = int(kind.decision), kind.limit
    return x, treated, -reward(rng, x, treated), limit


def area_counts(rng, points, *, level=20, dispersed=False):
    """Counts around one hill in the unit square, Poisson or mixed with a gamma of shape 2."""
    mean = level * (0.2 + 2 * np.exp(-((points - 0.4) ** 2).sum(axis=1) / 0.08))
    return rng.poisson(mean * (rng.gamma(2, 0.5, len(mean)) if dispersed else 1)).astype(float)


def publisher_logs(seed, rows):
    """A simulated log and 20,000 further auctions' features, with 100 publishers in all."""
    simulator = Simulator(seed=seed)
    merged = pl.format("p-{}", pl.col("publisher").str.slice(2).cast(int) % 100)
    frames = simulator.draw(rows).log(), simulator.draw(20_000).features
    return [frame.with_columns(publisher=merged) for frame in frames]


def with_fraud(rng, log, publishers, rate=0.25):
    """The log with bots that click on that share of these publishers' wins."""
    bots = pl.col("publisher").is_in(publishers) & pl.Series(rng.random(len(log)) < rate)
    return log.with_columns(
        outcome=pl.when(bots & (pl.col("won") == 1)).then(1).otherwise("outcome")
    )
