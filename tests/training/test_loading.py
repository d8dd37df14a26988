"""The column rules of a bid log."""

import mmap
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from bidsight_models.errors import InputError
from bidsight_models.reading import delimited
from bidsight_models.tables import JOINED_LOG_KEY
from bidsight_training.config import Config, read_config
from bidsight_training.intake import auctions, disk
from bidsight_training.loading import load_log

IPINYOU = Path(__file__).parents[3] / "shared/data/ipinyou"
ROWS = 2000
RNG = np.random.default_rng(0)
RIVAL = RNG.lognormal(size=ROWS).round(4)
LOG = pl.DataFrame(
    {
        "site": RNG.choice(["007", "NA", "news", "7"], ROWS),
        "hour": RNG.integers(0, 24, ROWS),
        "score": RNG.normal(size=ROWS),
        "app": RNG.random(ROWS) < 0.3,
        "tags": [RNG.choice(list("abcdef"), RNG.integers(1, 4)).tolist() for _ in range(ROWS)],
        "bid": RNG.lognormal(size=ROWS).round(4),
    }
).with_columns(won=pl.col("bid") > RIVAL)
LOG = LOG.with_columns(
    price=pl.when("won").then(pl.Series(RIVAL)),
    outcome=pl.when("won").then(pl.Series(RNG.random(ROWS) < 0.2).cast(pl.Int64)),
)
FLAT = LOG.with_columns(pl.col("tags").list.join("|"))
WON = LOG["won"].to_numpy()
WIN, LOSS = int(WON.argmax()), int(WON.argmin())
MINUTES = pl.Series("timestamp", 1.7e9 + 60 * np.arange(ROWS))


def load(frame=LOG, **settings):
    return load_log(frame, Config(**settings))


def changed(column, row, value):
    values = FLAT[column].to_list()
    values[row] = value
    return FLAT.with_columns(pl.Series(column, [None if v is None else str(v) for v in values]))


def count(log, start):
    return sum(rows for phrase, rows in log.facts.oddities.items() if phrase.startswith(start))


def assert_same(log, other):
    assert log.encoder.features == other.encoder.features
    for name in ("ids", "bid", "won", "price", "outcome", "floor", "weight"):
        np.testing.assert_array_equal(getattr(log, name), getattr(other, name))


def test_every_format_gives_the_same_log(tmp_path):
    FLAT.write_csv(tmp_path / "a.csv")
    FLAT.write_csv(tmp_path / "a.tsv", separator=";", decimal_comma=True)
    LOG.write_parquet(tmp_path / "a.parquet")
    LOG.write_ndjson(tmp_path / "a.jsonl")
    words = FLAT.with_columns(pl.col("won", "app").replace_strict({True: "Yes", False: "NO"}))
    expected = load()
    np.testing.assert_array_equal(expected.price, np.where(WON, RIVAL, np.nan))
    frames = [pd.DataFrame(LOG.to_dicts()), LOG.to_pandas(), [LOG[:500], FLAT[500:]], words]
    for source in [*tmp_path.iterdir(), *frames]:
        assert_same(load(source), expected)


def test_a_log_on_disk_equals_one_in_memory(tmp_path, monkeypatch):
    expected = load()
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 20_000)
    monkeypatch.setattr(auctions, "_CHUNK", 300)
    monkeypatch.setattr(disk, "BATCH_BYTES_IN_MEMORY", 100_000)
    monkeypatch.setattr(disk, "ARRAY_BYTES_IN_MEMORY", 100)
    FLAT.write_csv(tmp_path / "log.csv")
    log = load(tmp_path)
    assert isinstance(log.ids.base.base, mmap.mmap)
    assert_same(log, expected)


