"""Starting Bidsight and its peers on loopback. Each peer gets a virtual environment of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import httpx
import psutil

from benchmarks.workload import CACHE, FEATURES
from bidsight_models.graph import SUMMARY

PEERS = Path(__file__).parent / "peers"
MODELS = Path(__file__).parents[1] / "models"
HOST = "127.0.0.1"
OLDER_PYTHON = os.environ.get("PEER_PYTHON", "python3.12")
"""For MLServer and Triton's Python backend, which have no build for this one."""

SETTINGS = {
    "bidsight": [None],
    "fastapi": [None],
    "mosec": [1, 32, 64],  # The most requests in a batch, for which it waits up to 1 ms.
    "mlserver": [1, 64],  # The same.
    "triton": [0, 500],  # The microseconds that its dynamic batcher may wait.
}
"""Every setting is measured, and each case reports the server's best."""


@dataclass
class Server:
    """A running server, and the seconds that it took to become ready."""

    name: str
    port: int
    process: psutil.Process
    start_up: float

    def cpu(self) -> float:
        """CPU seconds used so far by all of its processes."""
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def settled_cpu(self) -> float:
        """The same once it is idle, so that work it put off is counted too."""
        used = self.cpu()
        while True:
            time.sleep(0.15)
            before, used = used, self.cpu()
            if used - before < 0.025:
                return used


@contextmanager
def running(name: str, setting: int | None, bundle: Path) -> Iterator[Server]:
    """Start a server, and stop all of its processes afterwards."""
    port = _free_port()
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        command, variables, ready = _RECIPES[name](setting, port, Path(scratch))
        environment = os.environ | {
            "BUNDLE": str(bundle),
            "BIDSIGHT_BUNDLE": str(bundle),
            "PYTHONPATH": f"{PEERS}{os.pathsep}{MODELS}",
            "OPENBLAS_NUM_THREADS": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            "OTEL_SDK_DISABLED": "true",
        }
        began = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)),
            env=environment | variables,
            cwd=scratch,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False) as client:
                while not _answers(client, ready):
                    if process.poll() is not None or time.perf_counter() - began > 120:
                        raise RuntimeError(f"{name} did not start:\n{Path(log.name).read_text()}")
                    time.sleep(0.02)
            yield Server(name, port, process, time.perf_counter() - began)
        finally:
            try:
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    process.terminate()
                    process.wait(5)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _answers(client: httpx.Client, path: str) -> bool:
    with suppress(httpx.TransportError):
        if path == "/v1/score":
            return client.post(path, json={"requests": [{"features": {}}]}).is_success
        return client.get(path).is_success
    return False


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def _environment(name: str, python: str = sys.executable) -> Path:
    """The peer's virtual environment, with the same ONNX Runtime and msgspec as this one."""
    folder, requirements = CACHE / f"venv-{name}", PEERS / f"{name}.txt"
    shared = [f"{package}=={version(package)}" for package in ("onnxruntime", "msgspec")]
    marker, wanted = folder / "installed", f"{python}{requirements.read_text()}{shared}"
    if not marker.exists() or marker.read_text() != wanted:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        subprocess.run([python, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
        subprocess.run([*pip, "-r", requirements, "scipy", *shared], check=True)
        marker.write_text(wanted)
    return folder


def _bidsight(_: None, port: int, folder: Path):
    options = ["--port", port, "--state", folder / "state", "--attribution-window", "1s"]
    return [sys.executable, "-m", "bidsight", "serve", *options], {}, "/v1/score"


def _fastapi(_: None, port: int, folder: Path):
    options = ["--host", HOST, "--port", port, "--no-access-log", "--timeout-keep-alive", 60]
    return [sys.executable, "-m", "uvicorn", "textbook_fastapi:app", *options], {}, "/v1/score"


def _mosec(batch: int, port: int, folder: Path):
    options = ["--address", HOST, "--port", port, "--log-level", "error", "--timeout", 30_000]
    command = [_environment("mosec") / "bin/python", PEERS / "mosec_server.py", *options]
    return command, {"BATCH": str(batch)}, "/v1/score"


def _mlserver(batch: int, port: int, folder: Path):
    server = {
        "host": HOST,
        "http_port": port,
        "grpc_port": _free_port(),
        "metrics_endpoint": None,
        "parallel_workers": 0,
        "gzip_enabled": False,
        "debug": False,
    }
    model = {"name": "model", "implementation": "mlserver_model.Scoring"}
    if batch > 1:
        model |= {"max_batch_size": batch, "max_batch_time": 0.001}
    (folder / "settings.json").write_text(json.dumps(server))
    (folder / "model-settings.json").write_text(json.dumps(model))
    command = [_environment("mlserver", OLDER_PYTHON) / "bin/mlserver", "start", folder]
    return command, {}, "/v2/models/model/ready"


def _triton(delay: int, port: int, folder: Path):
    (packages,) = _environment("triton", OLDER_PYTHON).glob("lib/python*/site-packages")
    ask = "import sysconfig; print(*sysconfig.get_config_vars('prefix', 'LIBDIR'), sep='\\n')"
    prefix, libraries = subprocess.check_output([OLDER_PYTHON, "-c", ask], text=True).splitlines()
    home, model = packages / "pytriton/tritonserver", folder / "models/model"
    # As PyTriton does, put this Python's stub where the backend looks for it.
    stub = home / f"python_backend_stubs/{packages.parent.name.removeprefix('python')}"
    shutil.copytree(stub, home / "backends/python", dirs_exist_ok=True, copy_function=_link_once)
    (model / "1").mkdir(parents=True)
    shutil.copy(PEERS / "triton_model.py", model / "1/model.py")
    (model / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: 4096
        input {{ name: "ids", data_type: TYPE_INT32, dims: {len(FEATURES)} }}
        output {{ name: "summary", data_type: TYPE_FP32, dims: {len(SUMMARY)} }}
        instance_group {{ kind: KIND_CPU, count: 1 }}
        dynamic_batching {{ max_queue_delay_microseconds: {delay} }}
    """)
    command = [
        home / "bin/tritonserver",
        f"--model-repository={model.parent}",
        f"--backend-directory={home / 'backends'}",
        f"--http-address={HOST}",
        f"--http-port={port}",
        "--http-thread-count=1",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--log-info=false",
        "--exit-timeout-secs=2",
    ]
    variables = {
        "PYTHONHOME": prefix,
        "PACKAGES": str(packages),
        "MODELS": str(MODELS),
        "LD_LIBRARY_PATH": libraries,
    }
    return command, variables, "/v2/models/model/ready"


def _link_once(source: str, target: str) -> None:
    with suppress(FileExistsError):
        Path(target).symlink_to(source)


_RECIPES = {
    "bidsight": _bidsight,
    "fastapi": _fastapi,
    "mosec": _mosec,
    "mlserver": _mlserver,
    "triton": _triton,
}
