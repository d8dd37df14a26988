"""One worker process. The supervisor starts it as `python -m` with a pipe and a socket.

Over the pipe come the settings and the bundle; back goes None, or the reason why the model can't
be loaded; then comes the word to listen. SIGTERM makes the worker drain. If the pipe closes
without it, the supervisor was killed, and the worker only finishes the requests under way.
"""

import asyncio
import gc
import os
import shutil
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import uvicorn
import uvloop

from bidsight_models.errors import BundleError
from bidsight_service.app import create_app
from bidsight_service.direct import DirectProtocol, make_planner
from bidsight_service.engine import Engine
from bidsight_service.learning.link import Link
from bidsight_service.logs import configure_logging
from bidsight_service.metrics import note_worker_start
from bidsight_service.model import Model
from bidsight_service.protocol import GuardedProtocol
from bidsight_service.rollout import Rollout
from bidsight_service.routes import busy_routes
from bidsight_service.settings import Settings
from bidsight_service.watcher import BundleWatcher


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def main(pipe: Connection, listener: socket.socket) -> None:
    """Load the model, and serve until the pipe closes or a signal comes."""
    supervisor = os.getppid()
    configure_logging()
    # uvicorn raises these again after draining, which would cut off the decision log's last flush.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A thread that loads a model or renders metrics must not keep requests waiting for 5 ms.
    sys.setswitchinterval(0.0002)
    with suppress(EOFError, ConnectionError):
        uvloop.run(_serve(pipe, listener, *pipe.recv()))
    if os.getppid() != supervisor:
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)


async def _serve(
    pipe: Connection, listener: socket.socket, settings: Settings, watcher: BundleWatcher
) -> None:
    try:
        model = Model.load(watcher.bundle, debias=not settings.no_debias)
    except BundleError as error:
        pipe.send(str(error))
        return
    engine = Engine(model, Link(settings, model.scorer), settings)
    del model  # This function outlives it.
    rollout = Rollout(engine, watcher)
    stopping = asyncio.Event()
    protocol: Any = partial(GuardedProtocol, settings)
    if settings.transport == "direct":
        protocol = partial(
            DirectProtocol, settings, make_planner(busy_routes(engine), settings.max_body)
        )
    config = uvicorn.Config(
        create_app(engine, rollout, stopping),
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_lame_duck=settings.drain,
        timeout_graceful_shutdown=int(settings.read_timeout) + 1,
    )
    server = _Server(config, stopping)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(pipe.fileno())
        if not server.should_exit:
            config.timeout_lame_duck = 0  # Free the port for whatever replaces the supervisor.
            server.should_exit = True

    note_worker_start()
    gc.freeze()
    gc.set_threshold(50_000)  # A batch's objects then die by their counts before any collection.
    pipe.send(None)
    pipe.recv()
    loop.add_reader(pipe.fileno(), stop)
    async with engine.link:
        following = asyncio.create_task(rollout.follow())
        await server.serve([listener])
        following.cancel()
    engine.recorder.flush()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
