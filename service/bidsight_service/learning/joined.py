"""The joined log: Parquet files that `bidsight train` reads as they are."""

import os
import time
from uuid import uuid4

import polars as pl

from bidsight_models.tables import JOINED_LOG_KEY, JOINED_LOG_VERSION
from bidsight_service.learning.needs import state_folder
from bidsight_service.settings import Settings

MAX_ROWS = 500_000
"""A file ends early when it has this many rows, which wait in memory until then."""


class JoinedLog:
    """One shard's files. A name fixes a file's rows, so writing one again does no harm."""

    def __init__(self, settings: Settings, shard: int) -> None:
        self._folder = state_folder(settings, "joined", settings.namespace)
        self._shard = shard
        self._frames: list[pl.DataFrame] = []
        self.rows = 0

    def add(self, frame: pl.DataFrame) -> None:
        if len(frame):
            self._frames.append(frame)
            self.rows += len(frame)

    def write(self, end: int) -> None:
        """Write the rows so far as the file that ends at this second, and let go of them."""
        frames, self._frames, self.rows = self._frames, [], 0
        if not frames:
            return
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(end))}-{self._shard}.parquet"
        self._folder.mkdir(parents=True, exist_ok=True)
        for abandoned in self._folder.glob(f".{name}.*"):
            abandoned.unlink(missing_ok=True)
        draft = self._folder / f".{name}.{uuid4().hex}"
        try:
            with draft.open("wb") as file:
                metadata = {JOINED_LOG_KEY: str(JOINED_LOG_VERSION)}
                pl.concat(frames, how="diagonal").write_parquet(file, metadata=metadata)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._folder / name)
        except pl.exceptions.PolarsError as error:
            raise OSError(error) from None
        finally:
            draft.unlink(missing_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
