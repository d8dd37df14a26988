"""Feature values to rows of the model's lookup table. Training and scoring share this one map."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain, count, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from bidsight_models import spelling
from bidsight_models.arrays import Ints
from bidsight_models.errors import RequestError
from bidsight_models.features import FIRST_VALUE, MISSING, PADDING, RARE, UNSEEN, Feature
from bidsight_models.lookup import QuickLookup

MANY_ROWS = 8
"""From here on it is quicker to encode rows together."""
_SHORT_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


class Block:
    """One feature's rows of the table. Its methods raise ValueError for a value of a wrong type."""

    def __init__(self, feature: Feature, offset: int) -> None:
        self.feature = feature
        self.missing = offset + MISSING
        self.unseen = offset + UNSEEN
        self.rare = offset + RARE
        self.first = offset + FIRST_VALUE
        self.known: dict[Any, int] = {None: self.missing}
        """The rows of the usual spellings, the most frequent last. Most values take one lookup."""
        # A loop lets other threads run. Bulk calls would stall a service that loads a new model.
        frequent = zip(reversed(feature.values), count(offset + feature.size - 1, -1))
        for text, row in chain(zip(feature.rare, repeat(self.rare)), frequent):
            self.known[text] = row
            # Python hashes 7 and 7.0 alike, and 1 and True, so one integer key serves them all.
            if _SHORT_INTEGER.fullmatch(text):
                self.known[int(text)] = row
        self._is_flag = feature.kind == "category" and self.known.keys() <= {None, "0", "1", 0, 1}

    def row(self, value: Any) -> int:
        """The row of a category or a number."""
        if self.feature.kind == "number":
            return self._bin(value)
        text = spelling.category(value)
        if self._is_flag and text:
            text = spelling.FLAGS.get(text.lower(), text)
        return self.known.get(text, self.unseen)

    def rows(self, value: Any) -> list[int]:
        """The rows of a list, one for each slot. A long list keeps its most frequent items."""
        try:
            # Most lists hold known items alone, in their usual spelling.
            found = set(map(self.known.__getitem__, value)) if type(value) is list else None
        except KeyError, TypeError:
            found = None
        if found is None or self.missing in found:
            items = spelling.items(value)
            if items is None:
                found = {self.missing}
            else:
                found = {self.known.get(item, self.unseen) for item in items}
        rows = sorted(found)
        if rows and rows[0] < self.first:
            fallbacks = bisect_right(rows, self.first - 1)
            rows = rows[fallbacks:] + rows[:fallbacks][::-1]
        slots = self.feature.slots
        return rows[:slots] + [PADDING] * (slots - len(rows))

    def column(self, values: Sequence[Any]) -> Iterable[int]:
        """The rows of many values, one value after the other."""
        if self.feature.kind == "list":
            return chain.from_iterable(map(self.rows, values))
        if self.feature.kind == "number":
            return map(self._bin, values)
        return self.categories(values)

    def categories(self, values: Sequence[Any]) -> list[int]:
        """The row of each category, or of each item of a list."""
        known = self.known.get
        return [known(value) or self.row(value) for value in values]

    def _bin(self, value: Any) -> int:
        if type(value) is not float and type(value) is not int:
            text = spelling.category(value)
            if text is None or text in self.known:
                return self.known[text]
            value = spelling.number(text)
        if value != value:
            return self.missing
        return self.first + bisect_right(self.feature.edges, value)


class Encoder:
    """Encodes requests for a model with these features."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = tuple(features)
        self.names = tuple(feature.name for feature in features)
        *offsets, self.rows = accumulate((f.size for f in features), initial=PADDING + 1)
        self.offsets = tuple(offsets)
        self._starts = tuple(accumulate((feature.slots for feature in features), initial=0))
        self.slots = self._starts[-1]
        self.blocks = tuple(map(Block, features, offsets))
        self._known = [block.known for block in self.blocks]
        self._lists = [i for i, feature in enumerate(features) if feature.kind == "list"][::-1]
        self._getter = itemgetter(*self.names) if len(self.names) > 1 else self.pick
        self._name_set = frozenset(self.names)
        self._position = {spelling.fold(name): i for i, name in enumerate(self.names)}

    def pick(self, features: Mapping[str, Any]) -> list[Any]:
        """The raw values of the model's features, in order, with None where one is missing."""
        values = list(map(features.get, self.names))
        if features.keys() >= self._name_set:
            return values
        for name in sorted(features.keys() - self._name_set):
            position = self._position.get(spelling.fold(name))
            if position is not None and values[position] is None:
                values[position] = features[name]
        return values

    def pick_all(self, rows: Sequence[Mapping[str, Any]]) -> list[Sequence[Any]]:
        """`pick` for each row."""
        try:
            return list(map(self._getter, rows))
        except KeyError:
            return list(map(self.pick, rows))

    def encode_all(self, rows: Sequence[Sequence[Any]]) -> Ints:
        """`encode` for each row, as `[rows, slots]`. An error names its row as a request."""
        if len(rows) >= MANY_ROWS:
            with suppress(TypeError, ValueError):  # Row by row, the fault is found and named.
                return self._encode_together(rows)
        flat: list[int] = []
        try:
            for values in rows:
                flat += self.encode(values)
        except RequestError as error:
            raise RequestError(f"requests[{len(flat) // self.slots}].{error}") from None
        return _matrix(flat, len(rows), self.slots)

    def encode(self, values: Sequence[Any]) -> list[int]:
        """The table rows, one for each slot, of the values that `pick` gave."""
        scalars = values
        if self._lists:
            scalars = list(values)
            for i in self._lists:
                scalars[i] = None
        ids: list[Any]
        try:
            ids = list(map(dict.get, self._known, scalars))
        except TypeError:
            ids = [None] * len(scalars)
        try:
            if not all(ids):
                for i, row in enumerate(ids):
                    if row is None:
                        ids[i] = self.blocks[i].row(scalars[i])
            for i in self._lists:
                ids[i : i + 1] = self.blocks[i].rows(values[i])
        except ValueError as error:
            raise RequestError(f"features.{self.names[i]}: {error}") from None
        return ids

    def _encode_together(self, rows: Sequence[Sequence[Any]]) -> Ints:
        quick = self._quick  # Any first batch builds it, so that a model's trial does.
        starts, texts = self._starts, []
        ids = np.empty((len(rows), self.slots), np.int32)
        for i, (block, first) in enumerate(zip(self.blocks, rows[0], strict=True)):
            if type(first) is str and block.feature.kind == "category":
                texts.append(i)
            else:
                part = ids[:, starts[i] : starts[i + 1]]
                part[:] = _matrix(block.column([values[i] for values in rows]), *part.shape)
        if texts:
            found = quick.find(rows, texts)
            missed, others = np.flatnonzero(found == 0), []
            for place in missed.tolist():
                i = texts[place % len(texts)]
                value = rows[place // len(texts)][i]
                others.append(self._known[i].get(value) or self.blocks[i].row(value))
            found.put(missed, others)
            if len(texts) == self.slots:
                return found
            ids[:, [starts[i] for i in texts]] = found
        return ids

    @cached_property
    def _quick(self) -> QuickLookup:
        return QuickLookup(self._known)


def _matrix(flat: Iterable[int], rows: int, width: int) -> Ints:
    return np.ndarray((rows, width), np.int32, struct.pack(f"{rows * width}i", *flat))
