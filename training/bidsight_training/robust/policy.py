"""The decision with the lowest worst-case cost for each kind of request (paper IV).

A decision's limit is a conformal quantile of its logged costs, each weighted by 1 / propensity.
The lowest of several limits is lower by luck too, so the allowed miss rate is divided among the
decisions. The limit then holds for the one that is chosen.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import xlogy

from bidsight_models.arrays import Floats, Ints
from bidsight_models.errors import InputError
from bidsight_training.robust.conformal import conformal_limit

MAX_DECISIONS = 50
_MAX_CATEGORIES = 50
_MAX_CODES = 12
"""A number with no more values than this is a category."""
_COST_LEVELS = (0.25, 0.5, 0.75, 0.9)


class Labelled(NamedTuple):
    """A number for each row, and what each number stands for."""

    codes: Ints
    names: Sequence[str]


class Kind(msgspec.Struct, frozen=True):
    """One kind of request. None stands for "not enough data"."""

    kind: dict[str, str]
    rows: int
    decision: str | None
    limit: float | None
    limits: dict[str, float | None]
    """The limit of every decision."""


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """The chosen decision's cost stays within its limit with probability `confidence` or more."""

    confidence: float
    features: list[str]
    """The features that tell the kinds apart."""
    kinds: list[Kind]
    skipped_rows: int = 0


def choose_policy(
    decision: Labelled,
    cost: Floats,
    propensity: Floats,
    features: Mapping[str, Labelled | Floats],
    confidence: float,
) -> Policy:
    """`propensity` is the probability that each row's own decision had when it was logged."""
    options = len(decision.names)
    if not 2 <= options <= MAX_DECISIONS:
        raise InputError(
            f"The decision must take from 2 to {MAX_DECISIONS} values, but it takes {options}."
        )
    if not np.ptp(cost):
        raise InputError("The cost has no variation: it is the same on every row.")
    if (propensity == 1).all():
        raise InputError(
            "There is not enough data, as the decisions have no overlap: every propensity is 1, "
            "so no request could have got another decision. Choose at random on some traffic."
        )
    miss = (1 - confidence) / options
    splits = _choose_splits(features, decision.codes, cost, len(cost) * miss / (3 * options))
    kind: Ints = np.zeros(len(cost), dtype=np.int64)
    for split in splits.values():
        kind = _cross(kind, split)

    kinds = []
    for rows in np.split(np.argsort(kind), np.bincount(kind).cumsum()[:-1]):
        limits = {}
        for code, name in enumerate(decision.names):
            taken = rows[decision.codes[rows] == code]
            limits[name] = _limit(cost[taken], 1 / propensity[taken], len(rows), miss)
        finite = {name: limit for name, limit in limits.items() if limit is not None}
        best = min(finite, key=finite.__getitem__, default=None)
        label = {name: split.names[split.codes[rows[0]]] for name, split in splits.items()}
        kinds.append(Kind(label, len(rows), best, min(finite.values(), default=None), limits))
    if all(kind.decision is None for kind in kinds):
        raise InputError(
            f"There is not enough data for a finite {confidence * 100:g}% limit. A decision needs "
            f"{1 / miss:.0f} rows or more, and a chance of being taken on every request (overlap)."
        )
    return Policy(confidence=confidence, features=list(splits), kinds=kinds)


def _limit(costs: Floats, weights: Floats, requests: int, miss: float) -> float | None:
    """One decision's limit among `requests` requests, or None where there is no finite one."""
    if not len(costs):
        return None
    # The weights add up to the number of requests on which the decision was possible. If they
    # fall short by more than chance, its cost on the others could be anything.
    untried = requests - float(weights.sum())
    if untried < 4 * np.sqrt(weights @ (weights - 1)):
        untried = 0
    limit = conformal_limit(costs, miss, weights, float(weights.max()) + untried)
    return limit if np.isfinite(limit) else None


def _choose_splits(
    features: Mapping[str, Labelled | Floats], decision: Ints, cost: Floats, max_kinds: float
) -> dict[str, Labelled]:
    """Add features one by one while they tell more of the decision and cost than chance would."""
    level = np.searchsorted(np.quantile(cost, _COST_LEVELS), cost)
    target = np.unique(decision * (len(_COST_LEVELS) + 1) + level, return_inverse=True)[1]
    targets = target.max() + 1

    def merit(kind: Ints) -> float:
        sizes, pairs = np.bincount(kind), np.bincount(kind * targets + target)
        if len(sizes) > max(max_kinds, 1):
            return -np.inf
        likelihood = xlogy(pairs, pairs).sum() - xlogy(sizes, sizes).sum()
        return float(likelihood - 1.5 * len(sizes) * (targets - 1))

    candidates = [(name, split) for name in features for split in _splits(features[name])]
    kind: Ints = np.zeros(len(cost), dtype=np.int64)
    chosen: dict[str, Labelled] = {}
    while candidates := [(name, split) for name, split in candidates if name not in chosen]:
        name, split = max(candidates, key=lambda candidate: merit(_cross(kind, candidate[1])))
        finer = _cross(kind, split)
        if merit(finer) <= merit(kind):
            break
        chosen[name], kind = split, finer
    return chosen


def _cross(kind: Ints, split: Labelled) -> Ints:
    """Number the pairs of a kind and a part of the split that occur."""
    pairs = kind * len(split.names) + split.codes
    return np.asarray((np.bincount(pairs) > 0).cumsum()[pairs] - 1)


def _splits(feature: Labelled | Floats) -> Iterator[Labelled]:
    """The ways to split requests by one feature, coarse and fine."""
    if isinstance(feature, Labelled):
        sizes = np.bincount(feature.codes)
        for most in (_MAX_CATEGORIES, _MAX_CODES, 3):
            kept = np.sort(np.argsort(-sizes, kind="stable")[:most])
            codes = np.full(len(sizes), len(kept))
            codes[kept] = np.arange(len(kept))
            yield Labelled(
                codes[feature.codes], [*(feature.names[i] for i in kept.tolist()), "(other)"]
            )
        return
    missing = np.isnan(feature)
    values = np.unique(feature[~missing])
    if len(values) <= _MAX_CODES:
        yield Labelled(
            np.searchsorted(values, feature), [*map(_spell, values.tolist()), "(missing)"]
        )
    for parts in (2, 4, 8) if len(values) > 2 else ():
        edges = np.quantile(feature[~missing], np.arange(1, parts) / parts, method="higher")
        # Round edges make a rule that can be typed in just as it is printed.
        digits = 2 - int(np.floor(np.log10(np.ptp(edges) or np.ptp(values))))
        edges = np.unique(edges.round(digits))
        ends = list(map(_spell, edges))
        names = [f"<{ends[0]}", *(f"{a} to <{b}" for a, b in pairwise(ends)), f">={ends[-1]}"]
        codes = np.where(missing, len(names), np.searchsorted(edges, feature, side="right"))
        yield Labelled(codes, [*names, "(missing)"])


def _spell(number: float) -> str:
    return f"{number:.15g}"
