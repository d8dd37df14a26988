"""Bidsight beside other model servers, all running one bundle: `python -m benchmarks.serving`.

Bidsight runs as shipped, and its CPU time includes its Redis and its learner. Mosec and FastAPI
take the same JSON and give the same reply, with no metrics, decision log or online correction.
MLServer and Triton do less still: their client encodes the features, and they run the bare graph.
Needs `wrk`, `redis-server` and, for those two, `python3.12` (or its path in PEER_PYTHON). The first
run trains the bundle and installs the peers.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec
import numpy as np

from benchmarks import workload
from benchmarks.load import STAMP, closed_loop, http_request, open_loop
from benchmarks.servers import HOST, SETTINGS, Server, running
from bidsight_models.bundle import Bundle
from bidsight_models.encoder import Encoder
from bidsight_models.folders import exchange

ROWS = 16_384
"""Distinct rows that the bodies are cut from."""


class Case(NamedTuple):
    route: str
    rows: int
    connections: int
    value: bool = False

    @property
    def name(self) -> str:
        return f"{self.route}-{self.rows}x{self.connections}{'-value' * self.value}"


CASES = [
    *(Case("score", r, c, value) for value in (False, True) for r in (1, 64) for c in (1, 64)),
    *(Case(route, 1, connections) for route in ("openrtb", "v2") for connections in (1, 64)),
    Case("v2", 64, 64),
]
ONE_ROW = Case("score", 1, 64)


@cache
def _rows() -> list[dict[str, str]]:
    return [request["features"] for request in workload.make_requests(ROWS)]


@cache
def _encoder() -> Encoder:
    return Encoder(Bundle.read(workload.bundle_path()).features)


@cache
def _requests(server: str, case: Case) -> list[bytes]:
    """The case's HTTP requests in the form that this server takes; none if it can't serve it."""
    tensors_only = server in ("mlserver", "triton")
    if (case.route != "score" and server != "bidsight") or (case.value and tensors_only):
        return []
    groups = [_rows()[start : start + case.rows] for start in range(0, ROWS, case.rows)]
    if tensors_only:
        return [_encoded_request(rows, binary=server == "triton") for rows in groups]
    return [_json_request(rows, case) for rows in groups]


def _json_request(rows: list[dict[str, str]], case: Case) -> bytes:
    ids = [f"{STAMP}-{index}" for index in range(len(rows))]
    if case.route == "openrtb":
        return http_request("/v1/openrtb", _dump(workload.as_openrtb(rows[0], STAMP)))
    if case.route == "v2":
        columns = {name: [row[name] for row in rows] for name in workload.FEATURES} | {"id": ids}
        inputs = [
            {"name": name, "shape": [len(rows)], "datatype": "BYTES", "data": data}
            for name, data in columns.items()
        ]
        return http_request("/v2/models/bidsight/infer", _dump({"inputs": inputs}))
    terms = {"value": workload.VALUE} if case.value else {}
    requests = [{"id": id_, "features": row, **terms} for id_, row in zip(ids, rows, strict=True)]
    return http_request("/v1/score", _dump({"requests": requests}))


def _encoded_request(rows: list[dict[str, str]], binary: bool) -> bytes:
    ids = np.array([_encoder().encode(_encoder().pick(row)) for row in rows], np.int32)
    tensor = {"name": "ids", "shape": ids.shape, "datatype": "INT32"}
    if not binary:
        body = _dump({"inputs": [tensor | {"data": ids.ravel().tolist()}]})
        return http_request("/v2/models/model/infer", body)
    tensor["parameters"] = {"binary_data_size": ids.nbytes}
    text = _dump({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    return http_request("/v2/models/model/infer", text + ids.tobytes(), len(text))


def _dump(document: dict) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def teach_correction(server: Server) -> None:
    """Report auctions with more clicks than expected, until Bidsight's scores move."""
    log = workload.make_log(5000, seed=2)
    features, auctions = log.select(*workload.FEATURES).to_dicts(), log.to_dicts()
    with httpx.Client(base_url=f"http://{HOST}:{server.port}", trust_env=False) as client:

        def mean_utility(requests: list[dict]) -> float:
            reply = client.post("/v1/score", json={"requests": requests}).raise_for_status()
            return statistics.fmean(result["utility"] for result in reply.json()["results"])

        before = mean_utility([{"id": f"t{i}", "features": row} for i, row in enumerate(features)])
        events = []
        for i, auction in enumerate(auctions):
            event = {"id": f"t{i}", "type": "loss", "bid": auction["bid"]}
            if auction["won"]:
                event |= {"type": "win", "price": auction["price"]}
            events.append(event)
            if auction["won"] and (auction["outcome"] or i % 20 == 0):
                events.append({"id": f"t{i}", "type": "outcome"})
        client.post("/v1/events", json={"events": events}).raise_for_status()
        for _ in range(60):
            time.sleep(1)
            if mean_utility([{"features": row} for row in features]) > 1.1 * before:
                return
        raise RuntimeError(f"No correction was learned: {client.get('/v1/status').text}")


