"""The shift between wins and all traffic, over the price's predicted mean and spread.

This is Figure 3 of Kim, Lee and Kim, "Addressing Distribution Shift in RTB Markets via Exponential
Tilting".
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from bidsight_models.arrays import Floats
from bidsight_models.scorer import Columns
from bidsight_training.assessment.evaluation import importance
from bidsight_training.bidlog import BidLog
from bidsight_training.report.drawing import INK, log_ticks

_CELLS = 40
_DENSITY_LEVELS = (0.03, 0.1, 0.25, 0.45, 0.7, 0.9, 1.001)
"""As shares of the peak. Under the lowest, no weight is drawn."""


def landscape(log: BidLog, scores: Columns, currency: str) -> Figure:
    """Wins and all traffic, the wins by outcome, and their weights by outcome."""
    spread = np.maximum(scores["price_std"] / scores["price_mean"], 1e-6)
    points = np.log([scores["price_mean"], spread])
    ends = np.quantile(points, [0.003, 0.997], axis=1).T
    margin = 0.1 * np.diff(ends) + 0.02
    edges = [np.linspace(low, high, _CELLS + 1) for low, high in ends + margin * [-1, 1]]
    x, y = (np.exp((each[1:] + each[:-1]) / 2) for each in edges)

    def smoothed(weight: Floats) -> Floats:
        counts = np.histogram2d(points[0], points[1], bins=edges, weights=weight)[0]
        blur = 1.2 if np.count_nonzero(weight) > 2000 else 2
        return gaussian_filter(counts.T, blur, mode="constant") + 1e-300

    figure = Figure(figsize=(9.6, 5.6))
    margins = {"left": 0.09, "right": 0.9, "bottom": 0.09, "top": 0.94, "wspace": 0.08}
    places = figure.subplots(2, 3, gridspec_kw=margins | {"hspace": 0.2})
    for axes in places.flat:
        axes.set(xscale="log", yscale="log", xlim=x[[0, -1]], ylim=y[[0, -1]])
        log_ticks(axes.xaxis, x[-1] / x[0])
        log_ticks(axes.yaxis, y[-1] / y[0])
        axes.label_outer()
    places[1, 1].set_xlabel(f"Predicted mean price, {currency} CPM")
    figure.supylabel("Price spread: standard deviation over mean", x=0.01, fontsize="medium")

    groups = {"Wins": log.won, "All traffic": np.ones_like(log.won)}
    groups |= {f"Wins with outcome {outcome}": log.outcome == outcome for outcome in (0, 1)}
    densities = [smoothed(log.weight * rows) for rows in groups.values()]
    traffic = densities[1] / densities[1].max()
    for axes, title, density in zip(places.T.flat, groups, densities, strict=False):
        axes.set_title(title)
        if density.max() > 1e-299:
            axes.contourf(x, y, density / density.max(), _DENSITY_LEVELS, cmap="Blues")
        axes.contour(x, y, traffic, [0.1, 0.7], colors=INK, linewidths=0.6, linestyles="dashed")

    weight, means = log.weight * importance(scores, log.outcome), []
    for outcome, density in enumerate(densities[2:]):
        ratio = np.log(smoothed(weight * (log.outcome == outcome)) / density)
        means.append(
            np.ma.masked_where(density < _DENSITY_LEVELS[0] * density.max() + 1e-299, ratio)
        )
    reach = max(0.2, *(float(np.abs(mean.filled(0)).max()) for mean in means))
    levels = np.linspace(-1.001 * reach, 1.001 * reach, 14)
    for outcome, axes in enumerate(places[:, 2]):
        axes.set_title(f"Their weights, outcome {outcome}")
        filled = axes.contourf(x, y, means[outcome], levels, cmap="PuOr_r")
        density = densities[2 + outcome]
        axes.contour(x, y, density / density.max(), [0.1, 0.7], colors=INK, linewidths=0.6)
    ticks = np.linspace(-reach, reach, 5)
    bar = figure.colorbar(filled, cax=figure.add_axes((0.92, 0.09, 0.015, 0.85)))
    bar.set_ticks(ticks.tolist(), labels=[f"{value:.2g}" for value in np.exp(ticks)])
    return figure
