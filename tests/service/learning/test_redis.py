"""Workers and learners on Redis set-ups of every kind, and on ones that fail."""

import asyncio
import gc
import signal
import subprocess
import time
from contextlib import ExitStack, asynccontextmanager

import pytest
from prometheus_client import REGISTRY

from bidsight_models.errors import InputError
from bidsight_models.schema import parse_requests
from bidsight_models.scorer import Scorer
from bidsight_service.learning import outbox, store
from bidsight_service.learning.events import Event
from bidsight_service.learning.learner import Learner
from bidsight_service.learning.link import Link
from bidsight_service.settings import Settings
from bidsight_service.wire import HttpError
from tests.service.harness import wait_for
from tests.service.learning.parts import free_port, redis_server

# Redis's client leaves a connection to the garbage collector if it is cancelled while connecting.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed:ResourceWarning")


@pytest.fixture(autouse=True)
def collected():
    yield
    gc.collect()


@pytest.fixture
def settings(bundle_path, tmp_path, namespace):
    def make(url, **options):
        given = {"state": tmp_path, "namespace": namespace, "attribution_window": 0.1, **options}
        return Settings(bundle=bundle_path, redis=url, no_learner=True, **given)

    return make


class Replica(Link):
    def __init__(self, settings):
        self.scorer = Scorer(settings.bundle)
        super().__init__(settings, self.scorer)

    def score(self, ids):
        requests = [{"id": id, "features": {}, "bid": 1} for id in ids]
        parsed = parse_requests(requests)
        self.record(parsed, self.scorer.answer(parsed).values)

    async def win(self, ids, type="win"):
        """The status of the reply."""
        try:
            await self.send([Event(id, type) for id in ids])
        except HttpError as error:
            return error.status
        return 202

    async def until(self, **wanted):
        async with asyncio.timeout(60):
            while not wanted.items() <= (status := await self.status()).items():
                await asyncio.sleep(0.02)
        return status

    async def win_at_last(self, ids):
        async with asyncio.timeout(60):
            while await self.win(ids) != 202:
                pass


@asynccontextmanager
async def learning(settings):
    stop = asyncio.Event()
    task = asyncio.create_task(Learner(settings).run(stop))
    try:
        yield
    finally:
        stop.set()
        await task


def dropped(reason):
    return REGISTRY.get_sample_value("bidsight_decisions_dropped_total", {"reason": reason})


@pytest.mark.parametrize("fault", ["down", "wiped", "slow", "full"])
def test_events_get_503_during_a_fault_and_all_recovers(settings, fault, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "TIMEOUT", 0.3)

    async def scenario(server):
        given = settings(server.url)
        async with Replica(given) as replica, learning(given):
            replica.score(range(100))
            await replica.win_at_last(range(100))
            await replica.until(wins=100)
            if fault == "slow":
                server.process.send_signal(signal.SIGSTOP)
            elif fault == "full":
                server.client.config_set("maxmemory", 1)
            else:
                server.kill()
            replica.score(range(100, 300))
            assert await replica.win(range(100, 300)) == 503
            if fault == "slow":
                server.process.send_signal(signal.SIGCONT)
            elif fault == "full":
                assert "maxmemory" in (await replica.until(state="unavailable"))["reason"]
                server.client.config_set("maxmemory", 0)
            else:
                status = await replica.status()
                assert (status["state"], status["wins"]) == ("unavailable", 100)
                server.start()
            await replica.win_at_last(range(100, 300))
            assert (await replica.until(wins=300, pending=0))["state"] == "learning"

    durable = () if fault == "wiped" else ("--appendonly", "yes", "--appendfsync", "always")
    with redis_server(*durable, password="hunter2") as server:
        asyncio.run(scenario(server))
    assert "hunter2" not in caplog.text


def test_a_worker_buffers_only_so_much_while_redis_is_away(settings, monkeypatch):
    monkeypatch.setattr(outbox, "BUFFER_BYTES", 4000)

    async def scenario(server):
        before = dropped("buffer_full")
        server.kill()
        async with Replica(settings(server.url)) as replica:
            replica.score(range(20_480))
            lost = dropped("buffer_full") - before
            assert 10_000 < lost < 20_480
            server.start()
            await replica.win_at_last([0])
            async with learning(settings(server.url)):
                assert (await replica.until(wins=1))["received"]["decision"] == 20_480 - lost

    with redis_server() as server:
        asyncio.run(scenario(server))


