"""Scoring files into a file."""

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from bidsight_models.errors import InputError
from bidsight_models.frames import absent_features, find_roles, score_batch
from bidsight_models.outputs import make_room
from bidsight_models.reading.files import find_files
from bidsight_models.scorer import Scorer
from bidsight_models.tables import read_batches

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^\s*([=+@\t\r]|-.*[^0-9.])"


def score_files(
    scorer: Scorer,
    sources: Sequence[str | os.PathLike[str]],
    out: Path,
    value: float | None = None,
    auction: str | None = None,
) -> tuple[int, Counter[str]]:
    """Write the scores of all rows to `out`, whole or not at all. Returns the rows and oddities."""
    files = find_files(sources)
    _check_target(out, files)
    make_room(out)
    rows, oddities = 0, Counter[str]()
    parts: list[Path] = []
    with tempfile.TemporaryDirectory(prefix=".bidsight-", dir=out.parent) as folder:
        for batch in read_batches(files, scorer.manifest.currency):
            # In a table of features alone, an empty row is a request with all of them missing.
            if find_roles(scorer, batch):
                batch = batch.without_empty_rows()
            if not batch.frame.height:
                continue
            parts.append(Path(folder, str(len(parts))))
            score_batch(scorer, batch, value, auction).write_ipc(parts[-1])
            rows += batch.frame.height
            oddities.update(batch.oddities)
            absent = absent_features(scorer, batch)
            oddities.update(dict.fromkeys(absent, batch.frame.height))
        if not rows:
            raise InputError(f"{', '.join(map(str, sources))} has no rows to score.")
        # Files may differ in having `id` and `weight`, so the parts are joined only now.
        scores = pl.concat([pl.scan_ipc(p, glob=False) for p in parts], how="diagonal_relaxed")
        whole = Path(folder, out.name)
        _write(scores, whole)
        whole.replace(out)
    return rows, oddities


def _check_target(out: Path, files: list[Path]) -> None:
    if out.suffix.lower() not in (*_SEPARATORS, ".parquet") or out.is_dir():
        raise InputError(f"--out must be a file that ends in .csv, .tsv or .parquet, not {out}.")
    if out.exists() and any(map(out.samefile, files)):
        raise InputError(f"{out} is one of the files to score. Choose another --out.")


def _write(scores: pl.LazyFrame, path: Path) -> None:
    separator = _SEPARATORS.get(path.suffix.lower())
    if separator is None:
        scores.sink_parquet(path, compression="lz4")
        return
    # A spreadsheet would run an id such as =1+1 unless an apostrophe marks it as text.
    safe = pl.col(pl.String).str.replace(_FORMULA, "'$0")
    scores.with_columns(safe).sink_csv(path, separator=separator)
