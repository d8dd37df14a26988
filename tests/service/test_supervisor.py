"""Starting, access, several workers, and stopping."""

import os
import resource
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from bidsight_models.bundle import Bundle
from tests.service.harness import BIDSIGHT, serve, traffic, wait_for
from tests.service.learning.parts import redis_of
from tests.service.sockets import Connection, body_for, post


def refusal(*arguments, **env):
    """The one message with which `bidsight serve` declines to start."""
    run = subprocess.run(
        [*BIDSIGHT, "serve", *map(str, arguments)],
        env=os.environ | {"PATH": "", "BIDSIGHT_PORT": "0", **env},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    return run.stderr.splitlines()[-1]


def test_it_says_why_it_cannot_start(bundle_path, tmp_path):
    assert "--workers (or BIDSIGHT_WORKERS)" in refusal(bundle_path, BIDSIGHT_WORKERS="many")
    assert "BIDSIGHT_TOKEN" in refusal(bundle_path, "--host", "0.0.0.0")
    assert "--token" in refusal(bundle_path, "--token", "")
    assert "is not a bundle" in refusal(BIDSIGHT_BUNDLE=str(tmp_path))
    bundle = Bundle.read(bundle_path)
    Bundle.seal(bundle.manifest, bundle.features, b"no graph").write(tmp_path / "bundle")
    assert "can't be run" in refusal(tmp_path / "bundle")


@pytest.fixture(scope="module")
def pair(bundle_path, tmp_path_factory):
    """Two workers behind a token, on a bundle of their own."""
    path = shutil.copytree(bundle_path, tmp_path_factory.mktemp("pair") / "bundle")
    with serve(path, "--workers", 2, env={"BIDSIGHT_TOKEN": "sesame"}, learning=False) as service:
        service.client.headers["Connection"] = "close"
        yield service, path


def test_a_second_service_cannot_share_the_port(pair):
    service, path = pair
    assert "already in use" in refusal(path, "--workers", 2, "--port", service.port)


def test_the_token_guards_all_but_probes_and_notices(pair):
    service, _ = pair
    guarded = ["/v1/score", "/v1/openrtb", "/v1/events", "/v2/models/bidsight/infer"]
    for wrong in ("", "Bearer sesam", "Basic sesame"):
        headers = {"Authorization": wrong}
        replies = [service.client.post(path, headers=headers, json={}) for path in guarded]
        for path in ("/v1/status", "/v2", "/v2/models/bidsight"):
            replies.append(service.client.get(path, headers=headers))
        assert {reply.status_code for reply in replies} == {401}
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/v2/health/ready"):
        assert service.client.get(path, headers={"Authorization": ""}).status_code == 200
    assert service.client.get("/v1/notice?id=a&type=win").status_code == 403
    assert "sesame" not in service.log()


def test_workers_share_the_load_and_a_dead_one_is_replaced(pair):
    service, path = pair

    def score_on_many_connections():
        with ExitStack() as stack:
            for _ in range(64):
                connection = stack.enter_context(Connection(service))
                connection.send(post(body_for("a"), "Authorization: Bearer sesame"))
                assert connection.ids() == ["a"]
            return [len(worker.net_connections()) - 1 for worker in service.workers()]

    assert min(score_on_many_connections()) >= 12
    wait_for(lambda: service.metric("bidsight_scored_rows_total") == 64)

    good = Bundle.read(path)
    Bundle.seal(good.manifest, good.features, b"no graph").write(path)
    wait_for(lambda: service.metric("bidsight_bundle_refused"))
    victim = service.workers()[0]
    victim.kill()
    wait_for(lambda: not victim.is_running())
    assert min(score_on_many_connections()) >= 12
    wait_for(lambda: service.metric("bidsight_scored_rows_total") == 128)
    assert service.metric("bidsight_workers") == 2
    assert service.metric("bidsight_worker_starts_total") == 3


def test_connections_are_not_capped_by_the_soft_limit_on_open_files(bundle_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        low = psutil.Process().num_fds() + 64
        resource.setrlimit(resource.RLIMIT_NOFILE, (low, limits[1]))
        service = stack.enter_context(serve(bundle_path, learning=False))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for _ in range(low):
            connection = stack.enter_context(Connection(service))
            connection.send(post(body_for("a")))
            assert connection.ids() == ["a"]


def test_sigterm_drains(bundle_path, sample_requests):
    with serve(bundle_path, "--drain", 2) as service, Connection(service) as unfinished:
        family = psutil.Process(service.process.pid).children(recursive=True)
        request = post(body_for("late"))
        unfinished.send(request[:-5])
        with traffic(service, sample_requests[:1]) as replies:
            wait_for(lambda: replies)
            service.process.terminate()
            wait_for(lambda: service.client.get("/readyz").status_code == 503)

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", service.port)) != 0

        wait_for(refuses_connections)
        unfinished.send(request[-5:])
        assert unfinished.ids() == ["late"]
        assert service.process.wait() == 0
        assert not any(map(is_alive, family))


def test_an_event_that_waits_at_sigterm_is_answered_and_ends_its_connection(bundle_path):
    with serve(bundle_path, "--no-learner", "--drain", 1) as service, Connection(service) as client:
        (redis := redis_of(service)).suspend()
        try:
            client.send(post(b'{"events": [{"id": 1, "type": "win"}]}', path="/v1/events"))
            service.client.get("/healthz")  # By now the server has read it.
            service.process.terminate()
            assert client.reply().headers["connection"] == "close"
        finally:
            redis.resume()
        assert client.is_closed()


def test_killing_the_supervisor_leaves_nothing_behind(bundle_path):
    with serve(bundle_path, "--drain", 600) as service:
        metrics_folder = service.workers()[0].environ()["PROMETHEUS_MULTIPROC_DIR"]
        family = psutil.Process(service.process.pid).children(recursive=True)
        assert len(family) >= 3
        service.process.kill()
        wait_for(lambda: not any(map(is_alive, family)))
        assert not Path(metrics_folder).exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
