import subprocess
import sys
from importlib.metadata import version

import polars as pl
import pytest
from typer.testing import CliRunner

import bidsight
from bidsight.cli import app


def run(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "bidsight", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.jsonl", "a.parquet"])
def test_a_simulated_log_trains_as_it_is(tmp_path, name):
    log, runner = tmp_path / name, CliRunner()
    assert runner.invoke(app, ["simulate", "--out", str(log), "--rows", "3000"]).exit_code == 0
    assert (tmp_path / name.replace("a.", "a.truth.", 1)).exists()
    result = runner.invoke(app, ["train", str(log), "--out", str(tmp_path / "model")])
    assert "Read 3,000 bids" in result.stdout
    assert "Left out" not in result.stdout
    assert bidsight.Scorer(tmp_path / "model").version in result.stdout


def test_a_bad_log_ends_in_one_message(tmp_path):
    log = tmp_path / "bids.csv"
    log.write_text("site,bid,won,outcome\na,1,1,1\nb,-2,1,0\n")
    result = run("train", log, "--out", tmp_path / "model")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert all(word in result.stderr for word in ("bids.csv", "'bid'", "-2"))
    assert not (tmp_path / "model").exists()


def test_two_torchrun_processes_match_one(auctions, log_path, bundle_path, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = run(
        "train", log_path, "--out", tmp_path / "model", launcher=[*launcher, "--nproc-per-node=2"]
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote model") == 1
    one, two = (
        bidsight.Scorer(path).score(auctions.features).select("utility", "price_mean")
        for path in (bundle_path, tmp_path / "model")
    )
    assert max((one / two).select(pl.all().log().abs().mean()).row(0)) < 0.02


def test_the_public_names():
    assert all(hasattr(bidsight, name) for name in bidsight.__all__)
    assert {"Scorer", "train", "BidsightError"} <= set(bidsight.__all__)


def test_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"bidsight {version('bidsight')}\n")


def test_an_unwritable_place_is_refused_before_the_log_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bidsight.InputError, match=r"can't be written.*it is a file"):
        bidsight.train("absent.csv", tmp_path / "file" / "model")
