"""Which columns become features, and of which kind."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from bidsight_training.config import Config
from bidsight_training.intake import vocabulary
from bidsight_training.loading import load_log
from bidsight_training.summary import describe_log

ROWS = 3000
RNG = np.random.default_rng(1)
RIVAL = RNG.lognormal(size=ROWS)
WON = RIVAL < 1
CLICKED = WON & (RNG.random(ROWS) < 0.1)
LOG = pl.DataFrame({"bid": 1.0, "won": WON, "price": RIVAL * WON, "outcome": CLICKED})
CODES = RNG.integers(0, 500, ROWS)
AMOUNTS = RNG.normal(size=ROWS)
COIN = RNG.random(ROWS) < 0.5


def load(name, values, **settings):
    return load_log(LOG.with_columns(pl.Series(name, values)), Config(**settings))


def pick(*choices):
    return [choices[code % len(choices)] for code in CODES]


def only(where, values):
    return [value if kept else None for kept, value in zip(where, values.tolist(), strict=True)]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("hour", CODES % 24, "category"),
        ("views", CODES, "number"),
        ("last_bid", CODES, "number"),
        ("adId", CODES, "category"),
        ("x", [f"{code:05}" for code in CODES], "category"),
        ("x", CODES + 2**60, "category"),
        ("x", AMOUNTS, "number"),
        ("x", [1e308, -np.inf, *AMOUNTS[2:]], "number"),
        ("x", ["unknown", "n/a", *map(str, AMOUNTS[2:])], "number"),
        ("x", only(COIN, AMOUNTS), "number"),
        ("x", np.arange(ROWS) / 7, "number"),
        ("os_version", pick("7.1", "7.10", "8"), "category"),
        ("x", pick("a,b", "b", "a,c", "c,b,a", "null"), "list"),
        ("x", pick("3|17", "5", "17|5", "3|5"), "list"),
        ("x", pick("Portland, OR", "Austin, TX", "Salem, OR"), "category"),
        ("x", pick(*(f"Mozilla (X11; {s}; KHTML, like Gecko)" for s in "abcdef")), "category"),
        ("never_won", ~WON & COIN, "category"),
        ("always_won", WON & COIN, "category"),
        ("is_cookie", COIN, "category"),
        ("value", AMOUNTS, "number"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_kinds(name, values, kind):
    log = load(name, values)
    assert log.facts.left_out == {}
    (feature,) = log.encoder.features
    assert feature.kind == kind
    assert np.isfinite([*feature.edges, *feature.centres]).all()


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("x", [f"r{row}" for row in range(ROWS)], "row id"),
        ("x", RNG.permutation(ROWS), "row id"),
        ("x", ["a"] * ROWS, "the same on every row"),
        ("x", [None] * ROWS, "empty"),
        ("x", only(WON & COIN, AMOUNTS), "filled on wins alone"),
        ("x", only(~WON, CODES), "filled on losses alone"),
        ("x", RIVAL * WON / 1000, "a copy of `won`"),
        ("x", np.where(WON, "ok", pick("outbid", "blocked")), "a copy of `won`"),
        ("x", CLICKED * AMOUNTS, "a copy of the outcome"),
        ("x", CLICKED & COIN, "a copy of the outcome"),
        ("x", RIVAL / 1000, "a copy of the price"),
        ("conversion", COIN, "a usual name for `outcome`"),
        ("x", [f"10.0.0.{code % 200}" for code in CODES], "IP address"),
        ("Device ID", CODES, "device id"),
        ("x", [date(2024, 1, 1) + timedelta(int(code) % 9) for code in CODES], "a date"),
        ("seen_at", 1_700_000_000 + CODES, "a time"),
        ("x", RNG.normal(size=(ROWS, 4)), "no value comes 3 times"),
        ("x", [[{"a": 1}]] * ROWS, "neither categories"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_columns_that_are_left_out(name, values, reason):
    log = load(name, values)
    assert log.ids.shape == (ROWS, 0)
    assert reason in log.facts.left_out[name]


def test_the_configuration_overrides_guesses():
    assert load("user_id", CODES, features={"user_id": "category"}).encoder.names == ("user_id",)
    assert "ignored" in load("x", CODES, features={"X": "ignore"}).facts.left_out["x"]
    log = load("floor", CODES / 1000, features={"floor": "number"})
    assert log.encoder.names == ("floor",)
    np.testing.assert_array_equal(log.floor, CODES / 1000)


def test_frequent_categories_get_rows_and_the_rest_share_one(monkeypatch):
    values = ["b"] * 2000 + ["7.0", "7", " 7"] * 331 + ["c"] * 3 + ["z", "z", "y", "x"]
    (feature,) = load("x", values).encoder.features
    assert (feature.values, feature.rare) == (("b", "7", "c"), ("z", "x", "y"))
    monkeypatch.setattr(vocabulary, "MAX_VALUES", 1)
    monkeypatch.setattr(vocabulary, "MAX_RARE", 2)
    (feature,) = load("x", values).encoder.features
    assert (feature.values, feature.rare) == (("b",), ("7", "c"))


@pytest.mark.parametrize("seed", range(20))
def test_bins_are_bounded_filled_and_keep_a_frequent_value_apart(seed):
    rng = np.random.default_rng(seed)
    values = np.append(rng.normal(size=rng.integers(1, 5000)).round(seed % 5), np.zeros(300))
    edges, centres = vocabulary.bins(values, 256)
    found = np.searchsorted(edges, values, side="right")
    assert len(centres) == len(np.unique(found)) <= 256
    np.testing.assert_array_equal(np.searchsorted(edges, centres), np.arange(len(centres)))
    assert not values[found == found[-1]].any()
    np.testing.assert_array_equal(np.searchsorted(edges, values.astype("f4"), side="right"), found)


def test_a_column_that_varies_on_wins_alone_is_kept_with_a_warning():
    log = load("viewable", WON & COIN)
    assert log.encoder.names == ("viewable",)
    assert "Warning: 'viewable' is the same on every loss" in describe_log(log)
    assert not load("viewable", WON & COIN, features={"viewable": "category"}).facts.doubts
    assert not load("viewable", COIN).facts.doubts
