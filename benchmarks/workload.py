"""The speed benchmarks' traffic: 16 categorical features, two of them with 100,000 values.

The features are named by their OpenRTB paths, so one model answers every request format.
"""

import hashlib
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

import bidsight

CACHE = Path(tempfile.gettempdir()) / "bidsight-benchmarks"
TRAINING_ROWS = 400_000
VALUE = 0.15

FEATURES = {
    "site.domain": 100_000,
    "imp.tagid": 100_000,
    "site.publisher.id": 10_000,
    "device.geo.city": 5_000,
    "device.model": 2_000,
    "device.geo.region": 500,
    "device.carrier": 200,
    "device.make": 100,
    "device.osv": 60,
    "device.geo.country": 50,
    "device.language": 30,
    "imp.displaymanager": 12,
    "device.os": 6,
    "user.gender": 3,
    "campaign": 300,
    "creative": 3_000,
}
"""How many values each has. The last two are the bidder's own."""


def make_log(rows: int, seed: int = 0) -> pl.DataFrame:
    """A second-price bid log in which rivals bid more where clicks are likelier."""
    world, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    features, appeal, demand = {}, np.zeros(rows), np.zeros(rows)
    for name, size in FEATURES.items():
        # Half of the traffic is spread evenly, so that the whole table is used, and half is skewed.
        codes = (size * rng.random(rows) ** rng.choice([1, 4], rows)).astype(np.int64)
        features[name] = name.rpartition(".")[2][:3] + "-" + pl.Series(codes).cast(pl.String)
        appeal += world.normal(0, 0.2, size)[codes]
        demand += world.normal(0, 0.1, size)[codes]
    hidden = rng.normal(size=rows)
    price = np.exp(0.5 + demand + 0.3 * appeal + 0.5 * hidden)
    bid = np.exp(rng.normal(0.5, 0.7, rows))
    clicked = rng.random(rows) < expit(-4 + appeal + 0.4 * hidden)
    log = pl.DataFrame({**features, "bid": bid.round(3), "won": bid > price})
    return log.with_columns(
        price=pl.when("won").then(pl.Series(price.round(3))),
        outcome=pl.when("won").then(pl.Series(clicked).cast(pl.Int8)),
    )


def make_requests(count: int, seed: int = 1) -> list[dict]:
    """Scoring requests with features alone, drawn like the log's rows."""
    return [{"features": row} for row in make_log(count, seed).select(*FEATURES).to_dicts()]


def as_openrtb(features: dict[str, str], request_id: str) -> dict:
    """A bid request with one impression that holds these features."""
    impression = {"id": "1", "banner": {"w": 300, "h": 250, "pos": 1}, "secure": 1}
    request = {"id": request_id, "at": 2, "cur": ["USD"], "imp": impression}
    for name, value in features.items():
        *parents, key = (name if "." in name else f"ext.bidsight.features.{name}").split(".")
        node = request
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return request | {"imp": [impression]}


@cache
def bundle_path() -> Path:
    """A bundle trained on the log. It is kept until this file or the estimator changes."""
    here = Path(__file__)
    sources = [here, *sorted(here.parents[1].glob("training/bidsight_training/estimator/*.py"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    path = CACHE / f"bundle-{digest[:8]}"
    if not path.exists():
        kinds = dict.fromkeys(FEATURES, "category")
        log = make_log(TRAINING_ROWS)
        bidsight.train(log, out=path, features=kinds, auction="second", random_bids=True)
    return path


if __name__ == "__main__":
    print(bundle_path())
