"""A small bidder: it asks Bidsight what to bid, and reports what came of each bid.

    bidsight serve model
    python examples/bidder.py http://127.0.0.1:8000

`Bidder` needs only the standard library. `main` plays the exchange, with simulated auctions.
"""

import http.client
import json
import os
import sys
import uuid
from typing import Any
from urllib.parse import urlsplit

from bidsight_training.simulator import Simulator

TIMEOUT = 0.1
"""Seconds. Set it to what the exchange leaves you, less your own work."""
EVENTS_AT_ONCE = 200


class Bidder:
    """Scoring is on the bid's path, so it gives up quickly. Events can wait, and are retried."""

    def __init__(self, url: str, click_value: float) -> None:
        self.click_value = click_value
        self.events: list[dict[str, Any]] = []
        self._scoring = http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT)
        self._reporting = http.client.HTTPConnection(urlsplit(url).netloc, timeout=5)

    def bid(self, id: str, features: dict[str, Any], floor: float) -> float:
        """The bid, CPM. 0 means don't bid, which is also the safe answer without a score."""
        request = {"id": id, "features": features, "value": self.click_value, "floor": floor}
        reply = _post(self._scoring, "/v1/score", {"requests": [request | {"max_bid": 20}]})
        bid: float = reply["results"][0]["best_bid"] if reply else 0
        if bid:
            # A bid that no win follows counts as a loss, so loss notices are not needed.
            self.events.append({"id": id, "type": "bid", "bid": bid})
        return bid

    def on_win(self, id: str, price: float) -> None:
        """Call it when the ad is shown."""
        self.events.append({"id": id, "type": "win", "price": price})

    def on_click(self, id: str) -> None:
        """Call it when the ad is clicked."""
        self.events.append({"id": id, "type": "outcome"})

    def flush(self) -> None:
        """Send the events, or keep them for the next call. One that arrives twice counts once."""
        while self.events and _post(
            self._reporting, "/v1/events", {"events": self.events[:EVENTS_AT_ONCE]}
        ):
            del self.events[:EVENTS_AT_ONCE]


def _post(connection: http.client.HTTPConnection, path: str, body: object) -> Any:
    """The reply, or None where a retry can help. Any other refusal is a fault in this program."""
    token = os.environ.get("BIDSIGHT_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request("POST", path, json.dumps(body).encode(), headers)
        response = connection.getresponse()
        reply = json.load(response)
    except OSError, http.client.HTTPException:
        connection.close()
        return None
    if response.status == 503:
        return None
    if response.status >= 400:
        raise ValueError(reply["error"])
    return reply


def main(url: str = "http://127.0.0.1:8000") -> None:
    market = Simulator()
    auctions = market.draw(1000)
    bidder = Bidder(url, market.value)
    bids = wins = clicks = 0
    for row, features in enumerate(auctions.features.iter_rows(named=True)):
        id, price = uuid.uuid4().hex, auctions.price.item(row)
        bid = bidder.bid(id, features, auctions.floor.item(row))
        bids += bid > 0
        if bid > price:
            wins += 1
            bidder.on_win(id, price)
            if auctions.outcome[row]:
                clicks += 1
                bidder.on_click(id)
        if row % 100 == 99:  # A real bidder does this a few times a second, on another thread.
            bidder.flush()
    print(f"{bids} bids, {wins} wins, {clicks} clicks")
    if bidder.events or not bids:
        sys.exit(f"Is a service with Redis running at {url}? It did not take the bids' events.")


if __name__ == "__main__":
    main(*sys.argv[1:])
