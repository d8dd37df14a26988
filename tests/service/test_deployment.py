"""The compose file's stack, run as plain processes, and the monitoring of it."""

import json
import math
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from tests.docs.pages import ROOT
from tests.service.harness import BIDSIGHT, wait_for
from tests.service.learning.parts import free_port

MONITORING = ROOT / "service" / "monitoring"
COMPOSE = (ROOT / "docker-compose.yml").read_text()
GROUPS = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = {rule["alert"] for rule in RULES if "alert" in rule}

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Start the stack with local addresses and paths, and yield a way to ask its Prometheus."""
    folder = tmp_path_factory.mktemp("stack")
    port, redis_port, prometheus_port = free_port(), free_port(), free_port()

    def localize(text):
        for old, new in {
            "service:8000": f"127.0.0.1:{port}",
            "redis:6379": f"127.0.0.1:{redis_port}",
            "/models/model": f"{folder}/model",
            "${BIDSIGHT_TOKEN:-demo}": "demo",
            "alerts.yml": f"{MONITORING}/alerts.yml",
            ": 10s": ": 1s",
            ": 5s": ": 1s",
        }.items():
            text = text.replace(old, new)
        return text

    services = yaml.safe_load(localize(COMPOSE))["services"]
    (folder / "prometheus.yml").write_text(localize((MONITORING / "prometheus.yml").read_text()))
    image = {"BIDSIGHT_BUNDLE": f"{folder}/model", "BIDSIGHT_PORT": str(port)}

    with ExitStack() as stack:

        def start(command, **environment):
            process = subprocess.Popen(command, cwd=folder, env=os.environ | image | environment)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        address = f"127.0.0.1:{prometheus_port}"
        own_files = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        start(["prometheus", *own_files, f"--web.listen-address={address}"])
        start([*services["redis"]["command"], "--bind", "127.0.0.1", "--port", str(redis_port)])
        assert start([*BIDSIGHT, *services["model"]["command"], "--rows", "100000"]).wait() == 0
        for name in ("service", "learner", "traffic"):
            start([*BIDSIGHT, *services[name]["command"]], **services[name]["environment"])
        client = stack.enter_context(httpx.Client(base_url=f"http://{address}", trust_env=False))

        def values(expression):
            expression = expression.replace("$job", "bidsight").replace("$__rate_interval", "1m")
            reply = client.get("/api/v1/query", params={"query": expression}).raise_for_status()
            return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

        def learning():
            with suppress(httpx.HTTPError):
                return values('rate(bidsight_learned_total{type="outcome"}[1m]) > 0')

        wait_for(learning)
        yield values


@needs_prometheus
def test_every_dashboard_query_has_data(query):
    dashboard = json.loads((MONITORING / "grafana" / "dashboards" / "bidsight.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
    assert len(targets) > 30

    def has_data(target):
        values = query(target["expr"])
        return values and all(map(math.isfinite, values))

    with suppress(TimeoutError):  # A rate needs a second scrape of its series.
        wait_for(lambda: all(map(has_data, targets)), timeout=20)
    assert [target["expr"] for target in targets if not has_data(target)] == []
    assert query("bidsight_workers") == [2]
    assert query("bidsight_learner_up") == [1]


@needs_prometheus
def test_every_series_that_a_rule_selects_exists(query):
    expressions = " ".join(rule["expr"] for rule in RULES)
    selectors = set(re.findall(r"(?<![\w:])(?:up|bidsight_\w+)(?:{.*?})?", expressions))
    assert len(selectors) > 20
    assert [selector for selector in selectors if not query(selector)] == []


@needs_prometheus
def test_promtool_passes_the_alerts_unit_tests():
    command = ["promtool", "test", "rules", MONITORING / "alerts.test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_fired_by_a_test_and_has_a_remedy():
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test.get("alert_rule_test", [])]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == ALERTS
    page = (ROOT / "docs" / "operations.md").read_text()
    assert set(re.findall(r"^\| `(Bidsight\w+)` \|.+\|.+\|$", page, re.MULTILINE)) == ALERTS


def test_compose_opens_ports_on_loopback_only_and_mounts_what_exists():
    services = yaml.safe_load(COMPOSE)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
    sources = [each.split(":")[0] for service in services for each in service.get("volumes", [])]
    assert all((ROOT / source).exists() for source in sources if source.startswith("."))
