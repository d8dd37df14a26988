"""A worker's link to learning: decisions and events go out, and corrections come in."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from prometheus_client import Metric

from bidsight_models.errors import ServiceError
from bidsight_models.schema import ScoreRequest
from bidsight_models.scorer import Scorer
from bidsight_service.learning import status
from bidsight_service.learning.entries import Decision, Layout
from bidsight_service.learning.events import Event
from bidsight_service.learning.needs import FULL, NO_LEARNER, why_off
from bidsight_service.learning.outbox import Outbox
from bidsight_service.learning.progress import Published, model_name
from bidsight_service.learning.store import FAILURES, TIMEOUT, Report, Store
from bidsight_service.settings import Settings
from bidsight_service.wire import HttpError

logger = logging.getLogger(__name__)

FOLLOW_INTERVAL = 0.25
FULL_FOR = 10
"""Seconds for which the status tells that the memory limit turned something away."""
LEARNER_START = 30
"""Seconds in which the service's own learner may be starting, or any may be changing models."""


class Link:
    """Use it as an async context manager. Nothing here makes scoring wait for Redis."""

    def __init__(self, settings: Settings, scorer: Scorer) -> None:
        self._store = Store(settings)
        self._why_off = why_off(settings)
        self._scorer = scorer
        shards = range(settings.shards if settings.redis else 0)
        self._outboxes = [Outbox(self._store, shard, _layout(scorer)) for shard in shards]
        self._tasks: list[asyncio.Task[None]] = []
        self._published: Published | None = None
        self._reports: Sequence[Report] = ()
        self._learner_due = time.monotonic() + (0 if settings.no_learner else LEARNER_START)
        self._model_due = time.monotonic() + LEARNER_START

    async def __aenter__(self) -> Self:
        if self._outboxes:
            with suppress(ServiceError, *FAILURES):  # Start out corrected, if Redis is quick.
                await asyncio.wait_for(self._refresh(), TIMEOUT / 2)
            jobs = [self._follow(), *(outbox.run() for outbox in self._outboxes)]
            self._tasks = list(map(asyncio.create_task, jobs))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(outbox.flush() for outbox in self._outboxes))
        await self._store.close()

    def record(self, requests: Sequence[ScoreRequest], values: Sequence[Sequence[Any]]) -> None:
        """Log the decisions just made. Those with no id can never be joined, and are left out."""
        if not self._outboxes:
            return
        decisions = [
            Decision(request.id, request.bid, request.floor, request.auction, row)
            for request, row in zip(requests, values, strict=False)
            if request.id is not None
        ]
        for outbox, part in self._by_shard(decisions):
            outbox.add(part)

    def use(self, scorer: Scorer) -> None:
        """Change to another model, from the next decision on."""
        for outbox in self._outboxes:
            outbox.pack()
            outbox.layout = _layout(scorer)
        self._scorer = scorer
        self._model_due = time.monotonic() + LEARNER_START
        self._apply()

    def send(self, events: Sequence[Event]) -> asyncio.Future[Any]:
        """Done once Redis has the events. Any failure is an `HttpError` that asks for a retry."""
        if not self._outboxes:
            raise HttpError(503, self._why_off)
        writes = [outbox.send(part) for outbox, part in self._by_shard(events)]
        return writes[0] if len(writes) == 1 else asyncio.gather(*writes)

    async def status(self) -> dict[str, Any]:
        """The `online` part of `/v1/status`."""
        fault = await self._check() if self._outboxes else {"state": "off", "reason": self._why_off}
        current = self._current()
        return {
            "state": "learning",
            "reason": None,
            **status.summarize(self._reports, model_name(self._scorer), self._store.memory),
            **(current.status if current else {}),
            **fault,
        }

    async def metrics(self) -> list[Metric]:
        """The learning metrics, or none where learning is off."""
        return list(status.metrics(await self.status())) if self._outboxes else []

    def _by_shard[T: (Decision, Event)](
        self, items: Sequence[T]
    ) -> Iterable[tuple[Outbox, Sequence[T]]]:
        if len(self._outboxes) == 1:
            return [(self._outboxes[0], items)]
        parts = defaultdict(list)
        for item in items:
            parts[self._outboxes[self._store.shard_of(item.id)]].append(item)
        return parts.items()

    async def _check(self) -> dict[str, str]:
        """Read how the shards stand, and return the state and reason if something is amiss."""
        try:
            async with asyncio.timeout(TIMEOUT):
                shards = range(self._store.shards)
                self._reports = await asyncio.gather(*map(self._store.report, shards))
                await self._refresh()
        except (ServiceError, *FAILURES) as error:
            return {"state": "unavailable", "reason": f"Redis: {str(error) or 'no answer'}"}
        for outbox in self._outboxes:
            if outbox.failure:  # A full Redis can still be read.
                return {"state": "unavailable", "reason": outbox.failure}
        if all(report.has_learner for report in self._reports):
            self._learner_due = 0
        elif time.monotonic() > self._learner_due:
            return {"state": "no_learner", "reason": NO_LEARNER}
        if self._published and not self._current() and time.monotonic() > self._model_due:
            reason = f"The learner has model {self._published.model}. Give it this one."
            return {"state": "no_learner", "reason": reason}
        frozen = (current := self._current()) and current.status["state"] == "frozen"
        if not frozen and any(report.now - report.refused < FULL_FOR for report in self._reports):
            return {"state": "full", "reason": FULL}
        return {}

    async def _follow(self) -> None:
        said = None
        while True:
            trouble = None
            try:
                await self._refresh()
            except (ServiceError, *FAILURES) as error:
                trouble = str(error)
            if trouble is None and said is not None:
                logger.info("Redis answers again")
            elif trouble != said:
                logger.warning("Scoring goes on without news from Redis: %s", trouble)
            said = trouble
            await asyncio.sleep(FOLLOW_INTERVAL)

    async def _refresh(self) -> None:
        published = await self._store.published()
        if published and published != self._published:
            self._published = published
            self._apply()

    def _current(self) -> Published | None:
        published = self._published
        return published if published and published.model == model_name(self._scorer) else None

    def _apply(self) -> None:
        if current := self._current():
            self._scorer.correction = current.correction or None


def _layout(scorer: Scorer) -> Layout:
    features = tuple((feature.name, feature.kind) for feature in scorer.encoder.features)
    return Layout(features, scorer.manifest.auction)
