"""Runs a real `bidsight serve` on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

BIDSIGHT = [sys.executable, "-m", "bidsight"]


def wait_for(condition, timeout=60):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(0.02)
    return value


def assert_same_scores(found, expected):
    """Equal in every expected field, but for float32 sums that depend on the batch's size."""
    for one, other in zip(found, expected, strict=True):
        for name, value in other.items():
            assert one[name] == (pytest.approx(value, 1e-4) if type(value) is float else value), (
                name
            )


@dataclass
class Service:
    process: subprocess.Popen
    log_path: Path
    port: int = 0
    client: httpx.Client = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def log(self):
        return self.log_path.read_text()

    def score(self, requests):
        response = self.client.post("/v1/score", json={"requests": requests})
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def status(self):
        return self.client.get("/v1/status").raise_for_status().json()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "bidsight_service.worker" in child.cmdline():
                    found.append(child)
        return found


@contextmanager
def serve(bundle, *arguments, env=None, learning=True):
    """Yield the running service. With `learning=False` it finds no Redis, and starts sooner."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "BIDSIGHT_PORT": "0",
            "BIDSIGHT_DRAIN": "0",
            "BIDSIGHT_STATE": f"{folder}/state",
            **({} if learning else {"PATH": ""}),
            **(env or {}),
        }
        log_path = Path(folder) / "log"
        with log_path.open("w") as log:
            command = [*BIDSIGHT, "serve", *map(str, [bundle, *arguments])]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        service = Service(process, log_path)

        def address():
            assert process.poll() is None, service.log()
            return re.search(r"Serving model \w+ on http://\S+:(\d+)", service.log())

        token = environment.get("BIDSIGHT_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            service.port = int(wait_for(address)[1])
            with httpx.Client(
                base_url=service.url, headers=headers, timeout=60, trust_env=False, verify=False
            ) as service.client:
                yield service
        finally:
            process.terminate()
            process.wait()
            print(service.log())  # pytest shows it if the test fails.


@contextmanager
def traffic(service, requests, clients=3):
    """Keep scoring in the background, and yield the list of replies. Any failure is raised."""
    replies, done = [], threading.Event()

    def client():
        while not done.wait(0.002):
            reply = service.client.post("/v1/score", json={"requests": requests})
            replies.append(reply.raise_for_status().json())

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            done.set()
        for future in futures:
            future.result()
