"""`POST /v1/score` and the routes that watch it."""

import gzip
import json
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest

from tests.service.harness import BIDSIGHT, assert_same_scores, serve, wait_for
from tests.service.sockets import Connection, body_for, post


def test_http_python_and_the_command_line_agree(
    service, scorer, bundle_path, sample_requests, tmp_path
):
    terms = {"bid": 1.5, "floor": 0.2, "auction": "first"}
    rows = [request["features"] for request in sample_requests]
    results = service.score([{"features": row, "value": 0.1, **terms} for row in rows])
    assert any(result["best_bid"] > 0 for result in results)
    assert_same_scores(results, scorer.score([{"features": row, **terms} for row in rows], 0.1))

    source, out = tmp_path / "rows.parquet", tmp_path / "scores.parquet"
    pl.DataFrame([row | terms for row in rows]).write_parquet(source)
    subprocess.run(
        [*BIDSIGHT, "score", bundle_path, source, "--out", out, "--value=0.1"], check=True
    )
    fields = [name for name in results[0] if name != "id"]
    assert_same_scores(results, pl.read_parquet(out).select(fields).to_dicts())


def test_the_reply_names_the_model_even_for_no_rows(service, scorer):
    reply = service.client.post("/v1/score", content=b'{"requests": []}')
    assert reply.json() == {"model": scorer.version, "results": []}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (b'{"features": {}, "bid": NaN}', "requests[1].bid: expected a finite number"),
        (b'{"features": {"a": 1, "b": -Infinity}}', "requests[1].features.b: expected a finite"),
        (b'{"features": {"b": [1, 1e999]}}', "requests[1].features.b[1]: expected a finite"),
        (b'{"features": {"b": %b}}' % (b"9" * 5000), "requests[1].features.b: expected a finite"),
        (b'{"features": {"a": 1, "b": {"c": 2}}}', "requests[1].features.b: expected `bool"),
        (b'{"features": {"b": ["x", null]}}', "requests[1].features.b[1]: expected `bool"),
        (b'{"features": {}, "bid": "1"}', "requests[1].bid: expected `float | null`, got `str`"),
        (b'{"features": {}, "value": -1}', "requests[1].value: expected `float` >= 0"),
        (b'{"features": {}, "auction": "x"}', "requests[1].auction: expected one of first, second"),
        (b'{"features": {}, "flor": 1}', "requests[1]: object contains unknown field `flor`"),
        (b'{"bid": 1}', "requests[1]: object missing required field `features`"),
        (b'{"features": {}', "body: not valid JSON"),
        (b'{"features": {"a": "\xff"}}', "body: not valid JSON"),
        (b'{"features": {"a": "\\ud800"}}', "body: not valid JSON"),
        (b"[" * 100_000, "body: nested deeper than the limit of 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_and_the_name_of_its_field(service, request_, message):
    body = b'{"requests": [{"features": {}}, %b]}' % request_
    reply = service.client.post("/v1/score", content=body)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith(message)


def test_a_feature_of_the_wrong_kind_is_named(service, scorer):
    name = next(feature.name for feature in scorer.encoder.features if feature.kind == "category")
    reply = service.client.post("/v1/score", json={"requests": [{"features": {name: ["a", "b"]}}]})
    assert reply.status_code == 400
    assert reply.json()["error"].startswith(f"requests[0].features.{name}: ")


def replies_of_one_turn(service, requests):
    """Send each request on its own connection while the worker is held, so all arrive at once."""
    (worker,) = service.workers()
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(service)) for _ in requests]
        for connection in connections:
            connection.send(b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n")
            connection.reply()
        worker.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
            for connection, request in zip(connections, requests, strict=True):
                connection.send(request)
        finally:
            worker.resume()
        return [connection.reply() for connection in connections]


def test_neighbours_in_a_batch_get_their_own_answers(service, scorer, sample_requests):
    groups = [sample_requests[:3], [{"bid": 1}], [], [sample_requests[3] | {"bid": 2.0}]] * 2
    bodies = [post(json.dumps({"requests": group}).encode()) for group in groups]
    for group, reply in zip(groups, replies_of_one_turn(service, bodies), strict=True):
        if group == [{"bid": 1}]:
            assert reply.status == 400
        else:
            assert_same_scores(reply.json["results"], scorer.score(group))


def test_limits_and_no_debias_come_from_options_and_variables(bundle_path, sample_requests):
    env = {"BIDSIGHT_MAX_QUEUE": "6", "BIDSIGHT_NO_DEBIAS": "1", "BIDSIGHT_MAX_ROWS": "1000"}
    with serve(bundle_path, "--max-rows", 2, env=env, learning=False) as service:
        replies = replies_of_one_turn(service, [post(body_for("a", "b"))] * 5)
        assert sorted(reply.status for reply in replies) == [200, 200, 200, 503, 503]
        assert all(reply.headers["retry-after"] for reply in replies if reply.status == 503)
        assert service.metric("bidsight_request_errors_total", route="score", status="503") == 2

        assert service.client.post("/v1/score", content=body_for(1, 2, 3)).status_code == 413
        (result,) = service.score(sample_requests[:1])
        assert (result["debiased"], result["utility"]) == (False, result["utility_won"])


@pytest.mark.parametrize(
    "path", ["/v1/score", "/v1/openrtb", "/v2/models/bidsight/infer", "/v1/events"]
)
def test_hostile_sizes_are_refused_within_a_memory_cap(service, path):
    (worker,) = service.workers()
    bomb = gzip.compress(b" " * 2**26, 1) * 16  # A gigabyte.
    cases = [
        (b" " * (8 * 2**20 + 1), "identity", 413),
        (iter([b" " * 2**20] * 64), "identity", 413),
        (bomb, "gzip", 413),
        (b'{"ext": ' + b"[" * 200_000, "identity", 400),
        (gzip.compress(b'{"inputs": [' + b"[]," * 2**21), "gzip", 413),
        (gzip.compress(b'{"a":' * 200_000), "gzip", 400),
        (gzip.compress(b"{}")[:-4], "gzip", 400),
        (b"{}", "gzip", 400),
    ]
    usual = worker.rlimit(psutil.RLIMIT_AS)
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 48 * 2**20, usual[1]))
    try:
        for body, encoding, status in cases:
            reply = service.client.post(path, content=body, headers={"Content-Encoding": encoding})
            assert reply.status_code == status, reply.text
    finally:
        worker.rlimit(psutil.RLIMIT_AS, usual)


