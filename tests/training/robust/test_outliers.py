import numpy as np
import polars as pl
import pytest

import bidsight
from bidsight import InputError, analyze
from tests.training.robust.worlds import publisher_logs, with_fraud

FRAUDS = ["p-3", "p-20", "p-41", "p-62", "p-83"]


@pytest.fixture(scope="module")
def logs():
    return publisher_logs(11, 100_000)


@pytest.fixture(scope="module")
def log(logs):
    return logs[0].drop("id", "timestamp")


def findings(log):
    sources = analyze.outliers(log, by="publisher").sources
    return {source.source: source.finding for source in sources if source.finding}


def test_click_fraud_ranks_last(log):
    sources = analyze.outliers(
        with_fraud(np.random.default_rng(0), log, FRAUDS), by="publisher"
    ).sources
    weights = [source.weight for source in sources]
    assert {source.source: source.finding for source in sources[-5:]} == dict.fromkeys(
        FRAUDS, "click rate"
    )
    assert weights == sorted(weights, reverse=True)
    assert np.mean(weights) == pytest.approx(1)
    assert weights[-5] < 0.1 < 0.8 < weights[-6]


def test_a_clean_log_keeps_even_weights(log):
    weights = [source.weight for source in analyze.outliers(log, by="publisher").sources]
    assert weights == pytest.approx([1] * 100, abs=0.01)


def test_broken_price_feeds(log):
    price = pl.col("price")
    feeds = {"p-2": price * 100, "p-10": price / 1000, "p-30": price * 0, "p-50": price * 0 + 1.3}
    for name, broken in feeds.items():
        log = log.with_columns(
            price=pl.when(pl.col("publisher") == name).then(broken).otherwise(price)
        )
    found = findings(log)
    assert found.keys() == feeds.keys()
    assert [found["p-2"], found["p-50"]] == ["price level", "price spread"]


def test_a_column_that_only_renames_the_source_does_not_excuse_it(log):
    log = with_fraud(np.random.default_rng(1), log, FRAUDS)
    assert findings(log.with_columns(domain=pl.col("publisher") + ".com")).keys() == set(FRAUDS)


def test_a_format_that_is_clicked_more_everywhere_is_no_fraud(log):
    rng = np.random.default_rng(2)
    video = log["publisher"].is_in(FRAUDS) | pl.Series(rng.random(len(log)) < 0.1)
    clicks = video & (log["won"] == 1) & pl.Series(rng.random(len(log)) < 0.2)
    log = log.with_columns(video=video, outcome=pl.when(clicks).then(1).otherwise("outcome"))
    assert not findings(log)


def test_tiny_sources_are_not_condemned_for_luck(log):
    lucky = log.filter(won=1).head(7).with_columns(publisher=pl.Series(list("abbcccc")))
    lucky = lucky.with_columns(outcome=pl.Series([1, 1, 1, 1, 1, 0, 0], dtype=pl.Int8))
    log = pl.concat([with_fraud(np.random.default_rng(3), log, FRAUDS), lucky])
    assert findings(log).keys() == set(FRAUDS)


def test_a_first_price_log_is_judged_by_its_clicks(log):
    log = with_fraud(np.random.default_rng(4), log, FRAUDS).drop("auction")
    assert findings(log.with_columns(price=pl.when(won=1).then("bid"))).keys() == set(FRAUDS)


def test_too_few_sources_are_refused(log):
    with pytest.raises(InputError, match=r"not enough data.*'device'.* has 4"):
        analyze.outliers(log, by="device")


def test_robust_training_removes_most_of_the_harm_and_spares_a_clean_log(logs, log):
    def utility(log, **settings):
        return bidsight.Scorer(bidsight.train(log, **settings)).score(logs[1])["utility"].to_numpy()

    fraud = with_fraud(np.random.default_rng(5), log, FRAUDS)
    clean, harmed, mended = utility(log), utility(fraud), utility(fraud, robust_by="publisher")
    assert np.abs(mended - clean).mean() < 0.25 * np.abs(harmed - clean).mean()
    at_frauds = logs[1]["publisher"].is_in(FRAUDS).to_numpy()
    assert mended[at_frauds].mean() < 2 * clean[at_frauds].mean() < harmed[at_frauds].mean() / 2
    assert utility(log, robust_by="publisher").mean() == pytest.approx(clean.mean(), rel=0.02)
