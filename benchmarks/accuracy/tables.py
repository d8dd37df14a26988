"""Markdown output, and the mean over seeds."""

from collections.abc import Iterable, Sequence

import numpy as np


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def judged(figure: str, met: bool) -> str:
    return f"{figure}, met" if met else f"**{figure}, not met**"


def average(runs: Sequence[dict]) -> dict:
    """The mean of each figure."""
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
