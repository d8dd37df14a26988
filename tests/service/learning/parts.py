"""Real parts for the learning tests and benchmarks: Redis servers, learners and traffic."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
import redis

from bidsight_service.learning.entries import as_lines, pack_decisions
from tests.service.harness import BIDSIGHT, wait_for


def _child(service, word):
    for child in psutil.Process(service.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if word in " ".join(child.cmdline()):
                return child
    return None


def redis_of(service):
    return _child(service, "redis-server")


def learner_of(service):
    return _child(service, "learning.learner")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """A Redis on a loopback port, which can be stopped and started again on the same data."""

    def __init__(self, folder, options, password):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=None, protocol=2)
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", folder, "--save", "", "--logfile", "log", *map(str, options)]
        self._command += ["--requirepass", password] if password else []

    def start(self):
        self.process = subprocess.Popen(self._command)
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def _answers(self):
        assert self.process.poll() is None
        with suppress(redis.ConnectionError):
            return self.client.ping()


@contextmanager
def redis_server(*options, password=None):
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, options, password)
        server.start()
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def learn(bundle, *arguments):
    """A running `bidsight learn`, and a function that gives what it has said."""
    with tempfile.NamedTemporaryFile("w") as log:
        command = [*BIDSIGHT, "learn", *map(str, [bundle, *arguments])]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                yield process, Path(log.name).read_text
            finally:
                process.terminate()


def entry_of(layout, decisions):
    return pack_decisions(layout, as_lines(decisions), [each.id for each in decisions])


def requests_for(auctions, prefix):
    rows = auctions.features.to_dicts()
    return [{"id": f"{prefix}{i}", "features": row} for i, row in enumerate(rows)]


def events_for(auctions, prefix):
    """What the logging policy would report: bids and wins, and apart from them the outcomes."""
    events, outcomes = [], []
    for i, (bid, won, price, outcome) in enumerate(
        auctions.log().select("bid", "won", "price", "outcome").rows()
    ):
        events.append({"id": f"{prefix}{i}", "type": "bid", "bid": bid})
        events += [{"id": f"{prefix}{i}", "type": "win", "price": price}] * won
        outcomes += [{"id": f"{prefix}{i}", "type": "outcome"}] * bool(outcome)
    return events, outcomes


def post(service, events):
    return service.client.post("/v1/events", content=msgspec.json.encode({"events": events}))


def learned(service):
    """The status of online learning, once nothing is pending."""

    def settled():
        online = service.status()["online"]
        return not online["pending"] and online["state"] != "unavailable" and online

    return wait_for(settled)
