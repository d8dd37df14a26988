"""`POST /v1/openrtb`."""

import gzip
import json
from pathlib import Path

import pytest

from bidsight_models.openrtb import Flattener
from tests.service.harness import assert_same_scores, serve, wait_for

SAMPLES = sorted((Path(__file__).parents[3] / "shared/data/openrtb").glob("*/*.json"))
NO_TMAX = {"tmax": 0}  # A busy test machine may hold a request for longer than an exchange waits.


@pytest.mark.skipif(not SAMPLES, reason="the sample requests are not here")
def test_requests_from_real_exchanges_score_once_for_each_impression(service, scorer):
    flattener = Flattener(scorer.encoder, scorer.manifest.currency)
    assert len(SAMPLES) == 123
    for path in SAMPLES:
        request = json.loads(path.read_bytes()) | NO_TMAX
        reply = service.client.post("/v1/openrtb?value=0.1", json=request)
        assert reply.status_code == 200, (path.name, reply.text)
        results = reply.json()["results"]
        assert len(results) == len(request["imp"])
        expected = scorer.answer(flattener.requests(request, 0.1)).results
        assert [(r["id"], r["best_bid"]) for r in results] == [(e.id, e.best_bid) for e in expected]


def test_a_compressed_request_scores_as_it_does_on_the_plain_route(service, sample_requests):
    rows = [request["features"] for request in sample_requests[:3]]
    impressions = [
        {"id": i, "bidfloor": 0.3, "ext": {"bidsight": {"features": row, "bid": 1.2}}}
        for i, row in enumerate(rows)
    ]
    body = gzip.compress(json.dumps({"id": "r", "at": 1, "imp": impressions}).encode())
    reply = service.client.post(
        "/v1/openrtb?value=0.2&exchange=x", content=body, headers={"Content-Encoding": "gzip"}
    )
    terms = {"floor": 0.3, "bid": 1.2, "value": 0.2, "auction": "first"}
    plain = [{"id": f"x:r:{i}", "features": row, **terms} for i, row in enumerate(rows)]
    assert_same_scores(reply.json()["results"], service.score(plain))


def test_test_traffic_is_scored_but_not_learned_from(bundle_path):
    with serve(bundle_path, "--attribution-window", "0.2s") as service:
        wins = []
        for test in (1, "1", 0):
            request = {"id": f"r{len(wins)}", "test": test, "imp": [{"id": "1"}]}
            (result,) = service.client.post("/v1/openrtb", json=request).json()["results"]
            wins.append({"id": result["id"], "type": "win", "bid": 2, "price": 1})
        service.client.post("/v1/events", json={"events": wins}).raise_for_status()
        assert wait_for(lambda: service.status()["online"]["wins"]) == 1


@pytest.mark.parametrize(
    ("query", "changes", "status", "field"),
    [
        ("", {"tmax": 1e-9}, 503, "deadline"),
        ("", {"tmax": "60000.5"}, 200, None),
        ("", {"tmax": [1]}, 200, None),
        ("", {"imp": []}, 400, "imp"),
        ("", {"imp": [{"id": i} for i in range(257)]}, 413, "imp"),
        ("", {"ext": "x" * 2**20}, 413, "body"),
        ("", {"ext": json.loads("[" * 63 + "]" * 63)}, 200, None),
        ("", {"ext": json.loads("[" * 64 + "]" * 64)}, 400, "body"),
        ("", {"ext": '\\"[' * 100}, 200, None),
        ("", {"imp": [{"id": 1, "bidfloor": float("nan")}]}, 400, "imp[0].bidfloor"),
        ("?value=nan", {}, 400, "value"),
        ("?value=-1", {}, 400, "value"),
    ],
)
def test_limits_and_slips(service, query, changes, status, field):
    body = json.dumps({"id": "r", "imp": [{"id": "1"}]} | changes)
    reply = service.client.post(f"/v1/openrtb{query}", content=body)
    assert reply.status_code == status, reply.text
    assert field is None or reply.json()["error"].startswith(field)
