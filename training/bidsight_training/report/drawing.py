"""The look of the charts, and the one kind that most of them are: means over bins of rows."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bidsight_models.arrays import Floats
from bidsight_training.assessment import metrics

INK, GREY, BLUE, ORANGE, GREEN = "#1c2430", "#7b8594", "#1f66c1", "#d9730d", "#1d8a5b"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bidsight",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.02,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
}
_MAX_BINS = 10
_MIN_BINS = 3
_EVENTS_PER_BIN = 25


@contextmanager
def chart_style() -> Iterator[None]:
    """The same charts whatever the user's Matplotlib settings are."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def panels(count: int = 2) -> tuple[Figure, list[Axes]]:
    """A row of charts. Fixed margins are several times quicker than a computed layout."""
    figure = Figure(figsize=(9.6, 3.3))
    margins = {"left": 0.08, "right": 0.98, "bottom": 0.15, "top": 0.89, "wspace": 0.25}
    grid = figure.add_gridspec(1, 2, **margins)
    return figure, [figure.add_subplot(grid[place]) for place in range(count)]


def data_url(figure: Figure) -> str:
    """The figure as an SVG image with no date in it."""
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    text = svg.getvalue().replace("'DejaVu Sans'", "system-ui")
    return "data:image/svg+xml;base64," + base64.b64encode(text.encode()).decode()


def percentages(axis: Axis) -> None:
    """Label an axis of shares."""
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def log_ticks(axis: Axis, spread: float) -> None:
    """Label a logarithmic axis whose ends are a factor of `spread` apart with plain numbers."""
    steps = (1,) if spread > 300 else (1, 2, 5) if spread > 8 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps) if spread > 2.5 else MaxNLocator(4))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axis.set_minor_locator(NullLocator())


def bin_means(
    x: Floats, observed: Floats, weight: Floats, *others: Floats, mass: Floats | float = 1.0
) -> Floats:
    """Cut the rows into bins of `x` that hold equal `weight` times `mass`.

    The result has a column for each bin. Its rows are the means of `x`, of `observed`, the low and
    high end of the latter's interval, and the means of `others`.
    """
    count = np.clip(np.count_nonzero(observed) // _EVENTS_PER_BIN, _MIN_BINS, _MAX_BINS)
    shares = np.linspace(0, 1, count + 1)[1:-1]
    edges = np.quantile(x, shares, weights=weight * mass + 1e-30, method="inverted_cdf")
    place, means = np.searchsorted(edges, x), []
    for index in np.flatnonzero(np.bincount(place)):
        rows = np.flatnonzero(place == index)
        seen = metrics.mean(observed[rows], weight[rows])
        middle, *rest = (np.average(each[rows], weights=weight[rows]) for each in (x, *others))
        means.append([middle, seen.value, max(seen.low, 0), min(seen.high, 1), *rest])
    return np.array(means).T


def draw_points(axes: Axes, means: Floats, colour: str, label: str, line: str = "") -> None:
    """The observed `bin_means`, with their intervals."""
    x, observed, low, high = means[:4]
    bars = np.ravel([low, high, np.nan * x], order="F")  # One broken line, which legends avoid.
    axes.plot(x.repeat(3), bars, color=colour, linewidth=1, zorder=3)
    axes.plot(x, observed, f"o{line}", color=colour, markersize=4, label=label, zorder=3)


def draw_fit(axes: Axes, means: Floats, lines: Mapping[str, str]) -> None:
    """The observed `bin_means`, and the others as `lines`, given by label and colour."""
    draw_points(axes, means, INK, "Observed")
    for (label, colour), predicted in zip(lines.items(), means[4:], strict=True):
        axes.plot(means[0], predicted, color=colour, linewidth=2, marker="_", label=label)
    axes.set_ylim(bottom=0)
    percentages(axes.yaxis)
    axes.legend()
