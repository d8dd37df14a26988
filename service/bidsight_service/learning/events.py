"""What the bidder tells Bidsight about an auction after scoring it."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from bidsight_models.schema import Amount

MAX_EVENTS = 10_000
OUTBID = 102
"""OpenRTB's one loss code that says anything about the market price."""


class Event(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One step in the life of a scored request. Prices are CPM, in the model's currency."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | int
    type: Literal["bid", "win", "loss", "outcome"]
    bid: Annotated[Amount | None, msgspec.Meta(description="By default, the scored `bid`.")] = None
    price: Annotated[Amount | None, msgspec.Meta(description="The market price.")] = None
    paid: Annotated[Amount | None, msgspec.Meta(description="OpenRTB's AUCTION_PRICE.")] = None
    min_to_win: Annotated[Amount | None, msgspec.Meta(description="AUCTION_MIN_TO_WIN.")] = None
    loss_code: Annotated[int | None, msgspec.Meta(description="AUCTION_LOSS.")] = None
    timestamp: Annotated[
        float | datetime | None, msgspec.Meta(description="Unix seconds, or RFC 3339.")
    ] = None


class EventBatch(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /v1/events`. It is accepted whole or not at all."""

    events: list[Event]
