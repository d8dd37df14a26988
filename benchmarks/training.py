"""Training speed, beside DeepCTR-Torch and as logs grow: python -m benchmarks.training"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

from benchmarks import loading, workload
from bidsight_training.config import Config
from bidsight_training.estimator import interactions
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.effects import Effects
from bidsight_training.estimator.loop import Descent, training_run
from bidsight_training.loading import load_log

BATCH = 4096
PASSES = 3


def our_rate(wins) -> float:
    """Rows a second through the click network's loop, held-out checks included.

    The additive part is fitted to convergence first, and that time is charged too.
    """
    rows = 0

    def count(_, inputs):
        nonlocal rows
        rows += len(inputs[0]) * torch.is_grad_enabled()

    with training_run(0, "cpu", lambda *_: None) as run:
        start = time.process_time()
        basis, held = Basis(wins), run.random.random(len(wins)) < 0.1
        effects = Effects(basis, wins, np.zeros((len(wins), 0)))
        effects.fit(wins.weight)
        offset, network = effects.log_odds(), interactions.InteractionNetwork(basis)
        network.register_forward_pre_hook(count)
        descent = Descent(
            network,
            lambda at: (wins.ids[at], offset[at], wins.outcome[at], wins.weight[at]),
            run,
            evidence=len(wins),
            priors={"embedding": 0.1},
            rate=0.005,
        )
        while rows < PASSES * len(wins):
            descent.fit(~held, held, "", tolerance=np.inf)
        return rows / (time.process_time() - start)


def peer_rate(wins) -> float:
    """The same for DeepCTR-Torch's wide and deep model with our table and layer sizes."""
    sys.modules["requests"] = MagicMock()  # Its import would ask the internet for updates.
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import WDL

    torch.set_num_threads(1)
    encoder = wins.encoder
    columns = [
        SparseFeat(f"f{index}", feature.size, embedding_dim=interactions.WIDTH)
        for index, feature in enumerate(encoder.features)
    ]
    inputs = {f"f{i}": wins.ids[:, i] - offset for i, offset in enumerate(encoder.offsets)}
    model = WDL(columns, columns, (interactions.HIDDEN,), l2_reg_linear=0, l2_reg_embedding=0)
    model.compile(torch.optim.Adam(model.parameters(), fused=True), "binary_crossentropy")
    start = time.process_time()
    model.fit(inputs, wins.outcome.astype(np.float32), BATCH, epochs=PASSES, verbose=0)
    return PASSES * len(wins) / (time.process_time() - start)


def train_command(millions: int) -> tuple[float, float]:
    """Seconds and peak gigabytes of `bidsight train` on a folder of Parquet files."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.mkdir()
        loading.write_log(log, "parquet", millions * 1_000_000 // loading.PART_ROWS)
        command = [sys.executable, "-m", "bidsight", "train", log, "--out", Path(folder, "model")]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("Training failed.")
        return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    sizes = {millions: train_command(millions) for millions in options.millions}
    print("| Rows | `bidsight train` | Peak memory |\n|---|---|---|")
    for millions, (seconds, memory) in sizes.items():
        print(f"| {millions}M | {seconds:.0f} s | {memory:.1f} GB |")
    if not options.no_peer:
        log = load_log(workload.make_log(1_000_000), Config())
        wins = log.take(log.won)
        ours, theirs = our_rate(wins), peer_rate(wins)
        print(f"\nRows a second: Bidsight {ours:,.0f}, DeepCTR-Torch {theirs:,.0f}")
        print(f"Ratio: {ours / theirs:.1f}")


if __name__ == "__main__":
    main()
