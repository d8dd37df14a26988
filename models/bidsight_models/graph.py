"""The ONNX graph's contract, and the one place that runs it."""

import threading

import numpy as np
import onnxruntime

from bidsight_models.arrays import Floats, Ints

INPUT = "ids"

SUMMARY = {
    "utility": "P(outcome) over all such auctions, won or lost",
    "utility_won": "P(outcome) by the plain model trained on wins",
    "weight_negative": "The importance weight w(x, 0)",
    "weight_positive": "The importance weight w(x, 1)",
    "price_mean": "The mean of the top rival bid, CPM",
    "price_std": "Its standard deviation",
    "price_low": "Its 5th percentile",
    "price_high": "Its 95th percentile",
    "support": "The share of such auctions that the log won",
    "bid_limit": "The highest bid that the log has evidence for, CPM",
    "unknown_features": "How many features were missing or unseen",
    "base_log_odds": "The outcome's log-odds before the price's effect",
}
"""The outputs with one float32 for each row."""

OUTPUTS = SUMMARY | {
    "summary": "All of the above as the columns of one matrix, which is quicker to fetch",
    "price_scores": "The normal score of each of `price_knots`: P(rival bid < knot) = Φ(score)",
}

_PIECE = 4096
"""Rows in one run. The runtime keeps the working memory of its largest, some kilobytes a row."""
_FETCHED = ["summary", "price_scores"]


class Graph:
    """An ONNX Runtime session on one thread: more would spin and gain nothing at these sizes."""

    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            graph, options, providers=["CPUExecutionProvider"]
        )
        self._lone = _LoneRow(self.session)

    def run(self, ids: Ints) -> tuple[Floats, Floats]:
        """The `summary` and `price_scores` of int32 `ids`."""
        if len(ids) == 1:
            return self._lone.run(ids)
        if len(ids) > _PIECE:
            pieces = [self.run(ids[start : start + _PIECE]) for start in range(0, len(ids), _PIECE)]
            summaries, scores = zip(*pieces, strict=True)
            return np.concatenate(summaries), np.concatenate(scores)
        summary, price_scores = self.session.run(_FETCHED, {INPUT: ids})
        return summary, price_scores


class _LoneRow(threading.local):
    """Each thread's arrays for one row. Binding them once saves a sixth of such a run."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session, self._binding = session, session.io_binding()
        width = {arg.name: arg.shape[1] for arg in session.get_inputs() + session.get_outputs()}
        self._ids = np.zeros((1, width[INPUT]), np.int32)
        self._outputs = [np.zeros((1, width[name]), np.float32) for name in _FETCHED]
        value = onnxruntime.OrtValue.ortvalue_from_numpy
        self._binding.bind_ortvalue_input(INPUT, value(self._ids))
        for name, output in zip(_FETCHED, self._outputs, strict=True):
            self._binding.bind_ortvalue_output(name, value(output))

    def run(self, ids: Ints) -> tuple[Floats, Floats]:
        self._ids[:] = ids
        self._session.run_with_iobinding(self._binding)
        summary, price_scores = self._outputs
        return summary.copy(), price_scores.copy()
