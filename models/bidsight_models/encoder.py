"""Feature values to rows of the model's lookup table. Training and scoring share this one map."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, count, repeat
from typing import Any

from bidsight_models import spelling
from bidsight_models.errors import RequestError
from bidsight_models.features import FIRST_VALUE, MISSING, PADDING, RARE, UNSEEN, Feature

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
        """The rows of the usual spellings, so that most values take one lookup."""
        # A loop lets other threads run. Bulk calls would stall a service that loads a new model.
        for text, row in chain(
            zip(feature.rare, repeat(self.rare)), zip(feature.values, count(self.first))
        ):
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
        except (KeyError, TypeError):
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
        self.slots = sum(feature.slots for feature in features)
        self.blocks = tuple(map(Block, features, offsets))
        self._known = [block.known for block in self.blocks]
        self._lists = [i for i, feature in enumerate(features) if feature.kind == "list"][::-1]
        self._name_set = frozenset(self.names)
        self._position = {spelling.fold(name): i for i, name in enumerate(self.names)}

    def pick(self, features: Mapping[str, Any]) -> list[Any]:
        """The raw values of the model's features, in order, with None where one is missing."""
        try:
            return list(map(features.__getitem__, self.names))
        except KeyError:
            values = list(map(features.get, self.names))
        for name in sorted(features.keys() - self._name_set):
            position = self._position.get(spelling.fold(name))
            if position is not None and values[position] is None:
                values[position] = features[name]
        return values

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
