"""Learns the two corrections of one bundle from resolved auctions. It does no I/O."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bidsight_models import checkpoint, tracker
from bidsight_models.arrays import Bools, Floats, Ints
from bidsight_models.corrections import BOUND, Correction
from bidsight_models.drift import Tolerance
from bidsight_models.evidence import (
    Auctions,
    Evidence,
    expected_outcomes,
    outcome_evidence,
    price_evidence,
)
from bidsight_models.feed import Feed, Quota
from bidsight_models.scorer import Scorer
from bidsight_models.tracker import Tracker

_OUTCOME_PATIENCE = 15.0
_PRICE_PATIENCE = 100.0
_OUTCOME_MISFIT = 0.03
_PRICE_MISFIT = 0.015
"""How far off a bundle may be however large its log was, as a standard deviation."""
_AUCTIONS_A_SECOND = 4000
"""So many pin prices down within a second. More would cost CPU and add nothing."""
_RATE_LIMITS = (1e-9, 1 - 1e-6)
_LISTED = 20


class OnlineModel:
    """Shifts of the outcome's log-odds and of the log price, for each segment of the bundle."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        manifest = scorer.manifest
        self._segments = segments = manifest.segments
        self._column_of_id = np.zeros(scorer.encoder.rows, np.int16)
        for column, segment in enumerate(segments, 1):
            self._column_of_id[segment.start : segment.stop] = column
        usual_odds, usual_price = manifest.usual_shift
        wins, outcomes = manifest.wins, manifest.wins * manifest.outcome_rate
        self._outcome_tolerance = Tolerance.of(segments, outcomes, _OUTCOME_MISFIT, usual_odds)
        self._price_tolerance = Tolerance.of(segments, wins, _PRICE_MISFIT, usual_price)
        self._outcomes = Tracker.start(1 + len(segments), Feed(_OUTCOME_PATIENCE))
        self._prices = Tracker.start(1 + len(segments), Feed(_PRICE_PATIENCE, two_sided=True))
        self._quota = Quota(_AUCTIONS_A_SECOND)

    def learn_prices(self, auctions: Auctions, won: Bools) -> Floats:
        """Learn from wins and losses in the order of their bids.

        Returns each row's shift of the log price, for `learn_outcomes`. It is NaN for a row that
        tells nothing about rivals, because its bid is unknown or under the floor.
        """
        shifts = np.full(len(auctions), np.nan)
        (telling,) = auctions.reached_floor().nonzero()
        if not (self._scorer.manifest.losses_known and telling.size):
            return shifts
        won, admitted = np.asarray(won, bool), self._quota.admit(auctions.time[telling])
        for run in np.split(np.arange(telling.size), np.diff(admitted).nonzero()[0] + 1):
            rows = telling[run]
            if admitted[run[0]]:
                shifts[rows] = self._learn_prices(auctions.take(rows), won[rows])
            else:
                shifts[rows] = self._price_shifts(auctions.ids[rows])
        return shifts

    def learn_outcomes(
        self, wins: Auctions, outcome: Bools, log_price: Floats | None = None
    ) -> None:
        """Learn from wins whose attribution window has closed, in the order of their bids.

        A price tells how rivals valued the user only next to the prices of its own time, so
        `log_price` is what `learn_prices` returned for these wins. It defaults to today's shift.
        """
        if not len(wins):
            return
        shift = np.full(len(wins), np.nan) if log_price is None else np.array(log_price, float)
        shift[np.isnan(shift)] = self._price_shifts(wins.ids[np.isnan(shift)])
        rate = expected_outcomes(replace(self._scorer.market(wins.ids), log_price=shift), wins)
        if (unknown := np.isnan(rate)).any():
            rate[unknown] = self._scorer.columns(wins.ids[unknown])["utility_won"]
        rate, outcome = rate.clip(*_RATE_LIMITS), np.asarray(outcome, bool)

        def judge(rows: slice, shift: Floats) -> Evidence:
            return outcome_evidence(rate[rows], outcome[rows], shift)

        self._outcomes.learn(self._columns(wins.ids), wins.time, judge, self._outcome_tolerance)

    def note_late(self, times: Sequence[float]) -> None:
        """Count outcomes that came after their window, each given by the `time` of its win."""
        self._outcomes.feed.note_late(len(times))
        if len(times) and self._outcomes.feed.tardy:
            self._outcomes.undo_fall(since=float(min(times)))

    def correction(self) -> Correction:
        """What the scorer should apply now."""
        everywhere, *pairs = self._served().tolist()
        segments = tuple(
            (segment.start, segment.stop, log_odds, log_price)
            for segment, (log_odds, log_price) in zip(self._segments, pairs, strict=True)
            if log_odds or log_price
        )
        return Correction(self._scorer.version, tuple(everywhere), segments)

    def status(self) -> dict[str, Any]:
        """Whether each correction learns, or why not, with figures to monitor. Plain JSON."""
        outcomes, prices = self._outcomes.feed, self._prices.feed
        reason, (price_state, price_reason) = self._outcome_fault(), self._price_state()
        served = self._served().clip(-BOUND, BOUND)
        names = [(None, "all traffic"), *((each.feature, each.label) for each in self._segments)]
        sizes = np.abs(served).max(axis=1)
        return {
            "state": "frozen" if reason else "learning",
            "reason": reason,
            "price_state": price_state,
            "price_reason": price_reason,
            "recent": {
                "outcomes_observed": outcomes.observed,
                "outcomes_expected": outcomes.expected,
                "outcomes_expected_by_bundle": outcomes.expected_by_bundle,
                "wins_observed": prices.observed,
                "wins_expected": prices.expected,
                "wins_expected_by_bundle": prices.expected_by_bundle,
                "auctions": prices.rows,
                "late_share": outcomes.late_share,
            },
            "effective_wins": self._outcomes.memory.total().count,
            "largest_outcome_shift": float(np.abs(served[:, 0]).max()),
            "largest_price_shift": float(np.abs(served[:, 1]).max()),
            "corrections": [
                {
                    "feature": names[k][0],
                    "segment": names[k][1],
                    "odds_factor": float(np.exp(served[k, 0])),
                    "price_factor": float(np.exp(served[k, 1])),
                }
                for k in np.argsort(-sizes)[:_LISTED]
                if sizes[k]
            ],
        }

    def to_bytes(self) -> bytes:
        """The whole state. Resuming from it gives exactly what an unbroken run would."""
        return checkpoint.dump(self._scorer.version, (self._outcomes, self._prices, self._quota))

    @classmethod
    def from_bytes(cls, scorer: Scorer, data: bytes) -> OnlineModel:
        """Resume. Raises `InputError` for a state that is damaged, newer or another bundle's."""
        model = cls(scorer)
        model._outcomes, model._prices, model._quota = checkpoint.load(scorer.version, data)
        return model

    @classmethod
    def merged(cls, shards: Sequence[OnlineModel]) -> OnlineModel:
        """The model of all shards' evidence together. The shards are left as they are."""
        if len(shards) == 1:
            return shards[0]
        model = cls(shards[0]._scorer)
        model._outcomes = Tracker.merged(
            [shard._outcomes for shard in shards], model._outcome_tolerance
        )
        model._prices = Tracker.merged([shard._prices for shard in shards], model._price_tolerance)
        return model

    def _learn_prices(self, auctions: Auctions, won: Bools) -> Floats:
        market = self._scorer.market(auctions.ids)

        def judge(rows: slice, shift: Floats) -> Evidence:
            part = replace(market, scores=market.scores[rows])
            return price_evidence(part, auctions.take(rows), won[rows], shift)

        columns = self._columns(auctions.ids)
        return self._prices.learn(columns, auctions.time, judge, self._price_tolerance)

    def _price_shifts(self, ids: Ints) -> Floats:
        return tracker.shifts(self._prices.estimate.working, self._columns(ids))

    def _columns(self, ids: Ints) -> Ints:
        return self._column_of_id.take(ids).astype(np.intp)

    def _served(self) -> Floats:
        served = np.column_stack([self._outcomes.estimate.served, self._prices.estimate.served])
        if self._price_state()[0] == "off":
            served[:, 1] = 0.0
        return served

    def _outcome_fault(self) -> str | None:
        feed = self._outcomes.feed
        if feed.tardy:
            return (
                f"{feed.late_share:.0%} of recent outcomes came late, after the attribution "
                "window. Speed up the outcome feed, or raise --attribution-window."
            )
        if feed.silent:
            return (
                f"Outcomes have stopped: about {feed.missed:.0f} were expected since the last "
                "one. Check the outcome feed."
            )
        return None

    def _price_state(self) -> tuple[str, str | None]:
        feed = self._prices.feed
        if not self._scorer.manifest.losses_known:
            return "off", "The training log had no losses, so the bundle doesn't know the market."
        if not feed.rows:
            return "off", (
                "No auction with a known bid has been resolved yet. A bid without a notice counts "
                "as lost only once it has expired."
            )
        if feed.last and (feed.silent or feed.observed >= feed.rows * (1 - 1e-9)):
            return "off", "There is no evidence of losses. Send `bid` or `loss` events."
        if feed.silent:
            return "frozen", (
                f"Wins have stopped: about {feed.missed:.0f} were expected since the last one. "
                "Check the win notices."
            )
        return "learning", None
