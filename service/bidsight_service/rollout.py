"""Swapping in each new bundle, which is verified and warmed off the request path."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

from bidsight_models.bundle import MANIFEST
from bidsight_models.errors import BundleError
from bidsight_service.engine import Engine
from bidsight_service.metrics import REFUSED, RELOADS
from bidsight_service.model import Model
from bidsight_service.watcher import POLL_INTERVAL, BundleWatcher

logger = logging.getLogger(__name__)


class Rollout:
    """Keeps one worker's engine on the latest good bundle."""

    def __init__(self, engine: Engine, watcher: BundleWatcher) -> None:
        self._engine = engine
        self._watcher = watcher
        self._written = self._write_time()

    async def follow(self) -> None:
        """Run until cancelled."""
        while True:
            REFUSED.set(self._watcher.refusal is not None)
            await asyncio.sleep(POLL_INTERVAL)
            if self._watcher.changed():
                await self._reload()

    def status(self) -> dict[str, Any]:
        """The model's part of `/v1/status`."""
        return {
            "model": self._engine.model.scorer.version,
            "model_age": round(time.time() - self._written, 3),
            "bundle_refused": self._watcher.refusal,
        }

    def metrics(self) -> list[Metric]:
        """The same for Prometheus."""
        status = self.status()
        return [
            InfoMetricFamily("bidsight_model", "The model served.", {"version": status["model"]}),
            GaugeMetricFamily(
                "bidsight_model_age_seconds",
                "Time since the served bundle was written.",
                status["model_age"],
            ),
        ]

    async def _reload(self) -> None:
        try:
            model = await asyncio.to_thread(self._load)
        except Exception as error:  # Whatever is at the path, the old model keeps serving.
            self._watcher.bundle = self._engine.model.scorer.bundle
            self._watcher.refusal = str(error)
            RELOADS.labels("refused").inc()
            logger.error(
                "Keeping model %s, because the new bundle is refused: %s",
                self._engine.model.scorer.version,
                error,
                exc_info=not isinstance(error, BundleError),
            )
            return
        if model is not None:
            self._engine.swap(model)
            self._written = self._write_time()
            RELOADS.labels("swapped").inc()
            logger.info("Now serving model %s", model.scorer.version)

    def _load(self) -> Model | None:
        bundle = self._watcher.poll()
        debias = self._engine.model.scorer.debias
        return None if bundle is None else Model.load(bundle, debias=debias)

    def _write_time(self) -> float:
        with suppress(OSError):
            return (self._watcher.path / MANIFEST).stat().st_mtime
        return time.time()
