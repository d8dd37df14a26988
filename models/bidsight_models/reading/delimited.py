"""CSV and TSV. Every cell is read as text, so `007` and `NA` stay as they are."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

import numpy as np
import polars as pl

from bidsight_models.arrays import Ints
from bidsight_models.errors import InputError
from bidsight_models.reading.batch import BLOCK_CHARACTERS, Batch
from bidsight_models.reading.notation import Notation
from bidsight_models.spelling import column_name

SEPARATORS = "\t;,|"
_UNIT = re.compile(r"[-$€£¥%]|\(\D+\)")
_LINES_SAMPLED = 50
_LINES_IN_A_CELL = 1000


def read_delimited(file: TextIO, source: str) -> Iterator[Batch]:
    """The rows below the header, which may itself lie below a title."""
    head = list(islice(file, _LINES_SAMPLED))
    separator = _separator(head)
    names, line = _header(head, separator, source)
    text, start, notation = "".join(head[line:]), 0, None
    while text := _whole_rows(text + file.read(BLOCK_CHARACTERS), file):
        frame, lines = _parse(text, separator, names, line, source)
        notation = notation or Notation.of(frame, separator)
        yield Batch(notation.plain(frame), source, start, lines)
        text, start, line = "", start + frame.height, line + text.count("\n")
    if notation is None:
        yield Batch(pl.DataFrame(schema=dict.fromkeys(names, pl.String)), source)


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    """Each line split on its own."""
    return [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]


def _width(rows: list[list[str]]) -> tuple[int, int]:
    """The most common number of fields, and how many rows have it."""
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _separator(head: list[str]) -> str:
    """The separator that splits the most lines into equally many fields."""

    def agreement(separator: str) -> tuple[int, int]:
        rows = [row for row in _rows(head, separator) if len(row) > 1]
        width, count = _width(rows)
        in_one_column = separator not in head[0] and (separator == "|" or count < len(head) / 2)
        return (0, 0) if in_one_column else (count, width)

    best = max(SEPARATORS, key=agreement)
    return best if any(agreement(best)) else ","


def _header(head: list[str], separator: str, source: str) -> tuple[list[str], int]:
    """The column names, and how many lines lie above the first row."""
    rows = [[cell.strip() for cell in row] for row in _rows(head, separator)]
    width, _ = _width(rows)
    for line, row in enumerate(rows, 1):
        filled = sum(map(bool, row))
        if 2 * filled > width or (len(row) == width == 2 and row[1]):
            names = [column_name(name) or f"unnamed {i}" for i, name in enumerate(row, 1)]
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise InputError(f"{source}, line {line}: two columns are {name!r}. Rename one.")
            below = [cell for row in rows[line : line + 1] for cell in row if cell]
            if len(below) > 1 and all(map(_UNIT.fullmatch, below)):
                raise InputError(f"{source}, line {line + 1} holds units, not values. Remove it.")
            return names, line
    raise InputError(f"{source} has no header. Its first line must name the columns.")


def _whole_rows(text: str, file: TextIO) -> str:
    """The text, read on to the end of its last row."""
    parts = [text, file.readline()]
    quotes = sum(part.count('"') for part in parts)
    while quotes % 2 and parts[-1] and len(parts) < _LINES_IN_A_CELL:
        parts.append(file.readline())
        quotes += parts[-1].count('"')
    text = "".join(parts)
    return text if not text or text.endswith("\n") else text + "\n"


def _parse(
    text: str, separator: str, names: list[str], line: int, source: str
) -> tuple[pl.DataFrame, Ints]:
    """The rows in a block of text and their line numbers, given that `line` lines came before.

    Polars pads a short row silently, so its result is taken only where every line is one whole
    row. Any other block goes through the slower `csv` module.
    """
    schema = dict.fromkeys(names, pl.String)
    count = text.count("\n")
    unquoted = "".join(text.split('"')[::2])
    if unquoted.count(separator) == count * (len(names) - 1) and ' "' not in text:
        with suppress(pl.exceptions.PolarsError):
            frame = pl.read_csv(text.encode(), has_header=False, separator=separator, schema=schema)
            if frame.height == count:
                return frame, np.arange(line + 1, line + count + 1)
    rows, lines = [], []
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    here = line + 1
    try:
        for row in reader:
            if len(row) == len(names):
                rows.append(row)
                lines.append(here)
            elif "".join(row).strip():
                raise csv.Error(f"the row has {len(row)} fields and the header {len(names)}")
            here = line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {here}: {error}. The file may be cut off, or a value with "
            f"{separator!r} or a quote in it may lack its quotes. Export it again."
        ) from None
    frame = pl.DataFrame(rows, schema, orient="row").select(pl.all().replace("", None))
    return frame, np.array(lines, dtype=np.int64)
