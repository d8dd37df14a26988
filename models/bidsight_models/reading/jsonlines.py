"""JSON Lines. Nested objects become dotted columns, and raw OpenRTB requests are flattened."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

import msgspec
import numpy as np
import polars as pl

from bidsight_models.errors import InputError, RequestError
from bidsight_models.openrtb import Object, all_features, impressions, is_test
from bidsight_models.reading.batch import BLOCK_CHARACTERS, Batch, series
from bidsight_models.roles import find_roles
from bidsight_models.spelling import category

TEST_COLUMN = "ext.bidsight.test"
"""Set on the rows of requests with `test=1`."""
MAX_COLUMNS = 2000

_NESTING = frozenset(("imp", "request", "bid_request", "bidrequest", "openrtb"))
"""Keys that may hold a bid request that is not an object."""


def read_json_lines(file: TextIO, source: str, currency: str) -> Iterator[Batch]:
    """One row for each line."""
    start = line = 0
    while block := file.readlines(BLOCK_CHARACTERS // 2):
        rows, lines, oddities = [], [], Counter[str]()
        for text in block:
            line += 1
            if text.isspace():
                continue
            try:
                found = _rows(_decode(text), currency, oddities)
            except (RequestError, RecursionError, ValueError) as error:
                raise InputError(f"{source}, line {line}: {error}") from None
            rows += found
            lines += [line] * len(found)
        names = dict.fromkeys(chain.from_iterable(rows))
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{source} has over {MAX_COLUMNS} different keys. Put ids in values.")
        frame = pl.DataFrame([series(name, [row.get(name) for row in rows]) for name in names])
        yield Batch(frame, source, start, np.array(lines, np.int64), oddities=oddities)
        start += len(rows)


def _decode(text: str) -> Object:
    try:
        record = msgspec.json.decode(text)
    except msgspec.DecodeError:
        try:
            record = json.loads(text)  # It takes the NaN and Infinity that Python writes.
        except ValueError:
            record = None
    if not isinstance(record, dict):
        raise RequestError(
            "this is not one whole JSON object. JSON Lines holds one on each line; "
            "if the file is cut off, export it again."
        )
    return record


def _rows(record: Object, currency: str, oddities: Counter[str]) -> list[Object]:
    """One row or, for a bare bid request, one for each impression."""
    if _NESTING.isdisjoint(record) and dict not in map(type, record.values()):
        return [record]
    request, row = _split(record)
    if request is None:
        return [row]
    found = impressions(request, currency, deal=row.pop("dealid", row.pop("deal_id", None)))
    wanted = category(row.pop("impid", row.pop("imp_id", None)))
    if wanted is not None:
        found = [each for each in found if category(each.imp.get("id")) == wanted][:1]
        if not found:
            raise RequestError(f"the request has no impression {wanted!r}.")
    elif len(found) > 1 and find_roles(row, {}).keys() & {"bid", "won", "outcome"}:
        raise RequestError(
            'the request has several impressions. Add "impid" to say which was bid on.'
        )
    rows = []
    for impression in found:
        terms = {
            "id": impression.id,
            "bid": impression.own.bid,
            "ext.bidsight.value": impression.own.value,
            "ext.bidsight.max_bid": impression.own.max_bid,
            "floor": impression.floor or None,
            "auction": impression.auction,
            TEST_COLUMN: is_test(request) or None,
        }
        if impression.floor is None and "floor" not in row:
            oddities[f"floors in another currency than {currency}, with no rate (left out)"] += 1
        stated = {role: term for role, term in terms.items() if term is not None}
        rows.append(all_features(request, impression) | stated | row)
    return rows


def _split(record: Object) -> tuple[Object | None, Object]:
    """The record's bid request if it has one, and its other fields by their dotted paths."""
    if isinstance(record.get("imp"), list):
        own = {*find_roles(record, {}).values(), "impid", "imp_id", "dealid", "deal_id"} - {"id"}
        request = {key: value for key, value in record.items() if key not in own}
        return request, {key: value for key, value in record.items() if key in own}
    nested = None
    row: Object = {}
    for key, value in record.items():
        if key in _NESTING and isinstance(value, str) and value.startswith("{"):
            value = _decode(value)
        if isinstance(value, dict) and "imp" in value:
            nested = value
        elif isinstance(value, dict):
            row |= _dotted(value, "" if key == "features" else f"{key}.")
        else:
            row[key] = value
    return nested, row


def _dotted(nested: Object, prefix: str) -> Object:
    flat: Object = {}
    for key, value in nested.items():
        flat |= _dotted(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
    return flat
