"""A quick look-up of many texts in several vocabularies.

A dict of 100,000 words costs four cache misses a word, one after the other. This table costs one,
and NumPy overlaps those of a whole batch. It holds each word's 64-bit hash in place of the word,
and only one of two that fall in the same place, so the caller must look up what it misses.
"""

import struct
from collections.abc import Mapping, Sequence
from itertools import chain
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
            # No numbers: unlike texts, they share hashes. 2**64 - 1 has that of 7.
            words = [word for word in known if type(word) is not int]
            keys = np.array([hash(word) for word in words]).view(np.uint64) ^ salt
            rows = np.array([known[word] for word in words], np.uint64)
            self._table[keys & self._mask] = keys ^ rows
            self._highest = max(self._highest, rows.max())

    def find(self, vocabularies: list[int], columns: Sequence[Sequence[Any]]) -> Ints:
        """The rows of equally long columns in the vocabularies of these numbers, 0 for a miss."""
        shape = len(columns), len(columns[0])
        hashes = struct.pack(f"{shape[0] * shape[1]}n", *map(hash, chain.from_iterable(columns)))
        keys = np.ndarray(shape, np.uint64, hashes) ^ self._salts.take(vocabularies)[:, None]
        rows = self._table.take((keys & self._mask).view(np.int64)) ^ keys
        rows[rows > self._highest] = 0
        found: Ints = rows.astype(np.int32)
        return found
