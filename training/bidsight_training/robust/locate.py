"""Where a client is, from timings to known points of which some are delayed (paper II)."""

import msgspec
import numpy as np
from scipy.optimize import least_squares

from bidsight_models.arrays import Floats, Ints
from bidsight_models.errors import InputError
from bidsight_training.robust.entropy import robust_fit

_EARTH_RADIUS = 6_371_000.0
_MIN_ROUNDS = 4


class Anchor(msgspec.Struct, frozen=True):
    """A known point, and the mean weight of the measurements to it. The overall mean is 1."""

    location: list[float]
    measurements: int
    weight: float


class Location(msgspec.Struct, frozen=True, kw_only=True):
    """The client's position. Distances are in metres, or in the coordinates' own unit."""

    position: list[float]
    plain_position: list[float]
    """The least-squares position, which trusts every measurement."""
    misfit: float
    """The root mean square error of the measurements, as weighted."""
    anchors: list[Anchor]
    axes: tuple[str, ...] = ()
    skipped_rows: int = 0


def locate_client(
    anchors: Floats,
    distances: Floats,
    *,
    references: Floats | None = None,
    rounds: Ints | None = None,
    delayed: float = 0.3,
    on_globe: bool = False,
) -> Location:
    """Fit `distances ≈ |position - anchors|`, less `|position - references|` where those are given.

    Points are `[rows, 2]`: (latitude, longitude) if `on_globe`. The measurements of one of the
    `rounds` share a weight, and `delayed` is an upper bound on the share of bad rounds.
    """
    group = np.arange(len(distances)) if rounds is None else rounds
    ends = anchors if references is None else np.vstack([anchors, references])
    points, end = np.unique(ends, axis=0, return_inverse=True)
    if len(points) < 3 or group.max() + 1 < _MIN_ROUNDS:
        raise InputError(
            f"There is not enough data: it takes {_MIN_ROUNDS} measurements (or rounds) to 3 "
            f"known points, and there are {group.max() + 1} to {len(points)}."
        )
    extent = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    if extent[1] < 1e-3 * extent[0]:
        raise InputError(
            "The known points lie on one line, so the client could be on either side of it. "
            "Add a point off that line."
        )
    measure = _great_circle if on_globe else _straight
    signs = np.array([1] if references is None else [1, -1])

    def errors(position: Floats) -> Floats:
        return np.asarray(
            signs @ measure(position, points)[end].reshape(len(signs), -1) - distances
        )

    # The error has false minima, so the first fit starts from several places and each later one
    # from the last. Steps are taken from the points' centre, whatever the origin.
    centre = points.mean(axis=0)
    compass = np.array([[0, 0], [1, 1], [1, -1], [-1, 1], [-1, -1]])
    starts = list(compass * np.ptp(points, axis=0) * 0.4)

    def fit(weights: Floats) -> Floats:
        roots = np.sqrt(weights[group] / weights.mean())

        def weighted(step: Floats) -> Floats:
            return np.asarray(roots * errors(centre + step))

        fits = [least_squares(weighted, start) for start in starts]
        starts[:] = [min(fits, key=lambda result: result.cost).x]
        return np.asarray(centre + starts[0])

    def losses(position: Floats) -> Floats:
        return np.asarray(np.bincount(group, errors(position) ** 2), dtype=float)

    groups = int(group.max()) + 1
    plain = fit(np.ones(groups))
    position, weights = robust_fit(fit, losses, groups, delayed)
    weights = weights[group] / weights[group].mean()
    misfit = float(np.sqrt(np.mean(weights * errors(position) ** 2)))
    size = measure(centre, points).mean()
    if misfit > size / 2 or np.abs(distances).max() < size / 1000:
        raise InputError(
            f"The measurements agree on no position: the best misses them by {misfit:.3g}, and the "
            f"known points lie {size:.3g} from their centre. Check the units and the speed."
        )
    counts = np.bincount(end)
    trust = np.bincount(end, np.tile(weights, len(signs))) / counts
    return Location(
        position=position.tolist(),
        plain_position=plain.tolist(),
        misfit=misfit,
        anchors=list(map(Anchor, points.tolist(), counts.tolist(), trust.tolist())),
    )


def _straight(position: Floats, points: Floats) -> Floats:
    return np.asarray(np.linalg.norm(points - position, axis=1))


def _great_circle(position: Floats, points: Floats) -> Floats:
    north, east = np.sin(np.radians(points - position).T / 2) ** 2
    haversine = north + np.cos(np.radians(position[0])) * np.cos(np.radians(points[:, 0])) * east
    return np.asarray(2 * _EARTH_RADIUS * np.arcsin(np.sqrt(haversine.clip(0, 1))))
