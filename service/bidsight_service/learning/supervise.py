"""The processes that `bidsight serve` runs beside its workers: a private Redis, and the learner."""

import ctypes
import fcntl
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from bidsight_models.errors import ServiceError
from bidsight_service.learning.needs import NO_REDIS, check_url, redis_program, state_folder
from bidsight_service.settings import Settings
from bidsight_service.watcher import BundleWatcher

logger = logging.getLogger(__name__)

_SET_PARENT_DEATH_SIGNAL = 1
_LONGEST_SOCKET_PATH = 100
_SOCKET = "redis.sock"
_REDIS_OPTIONS = {
    "port": "0",
    "unixsocket": _SOCKET,
    "unixsocketperm": "600",
    "appendonly": "yes",
    "appendfsync": "always",  # `everysec` can answer before it writes, and lose that to kill -9.
    "save": "",
    "loglevel": "warning",
    "logfile": "redis.log",
}


@contextmanager
def learning_processes(settings: Settings, watcher: BundleWatcher) -> Iterator[Settings]:
    """Run what the settings call for, and yield them with the URL of the Redis in use, if any.

    A learner gets its bundle from `watcher`, so it can start again while the path holds a bad one.
    """
    check_url(settings)
    with ExitStack() as stack:
        if settings.redis is None:
            url = _start_private_redis(settings, stack)
            settings = settings.model_copy(update={"redis": url and SecretStr(url)})
        if settings.redis and not settings.no_learner:
            state_folder(settings, "joined", settings.namespace)
            command = [sys.executable, "-P", "-m", "bidsight_service.learning.learner"]
            threads = {"OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}

            def stdin() -> bytes:
                return pickle.dumps((settings, watcher.bundle, watcher.fallback))

            stack.enter_context(_kept("The learner", command, stdin, env={**threads, **os.environ}))
        yield settings


def _start_private_redis(settings: Settings, stack: ExitStack) -> str | None:
    program = redis_program()
    if program is None:
        logger.warning("%s", NO_REDIS)
        return None
    try:
        folder = state_folder(settings, "redis")
        folder.chmod(0o700)
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        _lock(descriptor, settings.state)
    except ServiceError as error:
        if "state" in settings.model_fields_set:
            raise
        logger.warning("Online learning is off. %s", error)
        return None
    path = str(folder / _SOCKET)
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        path = f"/proc/{os.getpid()}/fd/{descriptor}/{_SOCKET}"
    command = [str(Path(program).absolute())]
    for name, value in _REDIS_OPTIONS.items():
        command += f"--{name}", value
    # Redis inherits the lock, so that the next service waits until it is really gone.
    exited = stack.enter_context(_kept("Redis", command, cwd=folder, pass_fds=[descriptor]))
    while not _answers(path):
        if exited.wait(0.02):
            raise ServiceError(f"{program} did not start; see {folder / 'redis.log'}")
    return f"unix://{quote(path)}"


def _lock(descriptor: int, state: Path) -> None:
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise ServiceError(
        f"Another service is using {state}. Give each its own --state, or share one --redis."
    )


def _answers(path: str) -> bool:
    """Whether Redis is up and has loaded its data."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(path)
        connection.sendall(b"PING\r\n")
        return connection.recv(64).startswith(b"+PONG")
    return False


@contextmanager
def _kept(
    name: str, command: Sequence[str], stdin: Callable[[], bytes] = bytes, **options: Any
) -> Iterator[threading.Event]:
    """Keep a program running within the block. The event tells whether it has ever exited."""
    stop, exited = threading.Event(), threading.Event()

    def keep() -> None:
        pause = 0.0
        while not stop.wait(pause):
            started = time.monotonic()
            try:
                status = _run(command, stdin(), stop, options)
            except OSError as error:
                status = str(error)
            exited.set()
            if not stop.is_set():
                logger.error("%s ended (%s); starting it again", name, status)
            pause = min(2 * pause + 0.1, 5) if time.monotonic() - started < 3 else 0

    thread = threading.Thread(target=keep, daemon=True)
    thread.start()
    try:
        yield exited
    finally:
        stop.set()
        thread.join()


def _run(command: Sequence[str], stdin: bytes, stop: threading.Event, options: Any) -> str:
    # Its own session shields it from Ctrl-C, so that it outlasts the draining of the workers.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, start_new_session=True, preexec_fn=tether(), **options
    ) as process:
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(stdin)
        while process.poll() is None and not stop.wait(0.05):
            pass
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
    return f"status {process.returncode}"


def tether() -> Callable[[], None] | None:
    """What a child runs so that Linux kills it when the thread that started it ends."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return tie
