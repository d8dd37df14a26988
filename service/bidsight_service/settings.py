"""The options of `bidsight serve` and `bidsight learn`. Each is also a `BIDSIGHT_*` variable."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from bidsight_models.durations import parse_duration
from bidsight_models.errors import InputError


class Settings(BaseSettings):
    """An option given on the command line overrides its variable."""

    model_config = SettingsConfigDict(env_prefix="BIDSIGHT_", env_ignore_empty=True, frozen=True)

    bundle: Path
    no_debias: bool = False

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any free port."""
    workers: int = Field(1, ge=1, le=256)
    token: SecretStr | None = None
    """The bearer token for scoring, events and status. It also keys the notices' signatures."""
    transport: Literal["direct", "asgi"] = "direct"
    """`asgi` sends scoring requests through FastAPI too, at several times the cost."""

    redis: SecretStr | None = None
    """The URL of a Redis server. Without it, the service runs a private one."""
    namespace: str = Field("bidsight", pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    state: Path = Path("bidsight-state")
    attribution_window: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Seconds. Without it, the bundle's window holds."""
    bid_expiry: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Seconds after which a bid with no win is a loss. Without it, the window, up to 30 minutes."""
    learning_memory: ByteSize = Field(ByteSize(2 * 2**30), ge=2**16)
    """What one shard's recent decisions and events may take, in Redis and the learner together."""
    no_learner: bool = False
    shards: int = Field(1, ge=1, le=1024)
    """The streams that ids are spread over."""
    shard: int | None = Field(None, ge=0)
    """The one shard that a learner takes. Without it, the learner takes all."""

    max_body: int = Field(8 * 2**20, ge=1)
    """Bytes in a request's body, before and after inflating."""
    max_rows: int = Field(10_000, ge=1)
    """Rows in one scoring request."""
    max_queue: int = Field(20_000, ge=1)
    """Rows waiting in one worker, past which further requests get 503."""
    read_timeout: float = Field(10, gt=0, allow_inf_nan=False)
    """Seconds in which a request must arrive in full."""
    idle_timeout: float = Field(300, gt=0, allow_inf_nan=False)
    """Seconds after which a silent connection is closed."""
    drain: int = Field(1, ge=0)
    """Seconds of further service after SIGTERM, in which clients are told to reconnect."""

    @field_validator(
        "attribution_window", "bid_expiry", "read_timeout", "idle_timeout", mode="before"
    )
    @classmethod
    def _seconds(cls, value: object) -> object:
        try:
            return parse_duration(value) if isinstance(value, str) else value
        except InputError as error:
            raise ValueError(error) from None

    @field_validator("token")
    @classmethod
    def _usable(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(r"[!-~]+", token.get_secret_value()):
            raise ValueError("expected ASCII characters, with no space or line break")
        return token

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Combine the options that were given, which are those not None, with the environment."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            option = "BUNDLE" if name == "bundle" else "--" + name.replace("_", "-")
            cause = first["msg"].removeprefix("Value error, ")
            raise InputError(f"{option} (or BIDSIGHT_{name.upper()}): {cause}") from None