def test_usual_and_configured_names():
    names = {"bid": "Bid Price", "price": "payprice", "outcome": "CLICK", "won": "got_it"}
    log = load(LOG.rename(names), columns={"won": "got_it"})
    assert log.facts.columns == names
    assert_same(log, load())


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (changed("bid", 4, -1), r"row 5 \(line 6\), column 'bid': '-1' is negative"),
        (changed("bid", 4, None), "row 5.*an empty cell is no bid"),
        (changed("bid", 4, "inf"), "row 5.*not a finite number"),
        (changed("won", 4, "maybe"), "row 5.*'won': 'maybe' is not 1 or 0"),
        (changed("won", 4, -1), "row 5.*'won': '-1' is not 1 or 0"),
        (changed("outcome", LOSS, 1), f"row {LOSS + 1}.*outcome on a lost bid"),
        (changed("outcome", WIN, 2), "'outcome': '2' is not 1 or 0"),
        (changed("price", WIN, -1), "'price': '-1' is negative on a win"),
        (FLAT.drop("bid"), "no 'bid' column"),
        (FLAT.drop("outcome"), "no 'outcome' column"),
        (FLAT.drop("price"), "no 'price' column.*--auction first"),
        (FLAT.drop("won"), "no 'won' column"),
        (FLAT.with_columns(outcome=0), "no clicks"),
        (FLAT.with_columns(outcome="won"), "1 on every win"),
        (FLAT.filter(~WON), "no wins"),
        (FLAT.head(0), "no rows"),
        (FLAT.with_columns(pl.col("price") * 1000), "Give both as CPM"),
        (FLAT.with_columns(sample_weight=0), "'sample_weight': '0' is no weight"),
        (FLAT.with_columns(auction=pl.lit("dutch")), "Write first or second"),
        (FLAT.with_columns(timestamp=1.7e9), "shorter --attribution-window"),
        (FLAT.with_columns(MINUTES / 86400 + 25569), "spreadsheet's days"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_bad_input_gets_one_message_with_the_file(tmp_path, frame, message):
    frame.write_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=f"log.csv.*{message}"):
        load(tmp_path / "log.csv")


def test_zeros_on_losses_mean_unknown():
    assert_same(load(LOG.with_columns(pl.col("price", "outcome").fill_null(0))), load())
    assert_same(load(LOG.with_columns(pl.col("price").fill_null(-1))), load())


def test_an_empty_outcome_on_a_win_is_unknown_unless_the_log_has_no_zeros():
    assert_same(load(LOG.with_columns(pl.col("outcome").replace(0, None))), load())
    log = load(changed("outcome", WIN, None))
    assert np.isnan(log.outcome[WIN])
    assert count(log, "wins with an empty outcome") == 1


def test_without_won_every_row_is_a_win():
    assert load(LOG.filter("won").drop("won")).won.all()


def test_first_price_payments_are_no_market_prices():
    paid = LOG.with_columns(price=pl.when("won").then("bid"))
    for log in (load(paid), load(LOG.drop("price"), auction="first")):
        assert log.facts.auction == "first"
        assert np.isnan(log.price).all()
    assert load().facts.auction is None
    reported = load(auction="first")
    assert reported.facts.auction == "first"
    assert_same(reported, load())


@pytest.mark.parametrize("stated", [True, False])
def test_mixed_auctions(stated):
    first = np.arange(ROWS) % 2 == 0
    frame = LOG.with_columns(price=pl.when(pl.Series(first & WON)).then("bid").otherwise("price"))
    log = load(frame.with_columns(auction=np.where(first, "First", "2")) if stated else frame)
    assert log.facts.auction is None
    assert np.isnan(log.price[first]).all()
    assert np.isnan(log.price[WON & ~first]).mean() < 0.01


def test_open_windows_are_left_out_unless_the_learner_closed_them(tmp_path):
    frame = LOG.with_columns(MINUTES)
    log = load(frame.reverse(), attribution_window="2h")
    still_open = WON & (np.arange(ROWS) >= ROWS - 120)
    np.testing.assert_array_equal(np.isnan(log.outcome[::-1]), ~WON | still_open)
    assert count(log, "wins in the last 2h") == still_open.sum()
    frame.write_parquet(tmp_path / "joined.parquet", metadata={JOINED_LOG_KEY: "1"})
    assert_same(load(tmp_path), load())


