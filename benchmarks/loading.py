"""How fast a log loads, and in how much memory: python -m benchmarks.loading [--millions 1 10]"""

import argparse
import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import workload

PART_ROWS = 250_000
LOAD = """
import re, sys, time
from bidsight_training.config import Config
from bidsight_training.loading import load_log
wall, cpu = time.perf_counter(), time.process_time()
rows = len(load_log(sys.argv[1], Config()))
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(f"{rows:,} | {wall:.1f} s | {cpu:.1f} s | {rows / wall:,.0f} | {peak:,.0f} MB |")
"""


def write_log(folder: Path, form: str, parts: int) -> None:
    """Parquet as a folder of parts, and text as one file."""
    for part in range(parts):
        log = workload.make_log(PART_ROWS, seed=part)
        if form == "parquet":
            log.write_parquet(folder / f"{part:04}.parquet")
            continue
        text = log.write_ndjson() if form == "jsonl" else log.write_csv(include_header=not part)
        with (folder / f"log.{form}").open("ab") as file:
            file.write(gzip.compress(text.encode(), 1) if form == "csv.gz" else text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1])
    formats = ["parquet", "csv", "csv.gz", "jsonl"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    options = parser.parse_args()
    print("| Format | Rows | Wall | CPU | Rows a second | Peak memory |\n|---|---|---|---|---|---|")
    for form in options.formats:
        for millions in options.millions:
            with tempfile.TemporaryDirectory() as folder:
                write_log(Path(folder), form, millions * 1_000_000 // PART_ROWS)
                print(f"| {form} | ", end="", flush=True)
                subprocess.run([sys.executable, "-c", LOAD, folder], check=True)


if __name__ == "__main__":
    main()
