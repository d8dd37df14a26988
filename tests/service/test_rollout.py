"""New bundles, bad bundles and rollback, all under load."""

import shutil
import subprocess

import pytest

from bidsight_models.bundle import Bundle
from bidsight_models.scorer import Scorer
from tests.service.harness import BIDSIGHT, serve, traffic, wait_for


def cut_graph(path, bundle):
    (path / "model.onnx").write_bytes(bundle.graph[:100])


def break_manifest(path, bundle):
    (path / "manifest.json").write_text("{")


def seal_a_graph_that_does_not_run(path, bundle):
    Bundle.seal(bundle.manifest, bundle.features, b"no graph").write(path)


def remove(path, bundle):
    shutil.rmtree(path)


DAMAGE = {
    3: (cut_graph, "checksum"),
    7: (break_manifest, "manifest.json is damaged"),
    11: (seal_a_graph_that_does_not_run, "can't be run"),
    15: (remove, "not a bundle"),
}


def test_twenty_swaps_fail_no_request(bundle_path, other_bundle_path, sample_requests, tmp_path):
    bundles = [Bundle.read(bundle_path), Bundle.read(other_bundle_path)]
    requests = sample_requests[:2]
    expected = {bundle.manifest.version: Scorer(bundle).score(requests) for bundle in bundles}
    path = tmp_path / "bundle"
    bundles[0].write(path)

    with serve(path) as service, traffic(service, requests) as replies:
        for swap in range(1, 21):
            old, new = bundles[1 - swap % 2], bundles[swap % 2]
            if swap in DAMAGE:
                damage, cause = DAMAGE[swap]
                damage(path, new)
                wait_for(lambda cause=cause: cause in (service.status()["bundle_refused"] or ""))
                assert service.status()["model"] == old.manifest.version
                assert service.metric("bidsight_bundle_refused") == 1
            new.write(path)
            wait_for(lambda new=new: service.status()["model"] == new.manifest.version)
            assert service.status()["bundle_refused"] is None
        assert service.metric("bidsight_model_reloads_total", result="swapped") == 20
        assert service.metric("bidsight_model_reloads_total", result="refused") >= len(DAMAGE)
        assert service.metric("bidsight_bundle_refused") == 0

        subprocess.run([*BIDSIGHT, "rollback", path], check=True, capture_output=True)
        wait_for(lambda: service.status()["model"] == bundles[1].manifest.version)

    assert {reply["model"] for reply in replies} == set(expected)
    for reply in replies:
        utilities = [result["utility"] for result in expected[reply["model"]]]
        assert [result["utility"] for result in reply["results"]] == pytest.approx(utilities, 1e-4)
