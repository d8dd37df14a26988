"""Temporary storage for logs larger than memory. The files have no name, so none is left behind."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bidsight_models.errors import InputError
from bidsight_models.reading.batch import FRAME, Batch

BATCH_BYTES_IN_MEMORY = 2**28
ARRAY_BYTES_IN_MEMORY = 2**26


@contextmanager
def scratch() -> Iterator[ExitStack]:
    """A stack that holds temporary files open."""
    try:
        with ExitStack() as stack:
            yield stack
    except OSError as error:
        raise InputError(
            f"The log does not fit in {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a folder with more room."
        ) from None


def _temporary(stack: ExitStack) -> IO[bytes]:
    return stack.enter_context(tempfile.TemporaryFile())


class Spool:
    """Batches that are read once and gone through several times."""

    def __init__(self, stack: ExitStack) -> None:
        self._file = _temporary(stack)
        self._batches: list[tuple[Batch, int]] = []
        self._bytes = 0.0

    def append(self, batch: Batch) -> None:
        self._bytes += batch.frame.estimated_size() + 16 * batch.frame.width * batch.frame.height
        if self._bytes <= BATCH_BYTES_IN_MEMORY or batch.source == FRAME:
            self._batches.append((batch, 0))
            return
        packed = batch.frame.write_ipc(None, compression="lz4").getbuffer()
        self._batches.append((replace(batch, frame=pl.DataFrame()), self._file.write(packed)))

    def __iter__(self) -> Iterator[Batch]:
        self._file.seek(0)
        for batch, size in self._batches:
            if size:
                batch = replace(batch, frame=pl.read_ipc(io.BytesIO(self._file.read(size))))
            yield batch


class Arrays:
    """Named arrays that grow by rows."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._files: dict[str, tuple[IO[bytes], NDArray[Any]]] = {}
        self._rows = 0

    def append(self, parts: dict[str, NDArray[Any]]) -> None:
        for name, part in parts.items():
            if name not in self._files:
                self._files[name] = _temporary(self._stack), part[:0].copy()
            self._files[name][0].write(np.ascontiguousarray(part).data)
        self._rows += len(part)

    def finish(self) -> dict[str, NDArray[Any]]:
        """The arrays. Large ones are mapped, so the system may page them out."""
        return {name: self._load(*stored) for name, stored in self._files.items()}

    def _load(self, file: IO[bytes], like: NDArray[Any]) -> NDArray[Any]:
        shape = (self._rows, *like.shape[1:])
        size = file.tell()
        file.seek(0)
        if size > ARRAY_BYTES_IN_MEMORY:
            return np.asarray(np.memmap(file, like.dtype, "r+", shape=shape))
        return np.fromfile(file, like.dtype).reshape(shape)
