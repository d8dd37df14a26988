"""Draws the README's picture: python -m benchmarks.accuracy.picture docs/images/bias.png"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import ndtr

import bidsight
from bidsight_training.report import drawing
from bidsight_training.report.drawing import BLUE, GREY, ORANGE
from bidsight_training.simulator import WORLDS, Simulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    simulator = Simulator(WORLDS["informed"], seed=0)
    scorer = bidsight.Scorer(bidsight.train(simulator.draw(1_000_000).log()))
    fresh = simulator.draw(1_000_000)
    scores, even = scorer.score(fresh.features), np.ones(len(fresh.bid))
    rank = ndtr((np.log(fresh.rival) - fresh.location) / fresh.scale)
    won = fresh.wins(fresh.bid)

    with drawing.chart_style():
        figure, (left, right) = drawing.panels()
        middle, rate, *_, seen = drawing.bin_means(rank, fresh.outcome, even, fresh.outcome * won)
        left.bar(middle, rate - seen, 0.085, seen, color="#d5d9e0", label="Clicks in lost auctions")
        left.bar(middle, seen, 0.085, color=ORANGE, label="Clicks that we saw")
        left.set(title="Rivals outbid us for the users who click", ylabel="Click rate", xlim=(0, 1))
        left.set_xlabel("Price percentile, among auctions with the same features")

        models = {"Bidsight": ("utility", BLUE), "Model on wins": ("utility_won", ORANGE)}
        for label, (field, colour) in models.items():
            means = drawing.bin_means(fresh.rate, scores[field].to_numpy(), even)
            right.plot(*means[:2], "o-", color=colour, markersize=4, label=label)
        right.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=1, label="The truth")
        right.set(title="So a model on wins is too low everywhere", xlabel="True click rate")
        right.set(ylabel="Predicted click rate", xlim=(0, None), ylim=(0, None))
        for axes in (left, right):
            axes.legend(loc="upper left")
            drawing.percentages(axes.xaxis)
            drawing.percentages(axes.yaxis)
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
