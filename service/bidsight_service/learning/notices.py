"""Events from the URLs that exchanges call, with OpenRTB's macros filled in, or not."""

import hmac
from collections.abc import Mapping

import msgspec
from prometheus_client import Counter

from bidsight_models.errors import RequestError
from bidsight_models.schema import name_field
from bidsight_service.learning.events import Event
from bidsight_service.wire import HttpError

NOTICE_PARAMETERS = {
    "id": "The id of the scored request. Required.",
    "type": "`win` in a `burl`, `loss` in an `lurl`, or `outcome`. Required.",
    "bid": "Our bid, CPM, in the model's currency.",
    "price": "`${AUCTION_PRICE}`",
    "min_to_win": "`${AUCTION_MIN_TO_WIN}`",
    "loss": "`${AUCTION_LOSS}`",
    "currency": "`${AUCTION_CURRENCY}`. Prices in another currency than the model's are left out.",
    "sig": "Required with a token: the first 32 hex digits of HMAC-SHA256(token, `TYPE:ID`).",
}

FOREIGN_PRICES = Counter(
    "bidsight_notices_foreign_currency", "Notices whose prices were left out for their currency."
)

_NUMBERS = {"bid": "bid", "price": "paid", "min_to_win": "min_to_win", "loss": "loss_code"}


def sign(token: str, type: str, id: str) -> str:
    """The `sig` of a notice. It covers the type, so a win's URL can't be turned into an outcome."""
    return hmac.new(token.encode(), f"{type}:{id}".encode(), "sha256").hexdigest()[:32]


def read_notice(query: Mapping[str, str], currency: str, token: str | None) -> Event:
    """Check a notice's parameters. Those that Bidsight doesn't know are the exchange's own."""
    if token is not None:
        expected = sign(token, query.get("type", ""), query.get("id", ""))
        if not hmac.compare_digest(query.get("sig", "").encode(), expected.encode()):
            raise HttpError(403, "sig: missing or wrong. " + NOTICE_PARAMETERS["sig"])
    given = {name: text for name, text in query.items() if _is_filled(name, text)}
    fields: dict[str, object] = {new: _number(given, old) for old, new in _NUMBERS.items()}
    for name in ("id", "type"):
        if name not in given:
            raise RequestError(f"{name}: missing, or a macro that was not replaced")
        fields[name] = given[name]
    if given.get("currency", currency).upper() != currency.upper():
        FOREIGN_PRICES.inc()
        fields["paid"] = fields["min_to_win"] = None
    try:
        return msgspec.convert(fields, Event, strict=False)
    except msgspec.ValidationError as error:
        field, _, cause = str(name_field(error, Event)).partition(":")
        name = next((old for old, new in _NUMBERS.items() if new == field), field)
        raise RequestError(f"{name}:{cause}") from None


def _is_filled(name: str, text: str) -> bool:
    """An empty, audited or unreplaced macro means unknown."""
    if name == "id":
        return "{AUCTION_" not in text
    return text.strip().upper() not in ("", "AUDIT") and "AUCTION_" not in text.upper()


def _number(given: Mapping[str, str], name: str) -> float | None:
    try:
        return float(given[name]) if name in given else None
    except ValueError:
        raise RequestError(f"{name}: expected a plain number, got {given[name][:40]!r}") from None