def test_oddities_are_counted_and_kept():
    rows = [
        ("a", 2, 1, 0, 1, 0),
        ("b", 2, 1, 0.5, 0, 1),
        ("c", 2, 1, 1, 0, 1),
        ("d", 2, 1, 2, 0, 0),
        ("e", 2, 1, 3, 0, 0),
        ("f", 2, 0, 1, None, 0),
        ("a", 0, 0, None, None, 1),
        (None, 2, 1, 1, 0, 0),
        (None, 2, 1, 1, 0, 0),
    ]
    names = ["id", "bid", "won", "price", "outcome", "floor"]
    log = load(pl.DataFrame(rows, names, orient="row"))
    assert list(log.facts.oddities.values()) == [1] * 9
    np.testing.assert_array_equal(log.price, [0, 0.5, 1, 2, 3, 1, np.nan, 1, 1])


def test_a_log_for_an_existing_model_needs_no_clicks_and_not_every_feature():
    trained = load()
    log = load_log(LOG.drop("app").with_columns(outcome=0), Config(), encoder=trained.encoder)
    np.testing.assert_array_equal(log.ids[:, :3], trained.ids[:, :3])
    assert count(log, "rows with no column 'app'") == ROWS
    with pytest.raises(InputError, match="any of the model's features"):
        load_log(LOG.select("bid", "won", "outcome"), Config(), encoder=trained.encoder)


def test_extra_columns():
    log = load_log([LOG[:5], LOG[5:]], Config(), numbers=["score"], groups=["SITE"])
    assert log.encoder.names == ("site", "hour", "app", "tags")
    np.testing.assert_array_equal(log.extra["score"], LOG["score"])
    assert [log.labels["SITE"][code] for code in log.extra["SITE"]] == LOG["site"].to_list()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"cost": "bid"}}, "but not 'cost'"),
        ({"columns": {"floor": "reserve"}}, "no column 'reserve'"),
        ({"features": {"sight": "category"}}, "no column 'sight'"),
        ({"features": {"price": "number"}}, "known only after the auction"),
        ({"features": {"site": "number"}}, "'site'"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        load(LOG.with_columns(site=pl.lit("word")), **settings)


def test_config_files(tmp_path):
    path = tmp_path / "log.toml"
    path.write_text('auction = "first"\n[columns]\nbid = "offer"\n[features]\nzip = "ignore"\n')
    assert read_config(path) == Config(
        auction="first", columns={"bid": "offer"}, features={"zip": "ignore"}
    )
    for text, message in {
        "auction = first": "not TOML.*line 1",
        "sede = 1": "unknown field `sede`",
        '[features]\nzip = "text"': "'text'",
        'attribution_window = "soon"': "not a length of time",
    }.items():
        path.write_text(text)
        with pytest.raises(InputError, match=f"log.toml.*{message}"):
            read_config(path)


@pytest.mark.skipif(not IPINYOU.exists(), reason="the iPinYou logs are not here")
@pytest.mark.parametrize(
    ("name", "rows", "clicks", "features"),
    [
        ("campaigns", 17_492, 973, 15),
        ("campaigns-replayed", 17_492, 256, 15),
        ("mobile", 47_923, 305, 10),
        ("mobile-scored", 156_063, 530, 1),
    ],
)
def test_real_logs_load_as_they_are(name, rows, clicks, features):
    log = load(IPINYOU / f"{name}.csv.gz")
    assert (len(log), np.nansum(log.outcome), len(log.encoder.names)) == (rows, clicks, features)
    kinds = {f.name: f.kind for f in log.encoder.features if f.kind != "category"}
    assert kinds.items() <= {"usertag": "list", "pctr": "number"}.items()


def test_prices_and_floors_in_another_unit_get_a_warning():
    assert not load().facts.doubts
    (doubt,) = load(LOG.with_columns(pl.col("price") / 1000)).facts.doubts
    assert "price is under a hundredth of the bid" in doubt
    (doubt,) = load(LOG.with_columns(floor=100)).facts.doubts
    assert "floor is more than twice the bid" in doubt


def test_hours_taken_for_timestamps_are_named():
    with pytest.raises(InputError, match="column 'time', span 23s"):
        load(LOG.rename({"hour": "time"}))
