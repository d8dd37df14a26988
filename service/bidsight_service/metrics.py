"""The scoring side's Prometheus metrics. No label takes its value from a request."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

from bidsight_models.arrays import Floats
from bidsight_models.features import MISSING, UNSEEN
from bidsight_models.graph import SUMMARY
from bidsight_models.scorer import Answers, Scorer

FLUSH_SECONDS = 0.1
FLUSH_ROWS = 2048


class BulkHistogram(Histogram):
    """A histogram that takes many observations for the price of a few."""

    def observe_all(self, values: Floats) -> None:
        """As `observe` on each value."""
        self._sum.inc(float(values.sum()))
        counts = np.bincount(np.searchsorted(self._upper_bounds, values)).tolist()
        for bucket, count in zip(self._buckets, counts, strict=False):
            if count:
                bucket.inc(count)


DURATION = BulkHistogram(
    "bidsight_request_duration_seconds",
    "Time from a request's last byte to its reply, for requests that succeeded.",
    ["route"],
    buckets=[float(f"{step}e{power}") for power in range(-5, 0) for step in (5, 10, 25)],
)
ERRORS = Counter("bidsight_request_errors", "Requests that were refused.", ["route", "status"])
ROWS = Counter("bidsight_scored_rows", "Rows scored.")
UNKNOWN = Counter(
    "bidsight_unknown_features",
    "Scored rows in which a feature was missing, or held a value unseen in training.",
    ["feature", "kind"],
)
SUPPORT = BulkHistogram(
    "bidsight_support",
    "Each row's support: the share of such auctions won in the training log.",
    buckets=[0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8],
)
CORRECTION = BulkHistogram(
    "bidsight_correction_size",
    "Each row's absolute online correction, of the outcome's log-odds or of the log price.",
    ["kind"],
    buckets=[0.01, 0.05, 0.1, 0.2, 0.4, 0.7, 1, 1.5],
)
UTILITY = Counter("bidsight_utility", "The sum of `utility` over scored rows.")
UTILITY_WON = Counter("bidsight_utility_won", "The sum of `utility_won` over scored rows.")
WEIGHT = Counter(
    "bidsight_importance_weight",
    "The sum of scored rows' expected importance weights. Rows divided by this is the effective "
    "sample size of the training wins for this traffic, as a share of those wins.",
)
RELOADS = Counter("bidsight_model_reloads", "New bundles met by workers.", ["result"])
REFUSED = Gauge(
    "bidsight_bundle_refused",
    "1 while the bundle at the path is refused and an older model serves.",
    multiprocess_mode="livemax",
)
WORKERS = Gauge("bidsight_workers", "Workers that are running.", multiprocess_mode="livesum")
WORKER_STARTS = Counter("bidsight_worker_starts", "Workers started, restarts included.")


def note_worker_start() -> None:
    """Count this worker, and start the usual series at 0 so that their first rise shows."""
    WORKERS.set(1)
    WORKER_STARTS.inc()
    for route, status in product(("score", "openrtb", "infer", "events"), (400, 500, 503)):
        ERRORS.labels(route, status)
    for result in ("swapped", "refused"):
        RELOADS.labels(result)


class Recorder:
    """Gathers what the hot path saw, and turns it into metrics in bulk a moment later."""

    def __init__(self, scorer: Scorer) -> None:
        self.durations: defaultdict[str, list[float]] = defaultdict(list)
        # Bytes, since holding on to each batch's own arrays would crowd the cache.
        self._tables, self._ids, self._shifts = bytearray(), bytearray(), bytearray()
        self._rows = 0
        self._timer: asyncio.TimerHandle | None = None
        self._has_support = scorer.manifest.losses_known
        encoder = scorer.encoder
        self._offsets = np.repeat(
            np.array(encoder.offsets, np.int32), [f.slots for f in encoder.features]
        )
        self._unknown = {
            row: [
                counter
                for feature in encoder.features
                for counter in [UNKNOWN.labels(feature.name, kind)] * feature.slots
            ]
            for row, kind in ((MISSING, "missing"), (UNSEEN, "unseen"))
        }

    def add(self, answers: Answers) -> None:
        """Note one batch."""
        self._tables += answers.table.tobytes("F")
        self._ids += answers.ids.tobytes()
        if answers.shifts is not None:
            self._shifts += answers.shifts.tobytes()
        self._rows += len(answers.results)
        if self._rows >= FLUSH_ROWS:
            self.flush()
        else:
            self._flush_soon()

    def time(self, route: str, seconds: float) -> None:
        """Note the duration of a request that no batch follows."""
        self.durations[route].append(seconds)
        self._flush_soon()

    def flush(self) -> None:
        """Bring the metrics up to date."""
        if self._timer is not None:
            self._timer.cancel()
        for route, durations in self.durations.items():
            DURATION.labels(route).observe_all(np.array(durations))
        if self._rows:
            self._observe()
        self.durations.clear()
        self._tables, self._ids, self._shifts = bytearray(), bytearray(), bytearray()
        self._rows, self._timer = 0, None

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)

    def _observe(self) -> None:
        table = np.frombuffer(self._tables).reshape(self._rows, -1).T
        column = dict(zip(SUMMARY, table, strict=True))
        utility = column["utility"]
        ROWS.inc(self._rows)
        UTILITY.inc(float(utility.sum()))
        UTILITY_WON.inc(float(column["utility_won"].sum()))
        weights = (1 - utility) * column["weight_negative"] + utility * column["weight_positive"]
        WEIGHT.inc(float(weights.sum()))
        if self._has_support:
            SUPPORT.observe_all(column["support"])

        shifts = self._shifts.ljust(16 * self._rows, b"\0")  # Uncorrected rows count as 0.
        sizes = np.abs(np.frombuffer(shifts).reshape(-1, 2))
        CORRECTION.labels("outcome").observe_all(sizes[:, 0])
        CORRECTION.labels("price").observe_all(sizes[:, 1])

        rows = (np.frombuffer(self._ids, np.int32).reshape(self._rows, -1) - self._offsets).ravel()
        for row, counters in self._unknown.items():
            counts = np.bincount(np.flatnonzero(rows == row) % len(counters))
            for slot in np.flatnonzero(counts).tolist():
                counters[slot].inc(int(counts[slot]))


def exposition(extra: Iterable[Metric]) -> bytes:
    """The metrics of all workers, followed by `extra`, in Prometheus's text format."""

    class Collector(MultiProcessCollector):
        def collect(self) -> list[Metric]:
            return [*super().collect(), *extra]  # type: ignore[no-untyped-call]

    registry = CollectorRegistry()
    Collector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
