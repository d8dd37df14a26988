"""What the learner stores in Redis: its progress on one shard, and the coefficients of all."""

from typing import Any

import msgspec

from bidsight_models.corrections import Correction
from bidsight_models.errors import ServiceError
from bidsight_models.scorer import Scorer
from bidsight_service.learning.waits import Waits

FORMAT_VERSION = 1


class Versioned(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION


class Learned(msgspec.Struct):
    """What one model has learned from."""

    wins: int = 0
    outcomes: int = 0


class Progress(Versioned, kw_only=True):
    """With the stream and the online model's state, this is all that a learner needs to go on."""

    position: str = "0-0"
    """The last entry that was read."""
    entries: int = 0
    """How many entries up to it the stream still holds."""
    clock: int = 0
    """The last second that was settled."""
    waits: list[tuple[int, Waits]] = []
    """Each applies after its second. A replay must wait as long as the first reading did."""
    logged: int = 0
    """The joined log on disk holds all that was settled up to this second."""
    closing: bool = False
    """Whether the file from `logged` to `clock` is decided on, and may or may not be written."""
    open_wins: int = 0
    counts: dict[str, int] = {}
    learned: dict[str, Learned] = {}
    """By model, the current one last."""


class Published(Versioned, kw_only=True):
    """What workers apply and report."""

    model: str
    correction: Correction
    status: dict[str, Any]


def load[T: Versioned](data: bytes, type: type[T]) -> T:
    """Decode stored state, or raise `ServiceError`."""
    try:
        if msgspec.json.decode(data, type=Versioned).format_version > FORMAT_VERSION:
            raise ServiceError(
                "the learning state in Redis is from a newer release of Bidsight; "
                "upgrade, or choose another --namespace"
            )
        return msgspec.json.decode(data, type=type)
    except msgspec.DecodeError as error:
        raise ServiceError(
            f"the learning state in Redis is damaged ({error}); choose another --namespace"
        ) from None


def model_name(scorer: Scorer) -> str:
    """What a correction belongs to. One learned on the debiased model won't fit the plain one."""
    return scorer.version if scorer.debias else f"{scorer.version}-plain"
