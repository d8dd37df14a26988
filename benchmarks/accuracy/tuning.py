"""Chooses the peers' settings on seeds of their own: python -m benchmarks.accuracy.tuning DATA

Each peer gets the settings that score best on the benchmark's own measure, truth included. That is
more than a user could do, and Bidsight gets nothing of the kind.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.accuracy import peers, real
from bidsight_models.frames import encode_frame
from bidsight_training.assessment.metrics import log_losses
from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.simulator import WORLDS, Simulator

SEED = 9000
LIGHTGBM_GRID = {"num_leaves": (2, 4, 16), "cat_smooth": (100, 500), "max_cat_to_onehot": (4, 4096)}
XGBOOST_GRID = {
    "max_depth": (2, 4),
    "aft_loss_distribution": ("normal", "logistic"),
    "aft_loss_distribution_scale": (0.3, 0.45, 0.65, 0.9),
}


def search(title: str, grid: dict, loss) -> None:
    choices = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    losses = [loss(settings, np.random.default_rng(SEED)) for settings in choices]
    print(title)
    for index in np.argsort(losses):
        print(f"  {losses[index]:.6f} {choices[index]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the iPinYou files")
    data = parser.parse_args().data
    simulator = Simulator(WORLDS["unbiased"], SEED)
    log, fresh = load_log(simulator.draw(1_000_000).log(), Config()), simulator.draw(100_000)
    ids = encode_frame(log.encoder, fresh.features)

    def simulated(settings, random):
        rate = peers.lightgbm_rates(log, ids, settings, random)
        return np.mean(log_losses(fresh.rate, rate) - log_losses(fresh.rate, fresh.rate))

    def clicks(settings, random):
        for index in range(3):
            truth, replayed, held, _ = real.split(data / real.CAMPAIGNS, SEED, index)
            rate = peers.lightgbm_rates(replayed.take(~held), truth.ids, settings, random)
            yield log_losses(truth.outcome, rate)[~replayed.won].mean()

    def prices(settings, random):
        truth, replayed, held, _ = real.split(data / real.MOBILE, SEED, 0)
        edges = real.price_edges(truth.price[held])
        cdf = peers.xgboost_cdf(replayed.take(~held), truth.ids[held], edges, settings, random)
        return real.price_score(cdf)

    search("LightGBM, simulated", LIGHTGBM_GRID, simulated)
    search("LightGBM, iPinYou", LIGHTGBM_GRID, lambda *both: np.mean([*clicks(*both)]))
    search("XGBoost", XGBOOST_GRID, prices)


if __name__ == "__main__":
    main()
