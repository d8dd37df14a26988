"""What learning needs from its surroundings, and what the user is told when it is not there."""

import os
import shutil
from pathlib import Path

from redis import RedisError
from redis.asyncio import ConnectionPool

from bidsight_models.errors import InputError, ServiceError
from bidsight_service.settings import Settings

NO_REDIS = (
    "Online learning is off, because there is no Redis. To turn it on, put redis-server or "
    "valkey-server on PATH, or give --redis URL."
)
NO_LEARNER = (
    "No learner is active, so events wait in Redis. Run `bidsight learn` with the same --redis, "
    "--namespace and --shards."
)
FULL = (
    "The stream is at --learning-memory, so new decisions are dropped and not learned from. Raise "
    "the limit, add --shards, or give an `id` to only a sample of the requests."
)


def redis_program() -> str | None:
    """The program that can be a private Redis."""
    return shutil.which("redis-server") or shutil.which("valkey-server")


def why_off(settings: Settings) -> str:
    """Why a service that was given no Redis has started none."""
    if redis_program() is None:
        return NO_REDIS
    return (
        f"Online learning is off, because another service is using {settings.state} or it can't "
        "be written to. Give this one its own --state."
    )


def check_url(settings: Settings) -> None:
    """Refuse a URL that can never work, without quoting the password in it."""
    if settings.redis is None:
        return
    try:
        pool = ConnectionPool.from_url(settings.redis.get_secret_value())
        pool.make_connection()  # type: ignore[no-untyped-call]  # It does not connect yet.
        if not {"host", "path"} & pool.connection_kwargs.keys():
            raise ValueError
    except ValueError, TypeError, RedisError:
        raise InputError(
            "--redis (or BIDSIGHT_REDIS): expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], "
            "rediss://... or unix://PATH, with special characters percent-encoded"
        ) from None


def state_folder(settings: Settings, *parts: str) -> Path:
    """Create a folder under `--state`, or say why it can't be used."""
    folder = settings.state.joinpath(*parts).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError("permission denied")
    except OSError as error:
        raise ServiceError(f"Can't write to {folder}: {error}. Choose another --state.") from None
    return folder
