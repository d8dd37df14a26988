"""A bidder that asks the service what to bid, and tells it what came of each bid."""

import http.client
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import msgspec
import numpy as np

from bidsight_models.arrays import Floats
from bidsight_models.errors import InputError, ServiceError
from bidsight_training.simulator import Auctions

Json = dict[str, Any]


class Unavailable(ServiceError):
    """The service did not answer, or asked for a retry."""


class Bidder:
    """One keep-alive connection. `value` is what a click is worth."""

    def __init__(self, url: str, value: float, token: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme != "http" or not parts.hostname:
                raise ValueError
            self._connection = http.client.HTTPConnection(parts.netloc, timeout=60)
        except ValueError, http.client.InvalidURL:
            raise InputError(f"Expected a URL like http://127.0.0.1:8000, got {url!r}.") from None
        self._url = url
        self._value = value
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def close(self) -> None:
        """Drop the connection. The next call opens another."""
        self._connection.close()

    def learning(self) -> Json:
        """How online learning stands."""
        online: Json = self._call("/v1/status")["online"]
        return online

    def score(self, auctions: Auctions, batch: int, *, report: bool) -> list[Json]:
        """Score `batch` auctions a request. With `report`, bid `best_bid` and send the events."""
        prefix, results = uuid4().hex[:12], []
        for start in range(0, len(auctions.features), batch):
            rows = auctions.features.slice(start, batch).to_dicts()
            requests = [
                {"id": f"{prefix}-{k}" if report else None, "features": row, "value": self._value}
                for k, row in enumerate(rows, start)
            ]
            scored = self._call("/v1/score", {"requests": requests})["results"]
            if report:
                self._call("/v1/events", {"events": list(_events(auctions, start, scored))})
            results += scored
        return results

    def _call(self, path: str, body: Json | None = None) -> Json:
        method, data = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
        try:
            self._connection.request(method, path, data, self._headers)
            response = self._connection.getresponse()
            reply: Json = msgspec.json.decode(response.read(), type=dict)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            self.close()
            raise Unavailable(f"No Bidsight service answers at {self._url}: {error}") from None
        if response.status >= 400:
            kind = Unavailable if response.status == 503 else ServiceError
            raise kind(f"{path} answered {response.status}: {reply.get('error')}")
        return reply


def column(results: Sequence[Json], field: str) -> Floats:
    """One field of all results."""
    return np.array([result[field] for result in results], float)


def _events(auctions: Auctions, start: int, results: Sequence[Json]) -> Iterator[Json]:
    """What an exchange would tell the bidder: a price and a click only where it won."""
    for row, result in enumerate(results, start):
        id, bid, price = result["id"], result["best_bid"], auctions.rival.item(row)
        if bid > price:
            yield {"id": id, "type": "win", "bid": bid, "price": price}
            if auctions.outcome.item(row):
                yield {"id": id, "type": "outcome"}
        elif bid:
            yield {"id": id, "type": "loss", "bid": bid}
