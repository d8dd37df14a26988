"""Learning as users meet it: through `bidsight serve`, HTTP and a real Redis."""

import random
import stat
import subprocess
from contextlib import ExitStack

import httpx
import numpy as np
import polars as pl
import psutil
import pytest

from bidsight_models.bundle import Bundle
from bidsight_service.learning.notices import sign
from bidsight_training.simulator import Shift
from tests.service.harness import BIDSIGHT, serve, wait_for
from tests.service.learning.parts import (
    events_for,
    learn,
    learned,
    learner_of,
    post,
    redis_of,
    requests_for,
)

WINDOW = ("--attribution-window", "2s")


def feed(service, market, batches, shift=None):
    """Score and bid. Each batch's outcomes come with the next one's bids."""
    delayed, totals = [], np.zeros(2, int)
    for batch in range(batches):
        auctions, prefix = market.draw(4000, shift), f"{shift is None}-{batch}-"
        service.score(requests_for(auctions, prefix))
        events, outcomes = events_for(auctions, prefix)
        assert post(service, events + delayed).json() == {"accepted": len(events + delayed)}
        delayed = outcomes
        totals += len(events) - 4000, len(outcomes)
        yield totals
    post(service, delayed).raise_for_status()


def test_utility_stays_put_without_a_shift_and_follows_a_threefold_one(bundle_path, market):
    shift = Shift(feature="device", value="phone", odds=3)
    probe = market.draw(1000, shift)
    phones = (probe.features["device"] == "phone").to_numpy()
    with serve(bundle_path, *WINDOW) as service:

        def utility():
            requests = [{"features": row} for row in probe.features.to_dicts()]
            return np.array([result["utility"] for result in service.score(requests)])

        frozen = utility()
        *_, calm = feed(service, market, 12)
        online = learned(service)
        assert (online["state"], online["wins"], online["outcomes"]) == ("learning", *calm)
        assert np.abs(utility() / frozen - 1).max() < 0.02

        truth = probe.rate[phones].mean()
        path = [utility()[phones].mean() / truth for _ in feed(service, market, 25, shift)]
        online = service.status()["online"]
        path.append(utility()[phones].mean() / truth)
        while online["pending"]:
            online = service.status()["online"]
            path.append(utility()[phones].mean() / truth)
        assert path[0] < 0.5
        assert path[-1] > 0.8
        assert max(path) < 1.2
        assert utility()[~phones].mean() == pytest.approx(frozen[~phones].mean(), rel=0.15)
        assert service.metric("bidsight_learned_total", type="win") == online["wins"]
        assert service.metric("bidsight_online_largest_outcome_shift") > 0.5


def gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(running, processes)))


def test_kill_9_of_any_part_neither_loses_nor_repeats_an_event(bundle_path, market, tmp_path):
    chance, state = random.Random(0), tmp_path / ("a long name " * 12)
    victims = ["learner", "redis", "service", "redis", "learner", "service"]
    chance.shuffle(victims)
    wins = outcomes = rows = 0
    with ExitStack() as stack:

        def start():
            return stack.enter_context(serve(bundle_path, *WINDOW, "--state", state))

        def accepted(events):
            try:
                return post(service, events).status_code == 202
            except httpx.TransportError:
                return False

        service, everything = start(), []
        assert stat.S_IMODE((state / "redis").stat().st_mode) == 0o700
        for victim in victims:
            for _ in range(chance.randint(3, 12)):
                auctions, prefix = market.draw(500), f"{rows}-"
                service.score(requests_for(auctions, prefix))
                events, clicks = events_for(auctions, prefix)
                wait_for(lambda sent=events + clicks: accepted(sent))
                everything.append(events + clicks)
                wins, outcomes, rows = wins + len(events) - 500, outcomes + len(clicks), rows + 500
            if victim == "service":
                family = psutil.Process(service.process.pid).children(recursive=True)
                service.process.kill()
                gone(family)
                service = start()
            else:
                find = learner_of if victim == "learner" else redis_of
                process = wait_for(lambda find=find, service=service: find(service))
                process.kill()
                gone([process])
        for events in everything:
            wait_for(lambda events=events: accepted(events))
        online = learned(service)
        assert (online["wins"], online["outcomes"]) == (wins, outcomes)
        assert online["discarded"]["duplicate"] >= rows + wins + outcomes
        family = psutil.Process(service.process.pid).children(recursive=True)
    gone(family)
    joined = pl.read_parquet(state / "joined/bidsight/*.parquet")
    assert (len(joined), joined["id"].n_unique(), joined["won"].sum()) == (rows, rows, wins)


