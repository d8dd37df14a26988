"""The online learner's state as bytes."""

from typing import Any

import msgspec
import numpy as np

from bidsight_models.errors import InputError
from bidsight_models.feed import Quota
from bidsight_models.predictor import CovarianceFit
from bidsight_models.tracker import Tracker

FORMAT_VERSION = 2
Parts = tuple[Tracker, Tracker, Quota]
_DOUBLE = np.dtype("<f8")


class _Header(msgspec.Struct):
    format_version: int
    model: str


class _State(_Header):
    parts: Parts


def dump(model: str, parts: Parts) -> bytes:
    """The state learned for the bundle whose version is `model`."""
    return msgspec.msgpack.encode(_State(FORMAT_VERSION, model, parts), enc_hook=_pack)


def load(model: str, data: bytes) -> Parts:
    """What `dump` was given for this bundle."""
    try:
        header = msgspec.msgpack.decode(data, type=_Header)
        if header.format_version > FORMAT_VERSION:
            raise InputError(
                f"The online state has format {header.format_version}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade Bidsight."
            )
        if header.model != model:
            raise InputError(f"The online state belongs to model {header.model}, not to {model}.")
        if header.format_version == 1:
            data = _upgraded(data)
        return msgspec.msgpack.decode(data, type=_State, dec_hook=_unpack).parts
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise InputError(f"The online state is damaged: {error}") from None


def _upgraded(data: bytes) -> bytes:
    """Format 1 had fading windows in place of spans. The longest holds all their evidence."""
    state = msgspec.msgpack.decode(data)
    for tracker in state["parts"][:2]:
        tracker["memory"] = {"spans": [{"fit": tracker["windows"][-1]}]}
    return msgspec.msgpack.encode(state)


def _pack(value: Any) -> Any:
    if isinstance(value, CovarianceFit):
        half = value.gram[np.tri(len(value.gram), dtype=bool)]
        return value.moment, half, value.square, value.weight, value.weight_square
    return value.astype(_DOUBLE).tobytes()


def _unpack(kind: type, packed: Any) -> Any:
    if kind is not CovarianceFit:
        return np.frombuffer(packed, _DOUBLE).copy()
    moment, half = (_unpack(np.ndarray, part) for part in packed[:2])
    fit = CovarianceFit(len(moment))
    lower = np.tri(len(moment), dtype=bool)
    fit.gram[lower] = fit.gram.T[lower] = half
    fit.moment, (fit.square, fit.weight, fit.weight_square) = moment, packed[2:]
    return fit
