"""Finding files, and telling their format from their first bytes."""

import csv
import glob
import gzip
import io
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import polars as pl

from bidsight_models.errors import InputError
from bidsight_models.reading.batch import Batch
from bidsight_models.reading.delimited import read_delimited
from bidsight_models.reading.jsonlines import read_json_lines

JOINED_LOG_KEY = "bidsight.joined"
"""Parquet metadata that marks the learner's own logs. Its value is their format version."""
JOINED_LOG_VERSION = 1
BATCH_ROWS = 2**18

_AUCTION = pl.struct("id", "timestamp").hash().alias("auction")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", *_JSON_SUFFIXES)


def find_files(sources: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files that paths, folders and globs name, each once."""
    found: dict[Path, Path] = {}
    for source in sources:
        path = Path(source).expanduser()
        # Path.glob takes no absolute pattern.
        matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not matches:
            raise InputError(f"{source}: there is no such file or folder.")
        files = [file for match in sorted(map(Path, matches)) for file in _files_at(match)]
        if not files:
            raise InputError(f"{source} holds no CSV, TSV, Parquet or JSON Lines file.")
        found.update({file.resolve(): file for file in files})
    return list(found.values())


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    shown = (entry for entry in sorted(path.iterdir()) if entry.name[0] not in "._")
    wanted = (entry for entry in shown if entry.is_dir() or _named(entry, _SUFFIXES))
    return [file for entry in wanted for file in _files_at(entry)]


def _named(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def read_files(paths: Sequence[Path], currency: str) -> Iterator[Batch]:
    """The rows of these files. `currency` is that of the floors in raw OpenRTB requests."""
    won_late = _won_late(paths)
    for path in paths:
        for batch in _read_file(path, currency):
            if batch.closed and won_late:
                stands = pl.col("won") | ~_AUCTION.is_in(won_late)
                yield replace(batch, frame=batch.frame.filter(stands))
            else:
                yield batch


def _won_late(paths: Sequence[Path]) -> list[int]:
    """The auctions that the learner logged as lost, and again when their win came after all."""
    logs = []
    for path in paths:
        # A file that can't be read is reported when its turn comes.
        with suppress(OSError, pl.exceptions.PolarsError):
            if _named(path, (".parquet",)) and JOINED_LOG_KEY in pl.read_parquet_metadata(path):
                logs.append(pl.scan_parquet(path, glob=False).select(_AUCTION, "won").collect())
    if not logs:
        return []
    log = pl.concat(logs)
    return log.filter("won").join(log.remove("won"), "auction", "semi")["auction"].to_list()


def _read_file(path: Path, currency: str) -> Iterator[Batch]:
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if zipped := file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = file.peek(64)
            if not head:
                raise InputError(f"{path} is empty. Export it again, or leave it out.")
            if head.startswith(b"PAR1") or _named(path, (".parquet", ".pq")):
                with tempfile.TemporaryFile() if zipped else path.open("rb") as plain:
                    if zipped:
                        shutil.copyfileobj(file, plain)
                        plain.flush()
                    yield from _read_parquet(plain, str(path))
                return
            text = stack.enter_context(io.TextIOWrapper(file, encoding="utf-8-sig"))
            if head.lstrip().startswith(b"{") or _named(path, _JSON_SUFFIXES):
                yield from read_json_lines(text, str(path), currency)
            else:
                yield from read_delimited(text, str(path))
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8 CSV, TSV or JSON Lines, or as Parquet."
        ) from None
    except (EOFError, csv.Error, gzip.BadGzipFile, zlib.error, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is cut off or damaged ({cause}). Export it again.") from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror or error}.") from None


def _read_parquet(file: IO[bytes], source: str) -> Iterator[Batch]:
    file.seek(0)
    version = pl.read_parquet_metadata(file).get(JOINED_LOG_KEY)
    if version not in (None, str(JOINED_LOG_VERSION)):
        raise InputError(
            f"{source} is a joined log of format {version}, and this release reads format "
            f"{JOINED_LOG_VERSION}. Upgrade Bidsight."
        )
    file.seek(0)
    table = pl.scan_parquet(file)
    rows = table.select(pl.len()).collect().item()
    # Slices, unlike a streaming query, never read ahead of a slow consumer.
    for start in range(0, max(rows, 1), BATCH_ROWS):
        frame = table.slice(start, BATCH_ROWS).collect()
        yield Batch(frame, source, start, closed=version is not None)
