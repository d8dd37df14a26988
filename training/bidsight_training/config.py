"""Training settings. Every one has a default, and a TOML file or an option may change it."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from bidsight_models.durations import parse_duration
from bidsight_models.errors import InputError
from bidsight_models.schema import Auction

Statistic = Literal["price_mean", "price_spread", "logit_utility_won", "log_support"]


class Tilt(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How the importance weights are fitted."""

    form: Literal["anchored", "published"] = "anchored"
    statistics: Annotated[tuple[Statistic, ...], msgspec.Meta(min_length=1)] = (
        "price_mean",
        "price_spread",
        "logit_utility_won",
        "log_support",
    )
    """T(x)."""


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the user knows about the log, and how to train on it."""

    columns: dict[str, str] = {}
    """The column for a role (`bid`, `won`, ...), where its name is not a usual one."""
    features: dict[str, Literal["category", "number", "list", "ignore"]] = {}
    """A column's kind, where the guess is wrong."""
    auction: Auction | None = None
    currency: Annotated[str, msgspec.Meta(pattern="^[A-Za-z]{3}$")] = "USD"
    attribution_window: str = "30m"
    random_bids: bool = False
    """Given the features, our bids varied only at random."""
    complete: bool = False
    """No bid was lost."""
    robust_by: str | None = None
    """A column of traffic sources, of which the corrupted ones are weighted down."""
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    device: str = "cpu"
    max_miscalibration: Annotated[float, msgspec.Meta(gt=1)] = 2.0
    """The factor by which held-out outcomes may surely differ from the model's before it fails."""
    min_effective_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.02
    """The least effective sample size of the weights, as a share of the wins."""
    tilt: Tilt = Tilt()


def make_config(file: str | os.PathLike[str] | None = None, **settings: Any) -> Config:
    """The settings in a TOML `file`, if any, overridden by those given here that are not None."""
    base = msgspec.to_builtins(read_config(Path(file))) if file else {}
    given = {name: value for name, value in settings.items() if value is not None}
    return _checked(base | given, "Settings")


def read_config(path: Path) -> Config:
    """The settings in a TOML file."""
    try:
        return _checked(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not TOML: {error}.") from None


def _checked(settings: dict[str, Any], source: str) -> Config:
    try:
        config = msgspec.convert(settings, Config)
        parse_duration(config.attribution_window)
    except (msgspec.ValidationError, InputError) as error:
        problem = str(error).replace("`$.", "`").rstrip(".")
        raise InputError(f"{source}: {problem}. The settings are listed in docs/logs.md.") from None
    return config
