"""What online learning costs: the decision log, the events routes, the learner and memory.

python -m benchmarks.learning [--quick]
"""

import argparse
import hashlib
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout

import msgspec
import polars as pl
import psutil
import redis

from benchmarks import workload
from benchmarks.load import STAMP, closed_loop, http_request
from tests.service.harness import Service, serve, wait_for
from tests.service.learning.parts import learner_of, redis_of

BATCH = 1000


def auction_bodies(log: pl.DataFrame, prefix: str) -> Iterator[tuple[bytes, bytes]]:
    """Scoring bodies, each with its events: a bid for every request, wins and their outcomes."""
    for number, part in enumerate(log.iter_slices(BATCH)):
        requests, events = [], []
        features = part.select(*workload.FEATURES).to_dicts()
        for row, (bid, won, price, outcome) in enumerate(
            part.select("bid", "won", "price", "outcome").rows()
        ):
            id = hashlib.md5(f"{prefix}-{number}-{row}".encode()).hexdigest()
            requests.append({"id": id, "features": features[row]})
            events.append({"id": id, "type": "bid", "bid": bid})
            events += [{"id": id, "type": "win", "price": price}] * won
            events += [{"id": id, "type": "outcome"}] * bool(outcome)
        yield msgspec.json.encode({"requests": requests}), msgspec.json.encode({"events": events})


def a_third_win(rows: int) -> pl.DataFrame:
    """The workload's auctions, with wins left out until they are a third."""
    log = workload.make_log(2 * rows, seed=2)
    wins, losses = log.filter("won").head(rows // 3), log.filter(~pl.col("won"))
    return pl.concat([wins, losses.head(rows - len(wins))]).sample(fraction=1, shuffle=True, seed=0)


@contextmanager
def cpu_of(service: Service) -> Iterator[dict[str, float]]:
    """The CPU seconds that each process uses within the block."""
    processes = {"worker": service.workers()[0], "learner": learner_of(service)}
    processes["Redis"] = redis_of(service)
    before = {name: _cpu(process) for name, process in processes.items() if process}
    used: dict[str, float] = {}
    yield used
    used.update({name: _cpu(processes[name]) - start for name, start in before.items()})


def _cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _wait_until_learned(service: Service) -> None:
    while (online := service.status()["online"])["pending"] or online["lag"] > 2:
        time.sleep(0.5)


def _per_request(service: Service, requests: list[bytes], seconds: int) -> dict[str, float]:
    with cpu_of(service) as used:
        count = closed_loop(service.port, requests, 64, seconds)
        time.sleep(0.1)
    return {name: 1e6 * cpu / count for name, cpu in used.items()}


def scoring(rounds: int) -> tuple[float, float, float]:
    """µs for a one-row request without and with the decision log, and the median ratio."""
    bodies = [{"requests": [{"id": STAMP, **row}]} for row in workload.make_requests(20_000)]
    requests = [http_request("/v1/score", msgspec.json.encode(body)) for body in bodies]
    bundle = workload.bundle_path()
    with (
        serve(bundle, learning=False) as plain,
        serve(bundle, "--no-learner") as logging,
        ThreadPoolExecutor(2) as pool,
    ):
        # Both run at once on one core, so that whatever disturbs one disturbs the other.
        me, services = psutil.Process(), (plain, logging)
        core, *others = cores = me.cpu_affinity()
        for service in services:
            service.workers()[0].cpu_affinity([core])
        for process in (me, redis_of(logging)):
            process.cpu_affinity(others)
        pairs = [
            [used["worker"] for used in pool.map(lambda s: _per_request(s, requests, 2), services)]
            for _ in range(rounds + 1)
        ][1:]
        me.cpu_affinity(cores)
        assert not logging.metric("bidsight_decisions_dropped_total")
    without, with_log = map(statistics.median, zip(*pairs, strict=True))
    return without, with_log, statistics.median(b / a for a, b in pairs)


def learning(rows: int) -> dict[str, float]:
    """Costs for each request, of which every one is bid on and a third win."""
    bodies = list(auction_bodies(a_third_win(rows), "run"))
    figures = {}
    with serve(workload.bundle_path(), "--attribution-window", "3s") as service:
        wait_for(lambda: service.status()["online"]["lag"])
        client = redis.Redis(unix_socket_path=f"{redis_of(service).cwd()}/redis.sock")
        empty = client.info("memory")["used_memory"]
        with cpu_of(service) as deciding:
            for requests, _ in bodies:
                service.client.post("/v1/score", content=requests).raise_for_status()
            wait_for(lambda: time.sleep(0.5) or _received(service, "decision") == rows)
        figures["Redis, bytes a decision"] = (client.info("memory")["used_memory"] - empty) / rows
        with cpu_of(service) as hearing:
            for _, events in bodies:
                service.client.post("/v1/events", content=events).raise_for_status()
            _wait_until_learned(service)
            wait_for(lambda: time.sleep(0.5) or _logged(service) == rows)
        online = service.status()["online"]
        assert online["wins"] == rows // 3, online
        figures["Redis, bytes a request with its events"] = (
            client.info("memory")["used_memory"] - empty
        ) / rows
        figures["--learning-memory, bytes a request"] = online["memory_used"] * 2**31 / rows
        count = sum(online["received"].values()) - rows
        for name in ("learner", "Redis"):
            figures[f"{name}, µs a decision"] = 1e6 * deciding[name] / rows
            figures[f"{name}, µs a request in all"] = 1e6 * (deciding[name] + hearing[name]) / rows
        figures["POST /v1/events in batches, µs an event"] = 1e6 * hearing["worker"] / count

        body = msgspec.json.encode({"events": [{"id": STAMP, "type": "win", "price": 1.2}]})
        notice = f"GET /v1/notice?id={STAMP}&type=win&price=1.2 HTTP/1.1\r\nHost: x\r\n\r\n"
        for name, request in {
            "POST /v1/events one by one": http_request("/v1/events", body),
            "GET /v1/notice": notice.encode(),
        }.items():
            figures[f"{name}, µs an event"] = _per_request(service, [request], 2)["worker"]
    return figures


def _received(service: Service, kind: str) -> int:
    return service.status()["online"]["received"][kind]


def _logged(service: Service) -> int:
    return service.status()["online"]["joined_log"]["logged"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with redirect_stdout(sys.stderr):  # The services' logs.
        without, with_log, ratio = scoring(3 if quick else 7)
        costs = learning(120_000 if quick else 480_000)
    figures = {
        "scoring without the decision log, µs a request": without,
        "scoring with it": with_log,
        "added by the log, %": 100 * (ratio - 1),
        **costs,
    }
    figures["saturated workers that one learner keeps up with"] = (
        with_log / figures["learner, µs a request in all"]
    )
    for name, figure in figures.items():
        print(f"{name:52}{figure:8.1f}")


if __name__ == "__main__":
    main()
