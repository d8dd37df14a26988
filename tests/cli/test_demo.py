import os
import re
import subprocess
import tempfile
from contextlib import suppress

import psutil
import pytest

import bidsight
from bidsight.demo.service import running_service
from bidsight.demo.tour import ROUNDS, run_tour
from bidsight_models.bundle import Bundle
from tests.docs.pages import Terminal
from tests.service.harness import BIDSIGHT, serve


def figures(output, start):
    """The numbers in each row of a table that begins so."""
    rows = re.findall(rf"^ *{start} +(.*\$.*)$", output, re.MULTILINE)
    return [[float(re.sub("[$%,]", "", cell)) for cell in row.split()] for row in rows]


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """The folder and the output of a run by a user whose own settings must not reach the demo."""
    folder = tmp_path_factory.mktemp("demo")
    environment = {**os.environ, "BIDSIGHT_REDIS": f"unix://{folder}/none", "BIDSIGHT_TOKEN": "a"}
    done = subprocess.run(
        [*BIDSIGHT, "demo", "--rows", "500000"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def test_bidsight_predicts_and_earns_more_than_the_plain_model(tour):
    (plain,), (ours,), (best,) = (
        figures(tour[1], name) for name in ("Plain model", "Bidsight", "Best possible")
    )
    assert abs(ours[0] - best[0]) < abs(plain[0] - best[0]) / 2
    assert plain[2] < ours[2] < best[2]


def test_the_service_recovers_from_the_shift(tour):
    rounds = figures(tour[1], r"[\d,]+")
    assert len(rounds) == ROUNDS
    predicted, true, frozen, ours, best = rounds[-1]
    assert abs(predicted - true) < abs(rounds[0][0] - true) / 2
    assert frozen < ours < best
    assert "device = phone" in " ".join(tour[1].split())


def test_the_suggested_commands_work(tour):
    folder, output = tour
    start, ask = output.split("\n\n")[-2:]
    with Terminal(folder) as terminal:
        terminal.run(start)
        assert re.search(r'"unknown_features":0.*"best_bid":\d', terminal.run(ask))


def test_a_second_run_without_redis_says_how_to_get_the_rest(tour, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    bundle = tour[0] / "bidsight-demo" / "model"
    before = Bundle.read(bundle).manifest.version
    run_tour(bundle, 100_000)
    output = capsys.readouterr().out
    assert "Best possible" in output
    assert "redis-server" in output
    assert "curl" in output
    assert Bundle.read(bundle).manifest.version != before


def test_ctrl_c_leaves_nothing_behind(bundle_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    others = set(psutil.Process().children(recursive=True))
    with suppress(KeyboardInterrupt), running_service(bundle_path):
        started = set(psutil.Process().children(recursive=True)) - others
        raise KeyboardInterrupt
    assert len(started) >= 3  # The supervisor, a worker and Redis, and soon the learner.
    assert not any(process.is_running() for process in started)
    assert not list(tmp_path.iterdir())


def test_traffic_is_not_sent_to_a_model_of_another_market(auctions, tmp_path):
    bidsight.train(auctions.log().head(5000).rename({"publisher": "site"}), tmp_path / "model")
    with serve(tmp_path / "model", learning=False) as service:
        command = [*BIDSIGHT, "demo", "traffic", service.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1
        assert "not from the demo's market" in done.stderr
        assert service.metric("bidsight_request_errors_total", route="events") == 0
