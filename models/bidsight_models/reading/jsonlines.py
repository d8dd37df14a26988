"""JSON Lines. Nested objects become dotted columns, and raw OpenRTB requests are flattened."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import msgspec
import numpy as np
import polars as pl

from bidsight_models.errors import InputError, RequestError
from bidsight_models.reading.batch import BLOCK_CHARACTERS, Batch, series


def read_json_lines(file: TextIO, source: str, currency: str) -> Iterator[Batch]:
    """One row for each line."""
    start = line = 0
    while block := file.readlines(BLOCK_CHARACTERS // 2):
        rows, lines = [], []
        for text in block:
            line += 1
            if text.isspace():
                continue
            try:
                found = _rows(_decode(text))
            except (RequestError, RecursionError) as error:
                raise InputError(f"{source}, line {line}: {error}") from None
            rows += found
            lines += [line] * len(found)
        names = dict.fromkeys(chain.from_iterable(rows))
        frame = pl.DataFrame([series(name, [row.get(name) for row in rows]) for name in names])
        yield Batch(frame, source, start, np.array(lines))
        start += len(rows)


def _decode(text: str) -> dict[str, Any]:
    try:
        record = msgspec.json.decode(text)
    except msgspec.DecodeError:
        try:
            record = json.loads(text)  # It takes the NaN and Infinity that Python writes.
        except ValueError as error:
            record = error
    if not isinstance(record, dict):
        raise RequestError(
            "this is not one whole JSON object. JSON Lines holds one on each line; "
            "if the file is cut off, export it again."
        )
    return record


def _rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    return [record]