def test_a_learner_starts_again_while_the_path_holds_a_bad_bundle(bundle_path, market, tmp_path):
    good, live = Bundle.read(bundle_path), tmp_path / "live"
    good.write(live)
    with serve(live, "--attribution-window", "0.1s") as service:
        Bundle.seal(good.manifest, good.features, b"no graph").write(live)
        wait_for(lambda: service.status()["bundle_refused"])
        (live / "manifest.json").write_text("{")
        wait_for(lambda: "damaged" in service.status()["bundle_refused"])
        wait_for(lambda: learner_of(service)).kill()
        service.score(requests_for(market.draw(1), "a"))
        post(service, [{"id": "a0", "type": "win"}])
        wait_for(lambda: service.status()["online"]["wins"] == 1)


def test_a_standby_takes_over_and_every_replica_follows(bundle_path, market, server, tmp_path):
    shared = ("--redis", server.url, "--namespace", tmp_path.name, "--state", tmp_path, *WINDOW)
    with (
        serve(bundle_path, *shared, "--no-learner") as first,
        serve(bundle_path, *shared, "--no-learner") as second,
    ):
        auctions = market.draw(6000, Shift(feature="device", value="phone", price=2))
        requests, (events, _) = requests_for(auctions, "a"), events_for(auctions, "a")
        before = first.score(requests)[:50]
        post(second, events).raise_for_status()
        online = first.status()["online"]
        assert (online["state"], online["pending"]) == ("no_learner", len(events))

        with learn(bundle_path, *shared) as (active, said):
            wait_for(lambda: "learning for" in said())
            with learn(bundle_path, *shared) as (_, said):
                wait_for(lambda: "standing by" in said())
                active.kill()
                wait_for(lambda: "learning for" in said())
                post(first, events).raise_for_status()
                assert learned(first)["wins"] == len(events) - 6000
                after = first.score(requests[:50])
                assert after != before
                wait_for(lambda: second.score(requests[:50]) == after)


def test_signed_notices_and_refused_events(bundle_path, tmp_path):
    options = (*WINDOW, "--state", tmp_path)
    with serve(bundle_path, *options, env={"BIDSIGHT_TOKEN": "s" * 32}) as service:
        service.score([{"id": id, "features": {}, "bid": 2} for id in ("a/1", 7)])
        with httpx.Client(base_url=service.url, trust_env=False, verify=False) as exchange:
            for id, type, macros in [
                ("a/1", "win", {"price": "1.25", "currency": "USD"}),
                ("a/1", "outcome", {}),
                ("7", "loss", {"loss": "102", "price": "${AUCTION_PRICE}"}),
            ]:
                query = {"id": id, "type": type, **macros}
                assert exchange.get("/v1/notice", params=query).status_code == 403
                query["sig"] = sign("s" * 32, type, id)
                assert exchange.get("/v1/notice", params=query).status_code == 204
        good = {"id": "b", "type": "win"}
        for bad, field in [
            ({"type": "click"}, "type"),
            ({"price": -1}, "price"),
            ({"id": None}, "id"),
            ({"timestamp": "noon"}, "timestamp"),
        ]:
            reply = post(service, [good, good | bad])
            assert reply.status_code == 400
            assert reply.json()["error"].startswith(f"events[1].{field}: ")
        assert post(service, [good] * 10_001).status_code == 413
        assert learned(service)["received"] == {
            "decision": 2,
            "bid": 0,
            "win": 1,
            "loss": 1,
            "outcome": 1,
        }

        command = [*BIDSIGHT, "serve", bundle_path, "--port", "0", *options]
        second = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert second.returncode == 1
        assert f"Another service is using {tmp_path}" in second.stderr
    joined = pl.read_parquet(tmp_path / "joined/bidsight/*.parquet")
    assert joined.select("id", "won", "price", "outcome").rows() == [
        ("a/1", True, 1.25, 1),
        ("7", False, None, None),
    ]


def test_without_redis_it_scores_and_says_how_to_learn(bundle_path, sample_requests):
    with serve(bundle_path, learning=False) as service:
        assert len(service.score(sample_requests)) == len(sample_requests)
        reply, online = post(service, [{"id": "r0", "type": "win"}]), service.status()["online"]
        assert (reply.status_code, online["state"], online["wins"]) == (503, "off", 0)
        for text in (reply.json()["error"], online["reason"], service.log()):
            assert "--redis URL" in text


def test_a_default_state_folder_that_cannot_be_used_is_named(bundle_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bidsight-state").touch()
    with serve(bundle_path, env={"BIDSIGHT_STATE": ""}) as service:
        assert "its own --state" in service.status()["online"]["reason"]
