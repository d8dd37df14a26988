"""A quick look-up of many texts in several vocabularies.

A dict of 100,000 words costs four cache misses a word, one after the other. This table costs one,
and NumPy overlaps those of a whole batch. It holds each word's 64-bit hash in place of the word,
and only one of two that fall in the same place, so the caller must look up what it misses.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, cycle
from typing import Any

import numpy as np

from bidsight_models.arrays import Ints


class QuickLookup:
    """Each vocabulary maps to rows above 0. Smaller vocabularies and later words are preferred."""

    def __init__(self, vocabularies: Sequence[Mapping[Any, int]]) -> None:
        self._salts = np.random.default_rng(0).integers(2**63, size=len(vocabularies), dtype="u8")
        self._table = np.zeros(2 << (2 * sum(map(len, vocabularies))).bit_length(), np.uint64)
        self._mask, self._highest = np.uint64(len(self._table) - 1), np.uint64(0)
        pairs = zip(vocabularies, self._salts, strict=True)
        for known, salt in sorted(pairs, key=lambda pair: -len(pair[0])):
            # Texts alone: for any other key, some whole number is known to have the same hash.
            words = [word for word in known if type(word) is str]
            keys = np.array([hash(word) for word in words], np.int64).view(np.uint64) ^ salt
            rows = np.array([known[word] for word in words], np.uint64)
            self._table[keys & self._mask] = keys ^ rows
            self._highest = max(self._highest, rows.max(initial=0))

    def find(self, records: Sequence[Sequence[Any]], columns: list[int]) -> Ints:
        """The rows of these columns, 0 for a miss. A record has a value for each vocabulary."""
        # Record by record is the order in which the values lie in memory.
        values: Iterable[Any] = chain.from_iterable(records)
        if len(columns) < len(self._salts):
            values = compress(values, cycle([i in columns for i in range(len(self._salts))]))
        shape = len(records), len(columns)
        hashes = struct.Struct(f"{shape[0] * shape[1]}n").pack(*map(hash, values))
        keys = np.ndarray(shape, np.uint64, hashes) ^ self._salts.take(columns)
        rows = self._table.take((keys & self._mask).view(np.int64)) ^ keys
        rows[rows > self._highest] = 0
        found: Ints = rows.astype(np.int32)
        return found
