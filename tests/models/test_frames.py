"""Scoring frames and files."""

import csv

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from bidsight.cli import app
from bidsight_models import frames, tables
from bidsight_models.errors import InputError
from bidsight_models.exporting import score_files
from bidsight_models.reading import delimited
from bidsight_models.scorer import Scorer

ROWS = 300


@pytest.fixture(scope="module")
def scorer(bundle_path):
    return Scorer(bundle_path)


@pytest.fixture
def features(auctions):
    return auctions.features.head(ROWS)


def test_a_frame_scores_as_its_requests(scorer, features, monkeypatch):
    monkeypatch.setattr(frames, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(tables, "BATCH_ROWS", 200)
    rng = np.random.default_rng(0)
    terms = pl.DataFrame(
        {
            name: np.where(rng.random(ROWS) < 0.3, np.nan, rng.uniform(0, 2, ROWS))
            for name in ("bid", "value", "floor", "max_bid")
        }
    ).fill_nan(None)
    terms = terms.with_columns(id=pl.row_index(), auction=rng.choice(["first", "second"], ROWS))
    requests = terms.with_columns(features=features.to_struct())
    expected = pl.DataFrame(scorer.score(requests.to_dicts(), value=0.1))
    for frame in (features.hstack(terms), requests):
        scores = scorer.score(frame, value=0.1)
        assert_frame_equal(scores, expected, check_dtypes=False, rel_tol=1e-4)


def test_pandas_gives_pandas_with_its_index(scorer, features):
    frame = features.to_pandas().iloc[::-3]
    scores = scorer.score(frame)
    assert scores.index.equals(frame.index)
    np.testing.assert_allclose(scores["utility"], scorer.score(features)["utility"][::-3], 1e-5)


def test_an_empty_frame_keeps_the_columns(scorer, features):
    assert scorer.score(features.head(0)).schema == scorer.score(features).schema


def test_wins_with_an_outcome_get_their_weight(scorer, features):
    frame = features.head(4).with_columns(
        won=pl.Series([1, 1, 0, 1]), click=pl.Series([1, 0, 0, None])
    )
    scores = scorer.score(frame)
    expected = [scores["weight_positive"][0], scores["weight_negative"][1], None, None]
    assert scores["weight"].to_list() == expected


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ({"bid": -1.0}, None, "row 1, column 'bid': -1.0 is negative"),
        ({}, float("nan"), "value must be between"),
        ({"auction": None}, 0.1, "needs the kind of auction"),
    ],
)
def test_bad_terms_are_named(scorer, features, column, value, message, monkeypatch):
    monkeypatch.setattr(Scorer, "needs_auction", True)
    with pytest.raises(InputError, match=message):
        scorer.score(features.with_columns(**column), value)


@pytest.mark.parametrize("name", ["scores.csv", "new/scores.PARQUET"])
def test_the_command_writes_every_row_in_order(
    scorer, bundle_path, auctions, tmp_path, name, monkeypatch
):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 4000)
    absent = scorer.encoder.names[0]
    log = auctions.log().head(ROWS).drop(absent).with_columns(auction=pl.lit("first"))
    log.drop("auction").write_csv(tmp_path / "log.csv")
    out = tmp_path / name
    command = ["score", bundle_path, tmp_path / "log.csv", "--out", out, "--value", 0.2]
    result = CliRunner().invoke(app, [*map(str, command), "--auction", "first"])
    assert result.exit_code == 0, result.exception
    assert f"{ROWS} rows with no column {absent!r}" in result.stderr
    scores = pl.read_csv(out) if out.suffix == ".csv" else pl.read_parquet(out)
    assert_frame_equal(scores, scorer.score(log, 0.2), check_dtypes=False, rel_tol=1e-4)


def test_ids_stay_text_in_a_spreadsheet(scorer, features, tmp_path):
    ids = ["=1+1", "@x", "+1", "-a", "-12", "007"]
    features.head(6).with_columns(id=pl.Series(ids)).write_parquet(tmp_path / "in.parquet")
    score_files(scorer, [tmp_path / "in.parquet"], tmp_path / "out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["id"] for row in rows] == ["'=1+1", "'@x", "'+1", "'-a", "-12", "007"]


def test_a_row_of_missing_features_is_scored(scorer, features, tmp_path):
    pl.concat([features.head(2), features.clear(1)]).write_csv(tmp_path / "in.csv")
    score_files(scorer, [tmp_path / "in.csv"], tmp_path / "out.csv")
    unknown = pl.read_csv(tmp_path / "out.csv")["unknown_features"]
    assert unknown.to_list() == [0, 0, len(scorer.encoder.names)]


@pytest.mark.parametrize(
    ("sources", "out", "message"),
    [
        (["good.csv"], "good.csv", "one of the files to score"),
        (["good.csv"], "out.xlsx", "ends in .csv"),
        (["good.csv", "other.csv"], "old.csv", "other.csv has no column for any"),
        (["header.csv"], "old.csv", "no rows"),
    ],
)
def test_a_failed_run_changes_nothing(scorer, features, tmp_path, sources, out, message):
    features.write_csv(tmp_path / "good.csv")
    features.head(0).write_csv(tmp_path / "header.csv")
    (tmp_path / "other.csv").write_text("colour\nred\n")
    (tmp_path / "old.csv").write_text("earlier scores")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        score_files(scorer, [tmp_path / name for name in sources], tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
