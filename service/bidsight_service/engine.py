"""From request bytes to reply bytes, for every scoring route and both transports.

Requests that arrive in one turn of the event loop share one run of the graph. It runs inline,
with no timer and no thread, so a lone request waits for nothing and a busy worker batches by
itself.
"""

import asyncio
import logging
from collections.abc import Callable
from time import perf_counter

from bidsight_models.errors import RequestError
from bidsight_models.schema import ScoreReply, ScoreRequest
from bidsight_service.formats import Format, Job
from bidsight_service.heads import Head
from bidsight_service.learning.link import Link
from bidsight_service.metrics import ERRORS, Recorder
from bidsight_service.model import Model
from bidsight_service.settings import Settings
from bidsight_service.wire import HttpError, Reply, error_reply, inflate

logger = logging.getLogger(__name__)

BATCH_ROWS = 256
"""Past this a batch is answered at once. A larger one outgrows the cache and costs more a row."""

Respond = Callable[[Reply], None]
_Waiting = tuple[str, Job, Respond]
"""A request's route, what it asks for, and where its reply goes."""


class Engine:
    """One worker's model, and the requests that wait for it."""

    def __init__(self, model: Model, link: Link, settings: Settings) -> None:
        self.model = model
        self.link = link
        self.settings = settings
        self.recorder = Recorder(model.scorer)
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Waiting] = []
        self._turn_rows = self._answered_rows = 0
        self._turn_began = 0.0
        """All requests of a turn were there when it began, so their clocks start then."""

    def submit(self, form: Format, head: Head, body: bytes, respond: Respond) -> None:
        """Call `respond` exactly once, by the end of this turn."""
        if not self._turn_began:
            self._turn_began = perf_counter()
            self._loop.call_soon(self._end_turn)
        settings = self.settings
        try:
            if self._turn_rows >= settings.max_queue:
                raise HttpError(503, f"overloaded: {self._turn_rows} rows are ahead; try again")
            if head.compressed:
                body = inflate(body, settings.max_body)
            job = form.read(body, head, self.model, settings.max_rows)
        except Exception as error:
            respond(refuse(form.name, error))
            return
        self._waiting.append((form.name, job, respond))
        self._turn_rows += len(job.requests)
        if self._turn_rows - self._answered_rows >= BATCH_ROWS:
            self.flush()

    def flush(self) -> None:
        """Answer every request that is waiting."""
        waiting, self._waiting, self._answered_rows = self._waiting, [], self._turn_rows
        waited = perf_counter() - self._turn_began
        batch = []
        for item in waiting:
            route, job, respond = item
            if waited < job.timeout:
                batch.append(item)
            else:
                late = f"deadline: {1000 * job.timeout:g} ms passed before scoring began"
                respond(refuse(route, HttpError(503, late)))
        if batch:
            self._answer(batch)

    def swap(self, model: Model) -> None:
        """Change models between two batches."""
        self.flush()
        self.recorder.flush()
        self.model = model
        self.recorder = Recorder(model.scorer)
        self.link.use(model.scorer)

    def _end_turn(self) -> None:
        try:
            self.flush()
        finally:
            self._turn_began, self._turn_rows, self._answered_rows = 0.0, 0, 0

    def _answer(self, batch: list[_Waiting]) -> None:
        scorer = self.model.scorer
        requests: list[ScoreRequest] = []
        for _, job, _ in batch:
            requests += job.requests
        try:
            answers = scorer.answer(requests)
        except Exception as error:
            if half := len(batch) // 2:  # Halving finds the bad request, and spares the others.
                self._answer(batch[:half])
                self._answer(batch[half:])
            else:
                ((route, _, respond),) = batch
                respond(refuse(route, error))
            return
        results, version, durations = answers.results, scorer.version, self.recorder.durations
        end = 0
        for route, job, respond in batch:
            start, end = end, end + len(job.requests)
            respond(job.write(ScoreReply(version, results[start:end])))
            durations[route].append(perf_counter() - self._turn_began)
            if not job.logged:
                for request in job.requests:
                    request.id = None  # The log leaves out what has no id.
        self.link.record(requests, answers.values)
        self.recorder.add(answers)


def refuse(route: str, error: BaseException) -> Reply:
    """Count an error, and give its reply."""
    if isinstance(error, HttpError):
        reply = error_reply(error.status, str(error))
    elif isinstance(error, RequestError):
        reply = error_reply(400, str(error))
    else:
        logger.error("A request to the %s route failed", route, exc_info=error)
        reply = error_reply(500, "internal error; the service's log has the details")
    ERRORS.labels(route, reply.status).inc()
    return reply