def print_conditions(server: Server) -> None:
    """Show that the correction and the decision log were at work throughout."""
    text = httpx.get(f"http://{HOST}:{server.port}/metrics", trust_env=False).text

    def total(series: str) -> float:
        return sum(map(float, re.findall(rf"^bidsight_{series}\S* (\S+)$", text, re.MULTILINE)))

    rows, shift = total("scored_rows_total"), total('correction_size_sum{kind="outcome"')
    print(
        f"\nBidsight scored {rows:,.0f} rows, corrected their log-odds by {shift / rows:.2f} on "
        f"average, and dropped {total('decisions_dropped_total'):,.0f} decisions."
    )


def measure_cpu(server: Server, case: Case, seconds: int) -> tuple[float, float]:
    """CPU µs for each request, and requests a second."""
    requests = _requests(server.name, case)
    before = server.cpu()
    count = closed_loop(server.port, requests, case.connections, seconds)
    return 1e6 * (server.settled_cpu() - before) / count, count / seconds


def cpu_table(servers: list[Server], cases: list[Case], rounds: int, seconds: int) -> dict:
    """Print each server's median cost at its best setting, and return the requests a second."""
    names = list(dict.fromkeys(server.name for server in servers))
    print("\nServer CPU µs for each request (requests a second); cases are rows x connections\n")
    _print_head(["case", *names])
    speeds = {}
    for case in cases:
        runs = defaultdict(list)
        for _ in range(rounds):
            for server in servers:
                if _requests(server.name, case):
                    runs[server.name, server.port].append(measure_cpu(server, case, seconds))
        cells = {}
        for (name, _), results in sorted(runs.items(), key=lambda run: -np.median(run[1], 0)[0]):
            cost, speeds[name, case] = np.median(results, axis=0)
            cells[name] = f"{cost:.1f} ({speeds[name, case]:,.0f})"
        _print_row([case.name, *(cells.get(name, "") for name in names)])
    return speeds


def latency_table(servers: list[Server], rates: list[float], seconds: int) -> None:
    """Print each server's percentiles at the setting with the best p99."""
    print("\nLatency in ms of one-row requests that arrive at a fixed rate\n")
    _print_head(["requests a second", "server", "p50", "p99", "p99.9"])
    for rate in rates:
        found = defaultdict(list)
        for server in servers:
            latencies = open_loop(server.port, _requests(server.name, ONE_ROW), rate, seconds)
            found[server.name].append(
                1000 * np.percentile(latencies, [50, 99, 99.9], method="higher")
            )
            server.settled_cpu()
        for name, settings in found.items():
            best = min(settings, key=lambda percentiles: (percentiles[1], percentiles[0]))
            cells = [f"{value:.2f}" if value < np.inf else "saturated" for value in best]
            _print_row([f"{rate:,.0f}", name, *cells])


def own_latency(seconds: int) -> None:
    """Print Bidsight's latency on one connection, and while its model changes every second."""
    bundle, done = Bundle.read(workload.bundle_path()), threading.Event()
    manifest = msgspec.structs.replace(bundle.manifest, attribution_window=1)
    with tempfile.TemporaryDirectory() as folder:
        bundle.write(path := Path(folder, "bundle"))
        Bundle.seal(manifest, bundle.features, bundle.graph).write(path)

        def swap() -> None:
            while not done.wait(1):
                exchange(path, path.with_suffix(".previous"))

        with running("bidsight", None, path) as server:
            requests = _requests("bidsight", ONE_ROW)
            alone = open_loop(server.port, requests, 1000, seconds, connections=1)
            threading.Thread(target=swap, daemon=True).start()
            swapping = open_loop(server.port, requests, 1000, seconds)
            done.set()
    p99 = 1000 * np.quantile(alone, 0.99, method="higher")
    print(f"At 1,000 requests a second on one connection, p99 is {p99:.2f} ms.")
    print(f"With a new model every second, the longest wait is {1000 * swapping.max():.0f} ms.")


def _print_head(cells: list[str]) -> None:
    _print_row(cells)
    _print_row(["---"] * len(cells))


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(f"{cell:<17}" for cell in cells), "|", flush=True)


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--cases", nargs="*", choices=names, default=names)
    parser.add_argument(
        "--rates", nargs="*", type=float, help="default: 1,000, and a fifth more than FastAPI's top"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=int, default=1, help="of each round; latency gets 4 times"
    )
    options = parser.parse_args()

    bundle = workload.bundle_path()
    with ExitStack() as stack:
        servers = []
        for name in options.servers:
            for setting in SETTINGS[name]:
                print(f"Starting {name} {setting or ''}", file=sys.stderr)
                servers.append(server := stack.enter_context(running(name, setting, bundle)))
                if name == "bidsight":
                    teach_correction(server)
                closed_loop(server.port, _requests(name, ONE_ROW), 64, 1)
        start_up = {server.name: server.start_up for server in servers}
        print("Seconds until ready:", ", ".join(f"{n} {s:.1f}" for n, s in start_up.items()))

        cases = [case for case in CASES if case.name in options.cases]
        speeds = cpu_table(servers, cases, options.rounds, options.seconds)
        rates = options.rates
        if rates is None:
            top = speeds.get(("fastapi", ONE_ROW))
            rates = [1000, *([round(1.2 * top, -2)] if top else [])]
        if rates:
            latency_table(servers, rates, 4 * options.seconds)
        for server in servers:
            if server.name == "bidsight":
                print_conditions(server)
    if rates:
        own_latency(4 * options.seconds)


if __name__ == "__main__":
    main()
