import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from bidsight import InputError, analyze
from bidsight.cli import app
from tests.training.robust.worlds import ANCHORS, CLIENT, confounded, treatments

DOCS = Path(__file__).parents[2] / "docs" / "analyses.md"
LIFT = "lift --exposure spend --outcome sales --location"
POLICY = "policy --decision strategy --cost cost --propensity propensity"


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def parse(result):
    return json.loads(result.stdout, parse_constant=pytest.fail)


@pytest.fixture
def analyse(tmp_path):
    def analyse(frame, command, *more):
        frame.write_csv(tmp_path / "data.csv")
        return run("analyze", *command.split(), tmp_path / "data.csv", *more)

    return analyse


@pytest.fixture
def shops():
    spend, sales, points = confounded(np.random.default_rng(0), 600, 0.5, axes=2)
    return pl.DataFrame({"spend": spend, "sales": sales, "a": points[:, 0], "b": points[:, 1]})


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, tables, results = {}, {}, {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", DOCS.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for _, *words in map(shlex.split, code.splitlines()):
            tables[words[1]] = run(*words).stdout
            if words[0] == "analyze":
                assert Path(words[-1]).read_bytes().startswith(b"\x89PNG")
                results[words[1]] = parse(run(*words[:-2], "--json"))

    assert {source["source"] for source in results["outliers"]["sources"][-2:]} == {"p-4", "p-9"}
    assert "2 of 1,000 sources look corrupted" in tables["outliers"]
    assert results["locate"]["position"] == pytest.approx([700, -1200], abs=15)
    assert 0.4 < results["lift"]["low"] < 0.5 < results["lift"]["high"] < 0.6
    assert [kind["decision"] for kind in results["policy"]["kinds"]][:2] == ["bold", "safe"]
    assert "not enough data" in tables["policy"]
    assert results["contexts"]["periods"] == 7
    assert results["contexts"]["worst_regret"] <= results["contexts"]["usual_worst_regret"]
    assert results["inventory"]["areas"][0]["location"] == pytest.approx([52.5, 13.4], abs=0.15)


def test_contexts_needs_only_the_features_and_shades_first_price_bids(bundle_path, auctions):
    features = auctions.features.head(3000)
    first, second = (
        analyze.contexts(bundle_path, features, by="exchange", value=0.12, auction=auction)
        for auction in ("first", "second")
    )
    assert first.multiplier < 0.8 * second.multiplier
    assert sum(context.share for context in first.contexts) == pytest.approx(1)
    (note,) = analyze.contexts(bundle_path, features.drop("hour"), by="device", value=0.12).notes
    assert "'hour'" in note
    with pytest.raises(InputError, match="any of the model's features"):
        analyze.contexts(bundle_path, pl.DataFrame({"k": ["a", "b"] * 50}), by="k", value=0.12)


def test_users_text_stays_text_in_tables_and_pictures(analyse, shops, tmp_path):
    names = ["[bold]x[/]", "$\\frac{$", "007", "\x1b[2J"]
    shops = shops.with_columns(pl.Series("[red]", names * 150))
    table = analyse(
        shops.filter(pl.col("[red]") != names[3]), LIFT + " [red]", "--plot", tmp_path / "map.svg"
    ).stdout
    assert all(name in table for name in ["[red]", *names[:3]])
    assert names[1] in (tmp_path / "map.svg").read_text()
    assert "'\\x1b[2J'" in analyse(shops, LIFT + " [red]").stdout


def test_lift_takes_a_coordinate_region_codes_and_pandas(analyse, shops, tmp_path):
    line = parse(analyse(shops, LIFT + " a", "--json", "--plot", tmp_path / "line.png"))
    assert len(line["local"]) == 20
    regions = shops.with_columns(pl.col("a").cast(int))
    coded = analyze.lift(regions.to_pandas(), exposure="spend", outcome="sales", location="a")
    assert [area.location for area in coded.local] == list("0123456789")


@pytest.mark.parametrize(("centre", "skipped"), [((52.5, 13.4), 30), ((0.1, 0.1), 0)])
def test_zero_coordinates_far_from_the_rest_are_no_location(centre, skipped):
    seen = pl.DataFrame(np.random.default_rng(0).normal(centre, 0.3, (1000, 2)), ["lat", "lon"])
    clean = analyze.inventory(seen, location="lat,lon")
    found = analyze.inventory(pl.concat([seen, seen.head(30) * 0]), location="lat,lon")
    assert (found.skipped_rows, found.cell_size) == (skipped, clean.cell_size)
    assert sum(area.observed for area in found.areas) == 1030 - skipped


def test_rows_with_empty_cells_are_counted(analyse, shops):
    holes = shops.with_columns(shops["a"].scatter([3, 4], None), shops["sales"].scatter(9, None))
    result = analyse(holes, LIFT + " a,b", "--json")
    assert (parse(result)["rows"], parse(result)["skipped_rows"]) == (597, 3)
    assert "empty cell: 3" in result.stderr


def test_policy_leaves_out_what_is_known_only_afterwards(analyse):
    trials = treatments(np.random.default_rng(1), 5000).with_columns(won=pl.col("cost") > 0)
    assert parse(analyse(trials, POLICY, "--json"))["features"] == ["x"]
    assert parse(analyse(trials, POLICY, "--features", "won", "--json"))["features"] == ["won"]


def test_inventory_finds_a_count_column(analyse, tmp_path):
    blocks = pl.DataFrame({"km": range(30), "Impressions": range(100, 130)})
    result = parse(
        analyse(blocks, "inventory --location km", "--json", "--plot", tmp_path / "a.pdf")
    )
    assert sum(area["observed"] for area in result["areas"]) == sum(range(100, 130))


def test_locate_from_time_differences(analyse):
    ranges = np.linalg.norm(ANCHORS - CLIENT, axis=1)
    pairs = pl.DataFrame(np.hstack([ANCHORS[1:], ANCHORS[:-1]]), ["x", "y", "x2", "y2"])
    found = parse(analyse(pairs.with_columns(tdoa=np.diff(ranges) / 2e8), "locate", "--json"))
    assert found["position"] == pytest.approx(CLIENT, abs=1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (LIFT + " a,c", "has no column 'c'; its columns are spend, sales, a, b"),
        (LIFT + " a,b,sales", "one or two columns"),
        (LIFT + " a,spend", "'spend' is given twice"),
        (LIFT + " a --confidence 95", "below 1, not 95"),
        (LIFT + " a --plot map.bmp", "must end in .png"),
        ("policy --decision a --cost sales --propensity b", "row 1 (line 2), column 'b'"),
        ("inventory --location a --count spend", "is negative"),
        ("locate", "has no known points"),
    ],
)
def test_refusals(analyse, shops, command, message):
    with pytest.raises(InputError, match=re.escape(message)):
        analyse(shops, command)


def test_no_training_package_is_needed():
    code = "import sys, bidsight.analyze; sys.exit(bool({'torch', 'matplotlib'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
