"""The one training loop: Adam with early stopping, on any device and any number of processes."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor, distributed, nn

from bidsight_models.arrays import Bools, Ints
from bidsight_models.errors import InputError
from bidsight_training.estimator.adam import Adam

Fetch = Callable[[Ints], Sequence[NDArray[Any]]]
"""Gives a network's inputs for some rows, and last their weights."""

_PIECE = 4096
_BLOCK = 1024
_BLOCKS_IN_MEMORY = 512
_MAX_ROUND_STEPS = 100
_MAX_PASSES = 60
_RATE_CUTS = (1, 1 / 3, 1 / 10)


@dataclass(frozen=True)
class Run:
    """What the steps of one training run share."""

    random: np.random.Generator
    device: torch.device
    rank: int
    processes: int
    report: Callable[[str, float], None]
    """Told the current step, and how far it has come from 0 to 1."""


@contextmanager
def training_run(seed: int, device: str, report: Callable[[str, float], None]) -> Iterator[Run]:
    """Seed PyTorch and, under `torchrun`, join the other processes.

    One thread is as quick as several for matrices this small, far quicker on a busy machine,
    and keeps the result the same on any number of cores. More cores help as more processes.
    """
    place = _device(device)
    joins = "WORLD_SIZE" in os.environ and not distributed.is_initialized()
    if joins:
        distributed.init_process_group("nccl" if place.type == "cuda" else "gloo")
    shared = distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Unused rows decay into denormals, which are very slow.
    try:
        with torch.random.fork_rng(devices=[]), threadpool_limits(1, "blas"):
            torch.manual_seed(seed)
            yield Run(np.random.default_rng(seed), place, rank, processes, report)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
        if joins:
            distributed.destroy_process_group()


def _device(name: str) -> torch.device:
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Device {name!r} can't be used: {reason}. Try --device cpu.") from None


class Descent:
    """Fits a network whose `forward` gives each row's loss.

    `priors` holds each parameter's prior standard deviation, by a part of its name. A prior counts
    once for the whole log, so it shrinks small logs and rare categories the most.
    """

    def __init__(
        self,
        network: nn.Module,
        fetch: Fetch,
        run: Run,
        *,
        evidence: float,
        priors: dict[str, float],
        rate: float,
    ) -> None:
        self._network, self._fetch, self._run, self._rate = network, fetch, run, rate
        self._module: nn.Module = network.to(run.device)
        if run.processes > 1:
            self._module = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
        self._optimizer = Adam(network, evidence, priors)
        self._batch = 0

    def fit(self, used: Bools, held: Bools, step: str, tolerance: float) -> None:
        """Train on the `used` rows, and keep the state with the least loss on the `held` ones.

        Whenever a round gains less than `tolerance` the rate is cut, and the last cut ends it.
        """
        rows = int(used.sum())
        self._batch = int(np.clip(rows // 100, 256, 4096))
        round_steps = int(np.clip(rows // self._batch, 20, _MAX_ROUND_STEPS))
        round_passes = round_steps * self._batch / rows
        judged = self._tensors(np.flatnonzero(held)[self._run.rank :: self._run.processes])
        batches = self._batches(used)
        best, state, passes = self._loss(judged), copy.deepcopy(self._network.state_dict()), 0.0
        for stage, cut in enumerate(_RATE_CUTS):
            gain, rounds = np.inf, 0
            while (gain > tolerance and passes < _MAX_PASSES) or passes < 1:
                self._steps(islice(batches, round_steps), self._rate * cut)
                passes, rounds, loss = passes + round_passes, rounds + 1, self._loss(judged)
                gain = best - loss
                if gain > 0:
                    best, state = loss, copy.deepcopy(self._network.state_dict())
                self._run.report(step, (stage + rounds / (rounds + 3)) / len(_RATE_CUTS))
            self._network.load_state_dict(state)

    def _steps(self, batches: Iterator[list[Tensor]], rate: float) -> None:
        for *inputs, weight in batches:
            (self._module(*inputs) * weight).mean().backward()
            self._optimizer.step(rate)

    @torch.no_grad()
    def _loss(self, columns: list[Tensor]) -> float:
        sums = torch.zeros(2, dtype=torch.float64, device=self._run.device)
        for *inputs, weight in zip(
            *(torch.split(column, _PIECE) for column in columns), strict=True
        ):
            sums += torch.stack([self._network(*inputs) @ weight, weight.sum()])
        if self._run.processes > 1:
            distributed.all_reduce(sums)
        return float(sums[0] / sums[1])

    def _batches(self, used: Bools) -> Iterator[list[Tensor]]:
        """This process's part of each shuffled batch, without end.

        Rows are read in blocks and shuffled a few hundred blocks at a time, which is sequential
        enough for a log on disk.
        """
        run = self._run
        while True:
            starts = run.random.permutation(np.arange(0, len(used), _BLOCK))
            for group in np.array_split(starts, -(-len(starts) // _BLOCKS_IN_MEMORY)):
                rows = (np.sort(group)[:, None] + np.arange(_BLOCK)).ravel()
                rows = rows[rows < len(used)]
                rows = rows[used[rows]]
                if len(rows) < run.processes:
                    continue
                columns = self._tensors(rows)
                order = torch.from_numpy(run.random.permutation(len(rows))).to(run.device)
                for batch in order.tensor_split(max(len(rows) // self._batch, 1)):
                    own = batch[run.rank :: run.processes]
                    yield [column.index_select(0, own) for column in columns]

    def _tensors(self, rows: Ints) -> list[Tensor]:
        return [tensor(column).to(self._run.device) for column in self._fetch(rows)]


def tensor(array: NDArray[Any]) -> Tensor:
    """A copy of the array as a tensor, in float32 if it holds floats."""
    return torch.from_numpy(np.array(array, np.float32 if array.dtype.kind == "f" else None))


@torch.no_grad()
def predict(function: Callable[..., Tensor], *inputs: NDArray[Any]) -> NDArray[np.float64]:
    """Run a function of tensors over arrays, in pieces that fit the processor's cache."""
    pieces = zip(*(torch.split(tensor(array), _PIECE) for array in inputs), strict=True)
    return torch.cat([function(*piece) for piece in pieces]).double().numpy()
