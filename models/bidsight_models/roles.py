"""The columns of a log that are not features: their usual names, and what they may hold."""

from collections.abc import Collection, Iterable, Mapping

from bidsight_models.arrays import Floats
from bidsight_models.reading import cells
from bidsight_models.reading.batch import Batch
from bidsight_models.schema import MAX_AMOUNT
from bidsight_models.spelling import fold

_USUAL_NAMES = {
    "bid": "bid_price bidding_price bid_cpm bid_amount our_bid my_bid",
    "won": "win is_win is_won did_win bid_won win_flag",
    "price": "pay_price paying_price market_price min_to_win min_bid_to_win minimum_bid_to_win "
    "clearing_price clear_price win_price winning_price auction_price paid_price price_paid",
    "outcome": "label click clicked is_click is_clicked has_click clicks conversion converted "
    "is_conversion install installed purchase purchased",
    "id": "bid_id request_id auction_id impression_id row_id",
    "timestamp": "ts datetime event_time bid_time request_time auction_time time",
    "floor": "bid_floor floor_price slot_price reserve_price reserve",
    "auction": "auction_type auction_kind",
    "sample_weight": "sampling_weight",
    "value": "ext.bidsight.value",
    "max_bid": "ext.bidsight.max_bid",
}
USUAL_NAMES = {role: (role, *names.split()) for role, names in _USUAL_NAMES.items()}
"""The names that each role's column is known by, the likeliest first."""
LOG_ROLES = tuple(role for role in USUAL_NAMES if role not in ("value", "max_bid"))

_KINDS = {"first": 1.0, "1st": 1.0, "fixed": 1.0, "second": 0.0, "2nd": 0.0}
_ENDINGS = ("", "price", " price", "_price", "-price")
_FIRST_PRICE = {kind + ending: first for kind, first in _KINDS.items() for ending in _ENDINGS}
_FIRST_PRICE |= {"1": 1.0, "2": 0.0, "3": 1.0}  # OpenRTB's `at`.


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, whatever its letter case and spacing."""
    if name in columns:
        return name
    folded = fold(name)
    return next((column for column in columns if fold(column) == folded), None)


def find_roles(
    columns: Collection[str], given: Mapping[str, str], features: Iterable[str] = ()
) -> dict[str, str]:
    """The column for each role that has one: the `given` one, or else one with a usual name.

    A column that is among the `features` gets a role only by being given or by that role's name.
    """
    found = {role: find_column(name, columns) for role, name in given.items()}
    roles = {role: column for role, column in found.items() if column is not None}
    free = {fold(column): column for column in reversed(list(columns))}
    free = {key: column for key, column in free.items() if column not in roles.values()}
    taken = set(map(fold, features))
    for role, (name, *others) in USUAL_NAMES.items():
        keys = [fold(name), *(key for key in map(fold, others) if key not in taken)]
        if role not in roles and (key := next((key for key in keys if key in free), None)):
            roles[role] = free[key]
    return roles


def amounts(batch: Batch, name: str) -> Floats:
    """A column of prices, values or weights, with NaN for its empty cells."""
    values = cells.numbers(batch, name)
    batch.refuse(values < 0, name, "is negative. Correct the row or remove it.")
    batch.refuse(values > MAX_AMOUNT, name, f"is above the limit of {MAX_AMOUNT:g}.")
    return values


def first_price(batch: Batch, name: str) -> Floats:
    """A column of auction kinds: 1 where the winner pays its bid, 0 at second price, or NaN."""
    return cells.choices(batch, name, _FIRST_PRICE, "a kind of auction. Write first or second")
