"""A picture for each analysis. This alone needs Matplotlib."""

from collections.abc import Sequence
from functools import singledispatch
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.spatial import KDTree

from bidsight_models.arrays import Floats
from bidsight_models.errors import InputError
from bidsight_models.outputs import make_room
from bidsight_training.robust.contexts import Contexts
from bidsight_training.robust.inventory import Inventory
from bidsight_training.robust.lift import Lift
from bidsight_training.robust.locate import Location
from bidsight_training.robust.outliers import Outliers
from bidsight_training.robust.policy import Policy

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
}
_MAX_BARS = 30
_MAX_LINES = 10
_MAX_LABELS = 8


def save_plot(result: object, path: Path) -> None:
    """Draw the result of an analysis, in the format that the file's name says."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"Can't draw to {path}: its name must end in {', '.join(_FORMATS)}.")
    make_room(path)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 5.5), layout="constrained")
        _draw(result, figure)
        figure.savefig(path, dpi=110)


@singledispatch
def _draw(result: object, figure: Figure) -> None:
    raise InputError(f"Expected the result of an analysis, but got {type(result).__name__}.")


@_draw.register
def _outliers(result: Outliers, figure: Figure) -> None:
    flagged = [source for source in result.sources if source.finding]
    figure.suptitle(f"{len(flagged)} of {len(result.sources)} sources look corrupted")
    named = sorted(flagged, key=lambda source: -source.wins)[:_MAX_LABELS]
    panels = {"click_ratio": "Click rate (if above 0)", "price_ratio": "Price"}
    for axes, (field, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        known = [source for source in result.sources if getattr(source, field)]
        axes.scatter(
            [source.wins for source in known],
            [getattr(source, field) for source in known],
            c=["C3" if source.finding else "C0" for source in known],
            s=14,
            alpha=0.7,
        )
        for source in named:
            if source in known and (source.finding == "click rate") == (field == "click_ratio"):
                point = (source.wins, getattr(source, field))
                axes.annotate(_short(source.source), point, (4, 3), textcoords="offset points")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=f"{title} against a typical source", xlabel="wins", ylabel="ratio")
        axes.set(xscale="log", yscale="log", xlim=(0.8, 3 * max(s.wins for s in result.sources)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    keys = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in ("C0", "C3")]
    figure.legend(keys, ["honest", "corrupted"], loc="outside lower center", ncols=2)


@_draw.register
def _location(result: Location, figure: Figure) -> None:
    axes = figure.subplots()
    order = _map_order(result.axes)
    across, up = np.array([anchor.location for anchor in result.anchors]).T[order]
    weights = [anchor.weight for anchor in result.anchors]
    dots = axes.scatter(across, up, c=weights, vmin=0, marker="^", s=90, label="known points")
    figure.colorbar(dots, label="mean weight of their measurements")
    axes.plot(*np.array(result.position)[order], "*", color="C3", markersize=16, label="client")
    axes.plot(*np.array(result.plain_position)[order], "kx", label="plain least squares")
    axes.set(**dict(zip(("xlabel", "ylabel"), np.array(result.axes)[order], strict=True)))
    axes.set_aspect("equal", "datalim")
    figure.legend(loc="outside lower center", ncols=3)


@_draw.register
def _lift(result: Lift, figure: Figure) -> None:
    axes = figure.subplots()
    axes.set_title(f"Average effect {result.effect:.3g} ({result.low:.3g} to {result.high:.3g})")
    local = [area for area in result.local if area.effect is not None]
    places, effects = [area.location for area in local], np.array([area.effect for area in local])
    if len(result.axes) == 2:
        norm = CenteredNorm(halfrange=max(np.abs(effects).max(), result.high, -result.low))
        _map(axes, np.array(places), effects, result.axes, "local effect", norm, "coolwarm")
        return
    if isinstance(places[0], str):
        shown = np.sort(np.argsort([-area.rows for area in local])[:_MAX_BARS])
        labels = [_short(str(places[index])) for index in shown]
        axes.plot(effects[shown], "o", label="local effect")
        axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right")
    else:
        axes.plot(np.ravel(places), effects, label="local effect")
    axes.axhspan(result.low, result.high, color="C1", alpha=0.25, label="average effect")
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(xlabel=result.axes[0], ylabel="outcome for each unit of exposure")
    axes.legend()


@_draw.register
def _policy(result: Policy, figure: Figure) -> None:
    axes = figure.subplots()
    busiest = sorted(kind.rows for kind in result.kinds)[-_MAX_BARS:][0]
    kinds = [kind for kind in result.kinds if kind.rows >= busiest][:_MAX_BARS]
    names, rows = list(kinds[0].limits), np.arange(len(kinds))
    limits = np.array([[*kind.limits.values(), kind.limit] for kind in kinds], dtype=float).T
    keys = [axes.plot(column, rows, "o")[0] for column in limits[:-1]]
    keys += axes.plot(limits[-1], rows, "ko", markersize=12, fillstyle="none")
    for row in rows[np.isnan(limits[-1])]:
        axes.text(0.02, row, "not enough data", transform=axes.get_yaxis_transform(), va="center")
    labels = [", ".join(map(_short, kind.kind.values())) or "all" for kind in kinds]
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(kinds) - 0.5, -0.5), ylabel=", ".join(result.features))
    axes.set_xlabel(f"cost limit, {result.confidence * 100:g}% confidence")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(keys, [*map(_short, names), "chosen"], loc="outside right upper")


@_draw.register
def _contexts(result: Contexts, figure: Figure) -> None:
    axes = figure.subplots()
    contexts = sorted(result.contexts, key=lambda context: -context.regret)[:_MAX_LINES]
    keys = [axes.plot(result.multipliers, context.regrets)[0] for context in contexts]
    keys.append(axes.axvline(result.multiplier, color="black"))
    keys.append(axes.axvline(result.usual_multiplier, color="black", linestyle=":"))
    labels = [*(_short(context.context) for context in contexts), "least regret", "today's mix"]
    axes.set(xlabel="bid multiplier", ylabel="regret for 1,000 auctions", ylim=0)
    axes.set_title(f"The multiplier {result.multiplier:g} has the least worst-case regret")
    figure.legend(keys, labels, loc="outside right upper")


@_draw.register
def _inventory(result: Inventory, figure: Figure) -> None:
    rows = sorted((a.location, a.observed, a.expected, a.low, a.high) for a in result.areas)
    points, observed, expected, low, high = map(np.array, zip(*rows, strict=True))
    if points.shape[1] == 2:
        left, axes = figure.subplots(1, 2)
        _map(left, points, expected, result.axes, "expected impressions", PowerNorm(0.5), "viridis")
        order = np.argsort(expected)
        axes.set_xlabel("areas, by expected impressions")
        across = np.arange(len(order))
    else:
        axes, order, across = figure.subplots(), np.arange(len(points)), points[:, 0]
        axes.set(xlabel=result.axes[0], ylabel="impressions")
    interval = f"{result.confidence * 100:g}% interval"
    axes.fill_between(across, low[order], high[order], alpha=0.3, linewidth=0, label=interval)
    axes.plot(across, observed[order], "k.", markersize=3, label="observed")
    axes.plot(across, expected[order], label="expected")
    axes.legend(loc="upper left")


def _map(
    axes: Axes,
    points: Floats,
    values: Floats,
    names: Sequence[str],
    label: str,
    norm: Normalize,
    colours: str,
) -> None:
    """Colour each spot as its nearest area, and leave spots that are far from any blank."""
    order = _map_order(names)
    points = points[:, order]
    low, span = points.min(axis=0), np.ptp(points, axis=0)
    span[span == 0] = 1
    tree = KDTree((points - low) / span)
    step = min(np.median(tree.query(tree.data, [2], p=np.inf)[0]), 0.25)
    pixels = np.linspace(-step / 2, 1 + step / 2, 400)
    spots = np.dstack(np.meshgrid(pixels, pixels))
    _, nearest = tree.query(spots, distance_upper_bound=0.75 * step)
    across, up = (low + pixels[:, None] * span).T
    image = np.append(values, np.nan)[nearest]
    mesh = axes.pcolormesh(across, up, image, norm=norm, cmap=colours, rasterized=True)
    axes.figure.colorbar(mesh, label=label)
    axes.set(xlabel=names[order[0]], ylabel=names[order[1]])


def _map_order(names: Sequence[str]) -> list[int]:
    """Which coordinate runs across and which up: a latitude runs up."""
    return [1, 0] if "lat" in names[0].lower() else [0, 1]


def _short(text: str) -> str:
    return text if len(text) <= 24 else text[:23] + "…"