@pytest.mark.parametrize(
    ("patience", "during", "after"), [(1e9, "full", "learning"), (0.1, "frozen", "frozen")]
)
def test_at_its_limit_the_stream_stops_growing_says_so_and_keeps_what_it_took(
    settings, server, monkeypatch, patience, during, after
):
    monkeypatch.setattr("bidsight_models.online._OUTCOME_PATIENCE", patience)

    async def scenario():
        given, before = settings(server.url, learning_memory="100KB"), dropped("memory_limit")
        async with Replica(given) as replica:
            replica.score(range(5000))
            taken = 0
            while await replica.win(range(taken, taken + 10)) == 202:
                taken += 10
            assert dropped("memory_limit") - before > 4000
            status = await replica.status()
            assert (status["state"], status["pending"]) == ("no_learner", taken)
            assert await replica.win(range(9), "outcome") == 503
            assert server.client.memory_usage(store.Store(given).key("events", 0), 0) < 100_000
            async with learning(given):
                status = await replica.until(pending=0)
                assert status["wins"] == taken > 100
                assert status["received"]["outcome"] == 9
                replica.score(range(5000, 6000))
                assert await replica.win(range(5000, 6000)) == 503
                await replica.until(state=during)
                up = next(m for m in await replica.metrics() if m.name == "bidsight_learner_up")
                assert up.samples[0].value == 1
                monkeypatch.setattr("bidsight_service.learning.link.FULL_FOR", 0)
                assert (await replica.status())["state"] == after

    asyncio.run(scenario())


def test_namespaces_are_apart(settings, server):
    async def scenario():
        async with (
            Replica(settings(server.url)) as ours,
            Replica(settings(server.url, namespace=f"other-{time.time()}")) as theirs,
        ):
            await ours.win_at_last([1])
            assert [(await link.status())["pending"] for link in (ours, theirs)] == [1, 0]

    asyncio.run(scenario())


def test_tls_checks_the_certificate_and_the_password(settings, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)

    async def attempt(password, query):
        async with Replica(settings(f"rediss://:{password}@127.0.0.1:{port}{query}")) as replica:
            status = await replica.status()
            assert password not in str(status)
            return await replica.win([1])

    tls = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key)
    with redis_server(*tls, "--tls-auth-clients", "no", password="hunter2"):
        trusting = f"?ssl_ca_certs={certificate}"
        assert asyncio.run(attempt("hunter2", trusting)) == 202
        assert asyncio.run(attempt("hunter3", trusting)) == 503
        assert asyncio.run(attempt("hunter2", "")) == 503


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2",
        "redis://:hunter2@127.0.0.1?typo=1",
        "hunter2",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(settings, url):
    with pytest.raises(InputError, match=r"^--redis") as refusal:
        Learner(settings(url))
    assert "hunter2" not in str(refusal.value)


@pytest.fixture
def cluster():
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(redis_server("--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        for i, node in enumerate(nodes):
            send = node.client.execute_command
            send("CLUSTER", "ADDSLOTSRANGE", 16384 * i // 3, 16384 * (i + 1) // 3 - 1)
            send("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        for node in nodes:
            wait_for(lambda n=node: b"state:ok" in n.client.execute_command("CLUSTER", "INFO"))
        yield nodes


def test_replicas_and_learners_share_a_three_node_cluster(settings, cluster):
    def on(node, **options):
        return settings(
            cluster[node].url, shards=4, namespace="shared", learning_memory="9MB", **options
        )

    async def scenario():
        async with (
            Replica(on(0)) as first,
            Replica(on(1)) as second,
            learning(on(2, shard=2)),
            learning(on(0)),
        ):
            first.score(range(2000))
            second.score(range(2000, 4000))
            await second.win_at_last(range(3000))
            await first.win_at_last(range(1000, 4000))
            for replica in (first, second):
                status = await replica.until(wins=4000, pending=0)
                assert status["discarded"]["duplicate"] == 2000
            await first.until(price_state="off")

    asyncio.run(scenario())
    assert all(node.client.keys("*:events") for node in cluster)
