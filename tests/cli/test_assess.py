import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

import bidsight
from bidsight.cli import app
from bidsight_training.simulator import WORLDS, Simulator


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_evaluate_prints_the_verdict_and_a_table(auctions, bundle_path):
    auctions.log().head(30_000).with_columns(**{"[red]": 0.1}).write_csv("log.csv")
    before = (bundle_path / "report.html").read_bytes()
    lines = run("evaluate", bundle_path, "log.csv", "--predictions", "[red]").splitlines()
    assert lines[0].startswith("On the wins, `[red]` is")
    assert sum("[red]" in line and "0.5000" in line for line in lines) == 2
    assert "too high on all traffic" in Path("evaluation-report.html").read_text()
    assert (bundle_path / "report.html").read_bytes() == before


def test_evaluate_prints_json_alone_and_needs_no_training_extra(bundle_path, log_path):
    absent = "sys.modules.update(dict.fromkeys(['torch', 'onnx', 'matplotlib', 'jinja2']))"
    command = [sys.executable, "-c", f"import sys; {absent}; import bidsight.__main__"]
    command += ["evaluate", bundle_path, log_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = json.loads(done.stdout, parse_constant=pytest.fail)
    assert printed == msgspec.to_builtins(bidsight.evaluate(bundle_path, log_path))
    assert "No report is written" in done.stderr


def test_a_report_never_replaces_a_log_or_a_bundles_report(bundle_path, log_path):
    for report, reason in ((log_path, "ends in .html"), (bundle_path / "report.html", "a bundle")):
        with pytest.raises(bidsight.InputError, match=reason):
            run("evaluate", bundle_path, log_path, "--report", report)


def test_backtest_prints_the_ranking_as_json_and_the_same_for_the_same_seed():
    log = Simulator(replace(WORLDS["informed"], outcome_rate=0.1)).draw(3000).log()
    log.write_parquet("log.parquet")
    printed = run("backtest", "log.parquet", "--json", "--seed", 3, "--report", "out/page.html")
    result = json.loads(printed, parse_constant=pytest.fail)
    losses = [round(method["log_loss"], 5) for method in result["methods"]]
    assert len(losses) == 5
    assert losses == sorted(losses)
    assert result["verdict"] == "too small to tell"
    assert result == msgspec.to_builtins(bidsight.backtest("log.parquet", seed=3))
    assert "Inverse win probability" in Path("out/page.html").read_text()


def test_backtest_says_when_a_log_is_too_small(auctions):
    auctions.log().head(3000).write_csv("log.csv")
    assert run("backtest", "log.csv").startswith("The log is too small to tell.")
    assert Path("backtest-report.html").is_file()
