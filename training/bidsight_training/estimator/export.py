"""Exporting the model to ONNX, and proving that ONNX Runtime gives what PyTorch does."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from bidsight_models.arrays import Ints
from bidsight_models.errors import TrainingError
from bidsight_models.graph import INPUT, OUTPUTS, SUMMARY, Graph
from bidsight_training.estimator.model import BidModel

_OPSET = 17
_BATCH_SIZES = (1, 2, 7, 64, 1000)
_LOWEST_RATE = 1e-7
_TOLERANCE = 1e-3
_SPREAD_TOLERANCE = 0.02
"""The price's variance is a difference of sums over a far tail, so float32 holds it less well."""


def export(model: BidModel, ids: Ints) -> bytes:
    """The checked graph. `ids` are rows of the log to check it on."""
    graph = _trace(model, ids)
    _check_parity(model, graph, ids)
    # The log may hold no row with a tiny rate, so the same graph is checked with lower odds too.
    rare = copy.deepcopy(model)
    typical = float(model(torch.from_numpy(ids))[0][:, 0].median())
    rare.outcomes.against.bias.add_(rare.outcomes.polarity * float(np.log(_LOWEST_RATE / typical)))
    _check_parity(rare, _trace(rare, ids), ids)
    return graph


def _trace(model: BidModel, ids: Ints) -> bytes:
    buffer = io.BytesIO()
    outputs = ["summary", "price_scores"]
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but takes a tenth of the time of its successor.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        torch.onnx.export(
            model,
            (torch.from_numpy(ids[:2]),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=[INPUT],
            output_names=outputs,
            dynamic_axes={name: {0: "rows"} for name in (INPUT, *outputs)},
        )
    proto = onnx.load_from_string(buffer.getvalue())
    _name_outputs(proto.graph)
    return bytes(proto.SerializeToString())


def _name_outputs(graph: onnx.GraphProto) -> None:
    """Give each column of `summary` as an output of its own, and document them all."""
    graph.initializer.append(numpy_helper.from_array(np.ones(len(SUMMARY), np.int64), "columns"))
    graph.node.append(helper.make_node("Split", ["summary", "columns"], list(SUMMARY), axis=1))
    graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 1]) for name in SUMMARY
    )
    for output in graph.output:
        output.doc_string = OUTPUTS[output.name]


def _check_parity(model: BidModel, graph: bytes, ids: Ints) -> None:
    runtime = Graph(graph)
    for size in _BATCH_SIZES:
        batch = ids[-size:]
        found = runtime.run(batch)
        expected = [output.numpy() for output in model(torch.from_numpy(batch))]
        columns = dict(zip(SUMMARY, zip(found[0].T, expected[0].T, strict=True), strict=True))
        for name, (ours, theirs) in (columns | {"price_scores": (found[1], expected[1])}).items():
            relative = _SPREAD_TOLERANCE if name.startswith(("weight", "price_std")) else _TOLERANCE
            absolute = _TOLERANCE if name in ("price_scores", "base_log_odds") else 0
            if not np.allclose(ours, theirs, rtol=relative, atol=absolute, equal_nan=True):
                raise TrainingError(
                    f"The model was not published: ONNX Runtime and PyTorch disagree on {name} for "
                    f"a batch of {len(batch)}. Install the versions in constraints.txt."
                )
