"""MLServer running the bare graph on rows that the client has encoded."""

import os
from pathlib import Path

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from bidsight_models.graph import Graph


class Scoring(MLModel):
    async def load(self):
        self.graph = Graph(Path(os.environ["BUNDLE"], "model.onnx").read_bytes())
        return True

    async def predict(self, payload):
        summary, _ = self.graph.run(NumpyCodec.decode_input(payload.inputs[0]))
        outputs = [NumpyCodec.encode_output("summary", summary)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
