"""Mosec with Bidsight's own decoder, scorer and encoder, so that only the server differs."""

import gc
import os

import msgspec
from mosec import Server, Worker

from bidsight_models.schema import ScoreBody, ScoreReply
from bidsight_models.scorer import Scorer


class Scoring(Worker):
    def __init__(self):
        super().__init__()
        self.scorer = Scorer(os.environ["BUNDLE"])
        self.decode = msgspec.json.Decoder(ScoreBody).decode
        self.encode = msgspec.json.Encoder().encode
        gc.freeze()

    def deserialize(self, data):
        return self.decode(data).requests

    def serialize(self, data):
        return self.encode(ScoreReply(self.scorer.version, data))

    def forward(self, data):
        if self.max_batch_size == 1:
            return self.scorer.answer(data).results
        results = self.scorer.answer([request for part in data for request in part]).results
        replies, end = [], 0
        for part in data:
            start, end = end, end + len(part)
            replies.append(results[start:end])
        return replies


if __name__ == "__main__":
    server = Server()
    batch = int(os.environ["BATCH"])
    server.append_worker(Scoring, max_batch_size=batch, max_wait_time=1, route="/v1/score")
    server.run()
