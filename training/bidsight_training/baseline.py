"""Measures what online learning would take for drift in the training log itself."""

from dataclasses import replace

import numpy as np

from bidsight_models.evidence import Auctions, expected_outcomes, price_evidence
from bidsight_models.scorer import Scorer
from bidsight_training.bidlog import BidLog

_ROWS = 50_000
_NEWTON_STEPS = 3


def usual_shift(scorer: Scorer, traffic: BidLog, wins: BidLog) -> tuple[float, float]:
    """The shifts of the outcome's log-odds and of the log price that these samples show.

    Both are near 0 unless our own bids used a signal that the log lacks. Then our wins are better
    than their features and prices tell, for as long as the bidder keeps using that signal.
    """
    log_price = _price_shift(scorer, traffic) if scorer.manifest.losses_known else 0.0
    parts = (_auctions(wins.take(slice(at, at + _ROWS))) for at in range(0, len(wins), _ROWS))
    markets = ((replace(scorer.market(part.ids), log_price=log_price), part) for part in parts)
    rate = np.concatenate([expected_outcomes(market, part) for market, part in markets])
    weight = wins.weight * ~np.isnan(rate)
    # One outcome is added to both sides, so that a tiny log gives a finite ratio.
    ratio = (weight @ wins.outcome + 1) / (weight @ np.nan_to_num(rate) + 1)
    return round(float(np.log(ratio)), 4), round(log_price, 4)


def _price_shift(scorer: Scorer, traffic: BidLog) -> float:
    traffic = traffic.take(slice(None, None, 1 + len(traffic) // _ROWS))
    traffic = traffic.take(_auctions(traffic).reached_floor())
    auctions, shift = _auctions(traffic), 0.0
    market = scorer.market(auctions.ids)
    for _ in range(_NEWTON_STEPS):
        evidence = price_evidence(market, auctions, traffic.won, np.full(len(traffic), shift))
        information = traffic.weight @ evidence.information + 1
        shift += float(traffic.weight @ evidence.slope / information)
    return shift


def _auctions(log: BidLog) -> Auctions:
    ids = np.ascontiguousarray(log.ids, np.int32)
    return Auctions(ids, log.bid, log.floor, log.price, np.zeros(len(log)))
