"""The entries of the stream.

Workers write one field, `decisions.1` or `events.1`, that holds many records as JSON Lines in a
Zstandard frame. The number is the format's version. Any other producer writes one event to an
entry, as plain fields.

Most decisions never hear back. So that the learner need not even inflate those, a skippable frame
may follow with the key of each, their count, and a checksum of the whole field up to there.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from xxhash import xxh3_64_digest

from bidsight_models.arrays import Ints
from bidsight_models.errors import InputError
from bidsight_models.features import Kind
from bidsight_models.schema import Auction, name_field
from bidsight_service.learning.events import Event

DECISIONS, EVENTS = b"decisions.1", b"events.1"
ROW_BYTES = 100
"""About what the learner's table takes for each id."""

_MAX_BYTES = 2**28
_SKIPPABLE_FRAME = 0x184D2A50
_NO_KEYS = np.empty(0, np.int64)
_encoder = msgspec.json.Encoder()
_compressor = zstandard.ZstdCompressor(
    # Short matches cost more time, and more bytes, than they save on lines like these.
    compression_params=zstandard.ZstdCompressionParameters.from_level(
        1, min_match=7, hash_log=13, write_checksum=True
    )
)
_decompressor = zstandard.ZstdDecompressor()


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """The first line of an entry of decisions: what the model that made them knew."""

    features: tuple[tuple[str, Kind], ...]
    auction: Auction | None


class DecisionId(msgspec.Struct, array_like=True, gc=False):
    """The start of a decision."""

    id: str | int


class Decision(DecisionId, array_like=True, gc=False):
    """A scored request, with the raw values of the model's features."""

    bid: float | None
    floor: float | None
    auction: Auction | None
    values: Sequence[Any]


_layouts = msgspec.json.Decoder(Layout)
_ids = msgspec.json.Decoder(DecisionId)
_decisions = msgspec.json.Decoder(Decision)
_events = msgspec.json.Decoder(Event)


class Packed(NamedTuple):
    """An entry as a worker writes it."""

    field: bytes
    payload: bytes
    records: int

    @property
    def weight(self) -> int:
        """The bytes that it may come to take, in Redis and in the learner together."""
        return 2 * len(self.payload) + ROW_BYTES * self.records

    @property
    def surplus(self) -> int:
        """Its events less one. Added to a count of entries, this gives a count of events."""
        return (self.records if self.field == EVENTS else 0) - 1


class Unpacked(NamedTuple):
    """An entry as the learner reads it."""

    keys: Ints
    """Of its decisions' ids."""
    events: Sequence[Event]
    packed: Packed | None


def as_lines(decisions: Sequence[Decision]) -> bytes:
    """One line for each."""
    return _encoder.encode_lines(decisions)


def hash_ids(ids: Iterable[str | int]) -> Ints:
    """64-bit keys, alike for `7` and `"7"`."""
    return np.frombuffer(b"".join(map(xxh3_64_digest, map(str.encode, map(str, ids)))), np.int64)


def pack_decisions(layout: Layout, lines: bytes, ids: Sequence[str | int]) -> Packed:
    """One entry for the lines of one model's decisions, which have these ids."""
    frame = _compressor.compress(_encoder.encode_lines([layout]) + lines)
    keys = hash_ids(ids).tobytes() + struct.pack("<Q", len(ids))
    payload = frame + struct.pack("<II", _SKIPPABLE_FRAME, len(keys) + 8) + keys
    return Packed(DECISIONS, payload + xxh3_64_digest(payload), len(ids))


def pack_events(events: Sequence[Event]) -> Packed:
    """One entry for checked events."""
    return Packed(EVENTS, _compressor.compress(_encoder.encode_lines(events)), len(events))


def unpack(fields: Mapping[bytes, bytes]) -> Unpacked:
    """Read any entry, or raise `InputError` with the reason."""
    try:
        if payload := fields.get(DECISIONS):
            keys = _keys(payload)
            return Unpacked(keys, (), Packed(DECISIONS, payload, len(keys)))
        if payload := fields.get(EVENTS):
            events = _events.decode_lines(_inflate(payload))
            return Unpacked(_NO_KEYS, events, Packed(EVENTS, payload, len(events)))
        if any(name.startswith((b"decisions.", b"events.")) for name in fields):
            raise InputError("written by a newer release of Bidsight; upgrade the learner")
        plain = {name.decode(): value.decode() for name, value in fields.items() if value}
        return Unpacked(_NO_KEYS, [msgspec.convert(plain, Event, strict=False)], None)
    except msgspec.ValidationError as error:
        raise InputError(str(name_field(error, Event))) from None
    except (msgspec.DecodeError, zstandard.ZstdError, UnicodeError) as error:
        raise InputError(f"damaged: {error}") from None


def read_decisions(payload: bytes, lines: Sequence[int]) -> tuple[Layout, list[Decision]]:
    """Decode only the decisions at these places in an entry."""
    layout, *rest = _inflate(payload).split(b"\n")
    return _layouts.decode(layout), _decisions.decode_lines(b"\n".join([rest[i] for i in lines]))


def _keys(payload: bytes) -> Ints:
    if xxh3_64_digest(payload[:-8]) == payload[-8:]:
        count = int.from_bytes(payload[-16:-8], "little")
        return np.frombuffer(payload[-16 - 8 * count : -16], np.int64)
    layout, _, lines = _inflate(payload).partition(b"\n")
    _layouts.decode(layout)
    return hash_ids(decision.id for decision in _ids.decode_lines(lines))


def _inflate(payload: bytes) -> bytes:
    if not 0 <= zstandard.frame_content_size(payload) <= _MAX_BYTES:
        raise zstandard.ZstdError("its size is missing or too large")
    return _decompressor.decompress(payload)
