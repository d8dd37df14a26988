"""The report's charts. None holds a user's text: that goes into the page, where it is escaped."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr

from bidsight_models.arrays import Floats
from bidsight_models.scorer import Scorer
from bidsight_training.assessment.metrics import Estimate
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.bounds import Bounds
from bidsight_training.report.drawing import (
    BLUE,
    GREY,
    ORANGE,
    bin_means,
    draw_fit,
    draw_points,
    log_ticks,
    panels,
    percentages,
)

if TYPE_CHECKING:
    from bidsight_training.assessment.backtest import Method

Curves = Mapping[tuple[str, str], Floats]
"""Each model's rates, by its label and colour."""


def calibration(outcome: Floats, views: Mapping[str, tuple[Floats, Curves]]) -> Figure:
    """Observed against predicted rates, in one panel for each title with its weights and models."""
    figure, places = panels(len(views))
    for axes, (title, (weight, curves)) in zip(places, views.items(), strict=True):
        top = 1e-9
        for (label, colour), rate in curves.items():
            means = bin_means(rate, outcome, weight, mass=rate)
            draw_points(axes, means, colour, label, line="-")
            top = max(top, 1.05 * float(means.max()))
        axes.axline((0, 0), slope=1, color=GREY, linewidth=1, linestyle=":")
        axes.set(title=title, xlabel="Predicted rate", ylabel="Observed rate")
        axes.set(xlim=(0, top), ylim=(0, top))
        percentages(axes.xaxis)
        percentages(axes.yaxis)
        axes.legend(loc="lower right")
    return figure


def outcomes_by_price(scorer: Scorer, wins: BidLog, plain: Floats, priced: bool) -> Figure:
    """The outcome rate of the wins against their price or, unless `priced`, against the bid."""
    bounds, market = Bounds.of(wins), scorer.market(wins.ids)
    price, score = bounds.price, market.normal_score(bounds.price)
    lines, rates = {"Model on wins": ORANGE}, [plain]
    if scorer.debiased:
        exact, below = market.outcome_at_score(score), market.outcome_below_score(score)
        lines["Bidsight, given the price" if priced else "Bidsight, given the bid"] = BLUE
        rates.append(np.where(bounds.exact > 0, exact, below))
    figure, (left, right) = panels()
    name = "market price" if priced else "bid"
    means = bin_means(np.log(price), wins.outcome, wins.weight, *rates)
    _draw_over_amounts(left, means, lines)
    currency = scorer.manifest.currency
    left.set(title=f"By {name}", xlabel=f"{name.capitalize()}, {currency} CPM")
    left.set_ylabel("Outcome rate")
    draw_fit(right, bin_means(ndtr(score), wins.outcome, wins.weight, *rates), lines)
    right.set(title=f"By how high the {name} is for such a request", xlim=(0, 1))
    right.set_xlabel("Share of such auctions with a lower price")
    percentages(right.xaxis)
    return figure


def win_rates(scorer: Scorer, bids: BidLog) -> Figure:
    """Predicted against real win rates, of bids above 0."""
    chance, won = scorer.market(bids.ids).win_probability(bids.bid, bids.floor), bids.won * 1.0
    figure, (left, right) = panels()
    lines = {"Predicted": BLUE}
    _draw_over_amounts(left, bin_means(np.log(bids.bid), won, bids.weight, chance), lines)
    left.set(title="By bid", xlabel=f"Bid, {scorer.manifest.currency} CPM", ylabel="Win rate")
    draw_fit(right, bin_means(chance, won, bids.weight, chance), lines)
    right.set(title="By predicted chance", xlabel="Predicted chance of winning", xlim=(0, 1))
    percentages(right.xaxis)
    return figure


def _draw_over_amounts(axes: Axes, means: Floats, lines: Mapping[str, str]) -> None:
    amounts = np.exp(means[0])
    axes.set_xscale("log")
    axes.set_xlim(amounts[0] / 1.15, amounts[-1] * 1.15)
    log_ticks(axes.xaxis, amounts[-1] / amounts[0])
    draw_fit(axes, np.vstack([amounts, means[1:]]), lines)


def weights(wins: BidLog, importance: Floats) -> Figure:
    """How the importance weights are spread, for each outcome."""
    figure, places = panels()
    low, high = np.quantile(importance, [0.001, 0.999]).clip(1e-4, 1e4)
    edges = np.geomspace(min(low, 0.7), max(high, 1.4), 41)
    for outcome, axes in enumerate(places):
        rows = wins.outcome == outcome
        clipped = importance[rows].clip(edges[0], edges[-1])
        counts = np.histogram(clipped, edges, weights=wins.weight[rows])[0]
        axes.set_xscale("log")
        axes.stairs(counts / (counts.sum() or 1), edges, fill=True, color=(GREY, BLUE)[outcome])
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        title = f"Wins with outcome {outcome}"
        if rows.any():
            title += f": mean weight {np.average(importance[rows], weights=wins.weight[rows]):.2f}"
        axes.set(title=title, xlabel="Importance weight", ylabel="Share of these wins")
        log_ticks(axes.xaxis, edges[-1] / edges[0])
        percentages(axes.yaxis)
    return figure


def ranking(methods: "list[Method]", ours: str, plain: str) -> Figure:
    """Each method's calibration and gain. One that is far off is written at the edge."""
    figure = Figure(figsize=(9.6, 2.6))
    margins = {"left": 0.22, "right": 0.98, "bottom": 0.12, "top": 0.87, "wspace": 0.1}
    left, right = figure.subplots(1, 2, sharey=True, gridspec_kw=margins)
    colours = [{ours: BLUE, plain: ORANGE}.get(method.name, GREY) for method in methods]
    gains = [method.gain for method in methods]
    reach = 3 * max(max(gain.high for gain in gains), 1e-3)
    _draw_estimates(left, [m.calibration for m in methods], colours, 1, (0.3, 2), "{:.2f}")
    _draw_estimates(right, gains, colours, 0, (-reach, reach), "{:,.1%}")
    left.set_yticks(range(len(methods)), [method.name for method in methods])
    left.tick_params(axis="y", labelcolor="black")
    left.set(title="Predicted over true outcomes", ylim=(len(methods) - 0.5, -0.5))
    right.set_title("Log-loss saved against the model on wins")
    percentages(right.xaxis)
    return figure


def _draw_estimates(
    axes: Axes,
    estimates: list[Estimate],
    colours: list[str],
    reference: float,
    limits: tuple[float, float],
    form: str,
) -> None:
    axes.axvline(reference, color=GREY, linewidth=1, linestyle=":")
    axes.tick_params(axis="y", length=0)
    for row, (each, colour) in enumerate(zip(estimates, colours, strict=True)):
        if limits[0] <= each.value <= limits[1]:
            axes.plot(
                np.clip([each.low, each.high], *limits), [row, row], color=colour, linewidth=2
            )
            axes.plot(each.value, row, "o", color=colour)
            continue
        text, above = form.format(each.value), each.value > reference
        x, side, text = (0.99, "right", f"{text} →") if above else (0.01, "left", f"← {text}")
        place = axes.get_yaxis_transform()
        axes.text(x, row, text, ha=side, va="center", color=colour, transform=place)
