"""`bidsight serve`: binds the port, runs the workers, and replaces any that dies."""

import ipaddress
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe

from prometheus_client.multiprocess import mark_process_dead

from bidsight_models.errors import BundleError, ServiceError
from bidsight_service.learning.supervise import learning_processes
from bidsight_service.logs import configure_logging
from bidsight_service.settings import Settings
from bidsight_service.watcher import POLL_INTERVAL, BundleWatcher

logger = logging.getLogger(__name__)

BACKLOG = 2048
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Worker:
    """A worker process, and this end of the conversation that `worker.py` describes."""

    def __init__(self, listener: socket.socket, metrics_folder: str) -> None:
        self.listener = listener
        self.pipe, theirs = Pipe()
        descriptors = (theirs.fileno(), listener.fileno())
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bidsight_service.worker", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the supervisor, which stops all in order.
                env={
                    "OPENBLAS_NUM_THREADS": "1",
                    **os.environ,
                    "PROMETHEUS_MULTIPROC_DIR": metrics_folder,
                },
            )


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C, then drain."""
    configure_logging()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(ValueError, OSError):  # The usual 1,024 open files would cap the connections.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listeners = _bind(settings, stack)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bidsight-metrics-"))
        workers = [_Worker(listener, folder) for listener in listeners]
        # The workers start first, to import while the rest is set up, and also stop first.
        learning = stack.enter_context(ExitStack())
        stack.callback(_stop, workers, settings)
        watcher = BundleWatcher(settings.bundle)
        settings = learning.enter_context(learning_processes(settings, watcher))
        _start(workers, settings, watcher)
        host, port = listeners[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        logger.info("Serving model %s on %s (see /docs)", watcher.bundle.manifest.version, url)
        _keep_running(workers, settings, watcher, folder)


def _keep_running(
    workers: list[_Worker], settings: Settings, watcher: BundleWatcher, metrics_folder: str
) -> None:
    """Replace dead workers. Bundles are held here, so that works even while the path is bad."""
    while True:
        time.sleep(POLL_INTERVAL)
        with suppress(Exception):  # The workers report what is wrong with a bundle.
            current = watcher.bundle
            watcher.fallback = current if watcher.poll() else watcher.fallback
        for index, worker in enumerate(workers):
            if worker.process.poll() is not None:
                workers[index] = _successor(worker, metrics_folder)
                try:
                    _start([workers[index]], settings, watcher)
                except BundleError as error:  # Its checksums are right, but it doesn't run.
                    watcher.bundle, watcher.refusal = watcher.fallback or watcher.bundle, str(error)
                except ServiceError as error:
                    logger.error("%s", error)


def _bind(settings: Settings, stack: ExitStack) -> list[socket.socket]:
    """One socket for each worker, all on one port, so that the kernel spreads connections."""
    place = f"{settings.host}:{settings.port}"
    try:
        family, *_, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ServiceError(
                f"{settings.host} can be reached from other machines, so it needs a token. Set "
                "BIDSIGHT_TOKEN to a long random secret, such as `openssl rand -hex 32` prints."
            )
        # SO_REUSEPORT would quietly share the port with another service, so first try without.
        with _socket(family, shared=False) as probe:
            probe.bind(address)
            address = probe.getsockname()
        shared = settings.workers > 1
        listeners = [stack.enter_context(_socket(family, shared)) for _ in range(settings.workers)]
        for listener in listeners:
            listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ServiceError(
            f"Can't listen on {place}: {error}. Choose another --host or --port."
        ) from None
    return listeners


def _socket(family: int, shared: bool) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _start(workers: list[_Worker], settings: Settings, watcher: BundleWatcher) -> None:
    """Open the sockets together once all have loaded, lest the quickest take every client."""
    try:
        for worker in workers:
            worker.pipe.send((settings, watcher))
        for worker in workers:
            if failure := worker.pipe.recv():
                raise BundleError(failure)
        for worker in workers:
            worker.listener.listen(BACKLOG)
            worker.pipe.send(None)
    except EOFError, ConnectionError:
        raise ServiceError("A worker ended while starting; its messages are above.") from None


def _successor(dead: _Worker, metrics_folder: str) -> _Worker:
    """A worker on the same socket, where new connections have been waiting meanwhile."""
    process = dead.process
    logger.error(
        "Worker %d ended with status %d; starting another", process.pid, process.returncode
    )
    dead.pipe.close()
    mark_process_dead(process.pid, metrics_folder)  # type: ignore[no-untyped-call]
    return _Worker(dead.listener, metrics_folder)


def _stop(workers: list[_Worker], settings: Settings) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for worker in workers:
        worker.process.terminate()
        worker.pipe.close()
        worker.listener.close()
    deadline = time.monotonic() + settings.drain + settings.read_timeout + 10
    for worker in workers:
        try:
            worker.process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            worker.process.kill()
