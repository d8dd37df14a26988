"""Triton's Python backend running the bare graph on rows that the client has encoded."""

import os
import sys
from pathlib import Path

# Triton's interpreter is isolated, and knows of no virtual environment.
sys.path.insert(0, os.environ["PACKAGES"])
sys.path.insert(0, os.environ["MODELS"])

import numpy as np
import triton_python_backend_utils as triton

from bidsight_models.graph import Graph


class TritonPythonModel:
    def initialize(self, _):
        self.graph = Graph(Path(os.environ["BUNDLE"], "model.onnx").read_bytes())

    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(request, "ids").as_numpy() for request in requests]
        summary, _ = self.graph.run(np.concatenate(parts))
        replies, end = [], 0
        for part in parts:
            start, end = end, end + len(part)
            replies.append(triton.InferenceResponse([triton.Tensor("summary", summary[start:end])]))
        return replies
