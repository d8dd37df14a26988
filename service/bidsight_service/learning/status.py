"""How learning stands, for `/v1/status` and for Prometheus. Any worker gives the same answer."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bidsight_service.learning.progress import Learned
from bidsight_service.learning.store import Report

_COUNTED = {
    "received": ("decision", "bid", "win", "loss", "outcome"),
    "discarded": (
        "duplicate",
        "unknown_id",
        "late_outcome",
        "too_old",
        "outcome_without_win",
        "loss_after_win",
        "not_outbid",
        "malformed",
    ),
    "noted": ("expired_bid", "win_after_expiry", "rescored", "bad_timestamp", "no_bid"),
    "learned": ("learned_win", "learned_loss", "learned_outcome"),
    "joined_log": ("logged", "not_logged"),
}
_COUNTERS = {
    "received": ("bidsight_join_received", "type", "Distinct decisions and events."),
    "discarded": ("bidsight_events_discarded", "reason", "Events that were not learned from."),
    "noted": ("bidsight_join_notes", "note", "Oddities that the join worked around."),
    "learned": ("bidsight_learned", "type", "What has been learned from, over all models."),
    "joined_log": ("bidsight_joined_log_rows", "result", "Rows for the joined log."),
}
_GAUGES = {
    "pending": ("events_pending", "Events not yet read, and wins with an open window."),
    "lag": ("learner_lag_seconds", "How far the slowest shard's learner is behind the stream."),
    "memory_used": ("learning_memory_ratio", "The fullest shard's share of --learning-memory."),
    "effective_wins": ("online_effective_wins", "The sample size behind the outcome correction."),
    "largest_outcome_shift": ("online_largest_outcome_shift", "In absolute log-odds."),
    "largest_price_shift": ("online_largest_price_shift", "In absolute log price."),
}


def summarize(reports: Sequence[Report], model: str, memory: int) -> dict[str, Any]:
    """The figures of all shards together. With no reports, they are zero."""
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report.progress.counts)
    learned = [report.progress.learned.get(model, Learned()) for report in reports]
    lags = [report.now - report.progress.clock for report in reports if report.progress.clock]
    return {
        "wins": sum(part.wins for part in learned),
        "outcomes": sum(part.outcomes for part in learned),
        "pending": sum(report.unread_events + report.progress.open_wins for report in reports),
        "lag": round(max(lags), 3) if lags else None,
        "memory_used": max((report.memory / memory for report in reports), default=0.0),
        **{
            group: {name.removeprefix("learned_"): counts[name] for name in names}
            for group, names in _COUNTED.items()
        },
    }


def metrics(status: Mapping[str, Any]) -> Iterator[Metric]:
    """The figures of a status. While Redis is down, they are the last that were known."""
    state = status["state"]
    yield GaugeMetricFamily("bidsight_redis_up", "Whether Redis answers.", state != "unavailable")
    learning = state in ("learning", "frozen", "full")
    yield GaugeMetricFamily("bidsight_learner_up", "Whether all shards have a learner.", learning)
    for group, (name, label, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(name, meaning, labels=[label])
        for value, count in status[group].items():
            counter.add_metric([value], count)
        yield counter
    for field, (name, meaning) in _GAUGES.items():
        if status.get(field) is not None:
            yield GaugeMetricFamily(f"bidsight_{name}", meaning, status[field])
    frozen = GaugeMetricFamily(
        "bidsight_online_frozen", "Whether a broken feed has stopped it.", labels=["correction"]
    )
    frozen.add_metric(["outcome"], state == "frozen")
    frozen.add_metric(["price"], status.get("price_state") == "frozen")
    yield frozen
    for name, value in status.get("recent", {}).items():
        yield GaugeMetricFamily(f"bidsight_recent_{name}", "Over recent auctions, fading.", value)
