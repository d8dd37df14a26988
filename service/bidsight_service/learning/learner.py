"""The learner's process: it takes the shards that are free, and publishes their coefficients."""

import asyncio
import gc
import logging
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bidsight_models.bundle import Bundle
from bidsight_models.errors import BidsightError, BundleError, InputError
from bidsight_models.online import OnlineModel
from bidsight_service.learning.needs import check_url, state_folder
from bidsight_service.learning.progress import Published, model_name
from bidsight_service.learning.shard import Shard, Superseded
from bidsight_service.learning.store import FAILURES, Store
from bidsight_service.logs import configure_logging
from bidsight_service.model import Model
from bidsight_service.settings import Settings
from bidsight_service.watcher import POLL_INTERVAL, BundleWatcher

logger = logging.getLogger("bidsight_service.learner")

ROUND = 0.7
"""Seconds of work after which all shards are committed, even if there is more to do."""


class Learner:
    """Active for each of its shards that has no other learner, and a standby for the rest."""

    def __init__(self, settings: Settings, bundle: Bundle | None = None) -> None:
        """It starts from `bundle`, if given, and follows the settings' path from there."""
        check_url(settings)
        if settings.redis is None:
            raise InputError("--redis (or BIDSIGHT_REDIS): give the URL that the service uses")
        if (settings.shard or 0) >= settings.shards:
            raise InputError(f"--shard: must be under --shards, which is {settings.shards}")
        self._settings = settings
        self._watcher = BundleWatcher(settings.bundle, bundle)
        state_folder(settings, "joined", settings.namespace)
        self.scorer = Model.load(self._watcher.bundle, debias=not settings.no_debias).scorer
        self.store = Store(settings)
        self.active: dict[int, Shard] = {}
        self._numbers = range(settings.shards) if settings.shard is None else [settings.shard]
        self._former: dict[int, Shard | None] = {}
        self._said: dict[int, str] = {}

    async def run(self, stop: asyncio.Event) -> None:
        """Learn until told to stop, then write out the joined log and hand over at once."""
        try:
            while not stop.is_set():
                due = await self.round()
                gc.collect()
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), due - time.monotonic())
            await self.round(last=True)
        finally:
            await self.store.close()

    async def round(self, *, last: bool = False) -> float:
        """One step on each shard. Returns the monotonic time at which the next is due."""
        self._follow_bundle()
        due = {}
        for number in list(self.active) if last else self._numbers:
            with self._surviving(number):
                if shard := self.active.get(number) or await self._take_over(number):
                    due[number] = await shard.advance(self.scorer, ROUND / len(self.active))
        # Published first, so that scores are never behind what the status says was learned.
        with suppress(*FAILURES):
            await self._publish()
        for number in due:
            with self._surviving(number):
                await self.active[number].commit(flush=last)
                self._say(number, f"learning for model {self.scorer.version}")
                if last:
                    await self.store.lease(number, duration=0)
        return min(due.values(), default=time.monotonic() + POLL_INTERVAL)

    @contextmanager
    def _surviving(self, number: int) -> Iterator[None]:
        try:
            yield
        except Superseded:
            self._former[number] = self.active.pop(number, None)
        except FAILURES as error:
            self._say(number, f"waiting for Redis: {error}", logging.WARNING)

    async def _take_over(self, number: int) -> Shard | None:
        lease = await self.store.lease(number)
        if lease is None:
            self._former.pop(number, None)
            self._say(number, "standing by for the active learner")
            return None
        shard = Shard(self._settings, self.store, number, self.scorer)
        await shard.resume(lease, self._former.get(number))
        self._former.pop(number, None)
        self.active[number] = shard
        return shard

    async def _publish(self) -> None:
        """The learner of the first shard that has one adds up the statistics of all."""
        if not self.active:
            return
        for number in range(min(self.active)):
            if (await self.store.report(number)).has_learner:
                return
        name, models = model_name(self.scorer), []
        for number in range(self._settings.shards):
            if (shard := self.active.get(number)) and shard.scorer is self.scorer:
                models.append(shard.model)
            elif state := await self.store.model(number, name):
                models.append(OnlineModel.from_bytes(self.scorer, state))
        model = OnlineModel.merged(models or [OnlineModel(self.scorer)])
        await self.store.publish(
            Published(model=name, correction=model.correction(), status=model.status())
        )

    def _follow_bundle(self) -> None:
        try:
            if bundle := self._watcher.poll():
                self.scorer = Model.load(bundle, debias=self.scorer.debias).scorer
        except BundleError as error:
            logger.error("The learner keeps model %s: %s", self.scorer.version, error)

    def _say(self, number: int, message: str, level: int = logging.INFO) -> None:
        if self._said.get(number) != message:
            self._said[number] = message
            who = f"Learner of shard {number}" if self._settings.shards > 1 else "Learner"
            logger.log(level, "%s: %s", who, message)


def learn(settings: Settings, bundle: Bundle | None = None, fallback: Bundle | None = None) -> None:
    """Learn until SIGTERM or Ctrl-C. The `fallback` is for a `bundle` that doesn't run."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            learner = Learner(settings, bundle)
        except BundleError:
            if fallback is None:
                raise
            learner = Learner(settings, fallback)
        # Collecting in the midst of a round, among its many records, would add a third to its cost.
        gc.freeze()
        gc.disable()
        await learner.run(stop)

    configure_logging()
    asyncio.run(main())


if __name__ == "__main__":
    try:
        learn(*pickle.load(sys.stdin.buffer))  # From `supervise`, to keep passwords out of `ps`.
    except BidsightError as error:
        sys.exit(f"Error: {error}")