def test_metrics_agree_with_the_replies(service, scorer, sample_requests):
    name = next(feature.name for feature in scorer.encoder.features if feature.kind == "category")
    requests = [*sample_requests, {"features": {name: "never seen"}}, {"features": {}}]
    results = pl.DataFrame(scorer.score(requests))
    weights = np.where([[0], [1]], results["utility"], 1 - results["utility"]) * [
        results["weight_negative"],
        results["weight_positive"],
    ]
    expected = [
        ("request_duration_seconds_count", {"route": "score"}, 1),
        ("scored_rows_total", {}, len(requests)),
        ("unknown_features_total", {}, results["unknown_features"].sum()),
        ("unknown_features_total", {"feature": name, "kind": "unseen"}, 1),
        ("support_bucket", {"le": "0.4"}, (results["support"] <= 0.4).sum()),
        ("support_sum", {}, results["support"].sum()),
        ("utility_total", {}, results["utility"].sum()),
        ("importance_weight_total", {}, weights.sum()),
        ("correction_size_bucket", {"kind": "price", "le": "0.01"}, len(requests)),
    ]

    def read():
        return np.array([service.metric(f"bidsight_{n}", **labels) for n, labels, _ in expected])

    before = read()
    service.score(requests)
    assert read() - before == pytest.approx([rise for *_, rise in expected], rel=1e-5)
    assert 'le="5e-05"' in service.client.get("/metrics").text
    assert service.metric("bidsight_model_info", version=scorer.version) == 1


def test_the_service_reports_on_itself(service, scorer):
    assets = re.findall(r'(?:src|href)="(.+?)"', service.client.get("/docs").text)
    assert {asset[0] for asset in assets} == {"/"}
    for path in ("/healthz", "/readyz", *assets):
        assert service.client.get(path).status_code == 200
    status = service.status()
    assert (status["model"], status["bundle_refused"]) == (scorer.version, None)
    assert 0 < status["model_age"] <= service.metric("bidsight_model_age_seconds")


def test_a_worker_listens_on_loopback_alone_and_loads_no_torch(service):
    (worker,) = service.workers()
    listening = [c.laddr for c in worker.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", service.port)]
    for process in (psutil.Process(service.process.pid), worker):
        libraries = {Path(mapping.path).name for mapping in process.memory_maps()}
        assert not any("torch" in name or "polars" in name for name in libraries)
