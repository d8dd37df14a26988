"""One bid multiplier for several contexts, when their future mix is unknown (paper V).

    minimise over θ   max over p   sum_k p_k regret_k(θ),   with  KL(observed mix, p) ≤ ρ

A context's regret is what θ loses against that context's own best choice. With few observed
periods ρ is large and this is minimax regret; with many it is the best choice for the observed mix.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq

from bidsight_models.arrays import Floats, Ints
from bidsight_models.bidding import surplus_curve
from bidsight_models.errors import InputError
from bidsight_models.market import Market
from bidsight_models.scorer import Scorer
from bidsight_training.matrices import sparse_rows

MULTIPLIERS = np.geomspace(0.002, 5, 101)
"""Where surplus is worked out. The choice is interpolated between them."""
_CHOICES = np.array(sorted({float(f"{m:.2e}") for m in np.geomspace(0.004, 5, 700)}))
_MIN_ROWS = 30
_MAX_CONTEXTS = 200
_SAMPLE = 24_000
_LEAST_SURPLUS = 1e-7
_TIE = 1e-4
"""Multipliers within this share of the surplus are as good as each other, and the lowest wins."""


class Context(msgspec.Struct, frozen=True):
    """One context. Surplus and regret are for 1,000 auctions, at the chosen multiplier."""

    context: str
    share: float
    best_multiplier: float
    surplus: float
    regret: float
    regrets: list[float]
    """The regret at each of `Contexts.multipliers`."""


class Contexts(msgspec.Struct, frozen=True, kw_only=True):
    """The advice: bid `multiplier × 1000 × utility × value`."""

    multiplier: float
    worst_regret: float
    usual_multiplier: float
    """The best multiplier if the mix stays as it is."""
    usual_worst_regret: float
    periods: int
    confidence: float
    contexts: list[Context]
    multipliers: list[float]
    notes: tuple[str, ...] = ()
    """What the log lacked, and what was assumed instead."""


def mix_radius(contexts: int, periods: float, confidence: float) -> float:
    """A ρ that holds the true mix with that confidence, however few the periods."""
    return float((contexts * np.log(periods + 1) - np.log(1 - confidence)) / periods)


def worst_mix(shares: Floats, regrets: Floats, radius: float) -> Floats:
    """The mix within `radius` of `shares` with the most regret: `p ∝ share / (ν - regret)`."""
    if not np.ptp(regrets):
        return shares
    gaps = (regrets.max() - regrets) / np.ptp(regrets)

    def mix(log_margin: float) -> Floats:
        tilted = shares / (np.exp(log_margin) + gaps)
        return np.asarray(tilted / tilted.sum())

    def overshoot(log_margin: float) -> float:
        return float(shares @ np.log(shares / mix(log_margin)) - radius)

    return mix(brentq(overshoot, -50, 50) if overshoot(-50) > 0 else -50)


def worst_regrets(risks: Floats, shares: Floats, radius: float) -> Floats:
    """The worst mix's regret for each choice, from risks as `[choices, contexts]`."""
    return np.array([worst_mix(shares, row, radius) @ row for row in risks - risks.min(axis=0)])


def pool_contexts(context: Ints, names: Sequence[str]) -> tuple[Ints, list[str]]:
    """Put the contexts that are too small to have a best multiplier of their own into one."""
    sizes = np.bincount(context)
    kept = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_CONTEXTS])
    kept = kept[sizes[kept] >= _MIN_ROWS]
    if len(kept) < 2:
        raise InputError(
            f"There is not enough data: it takes two contexts of {_MIN_ROWS} rows or more, and "
            f"the log has {len(kept)}."
        )
    codes = np.full(len(sizes), len(kept))
    codes[kept] = np.arange(len(kept))
    return codes[context], [*(names[code] for code in kept.tolist()), "(other)"][: codes.max() + 1]


def multiplier_surplus(
    market: Market, utility: Floats, value: float, floor: Floats, ceiling: Floats, first: Floats
) -> Floats:
    """The expected surplus, CPM, of each row at each multiplier: `[rows, MULTIPLIERS]`.

    Bids stop at the `ceiling`, and `first` is 1 where the auction is first-price.
    """
    worth = np.full(len(utility), 1000 * value)
    bids = np.minimum(MULTIPLIERS[:, None] * worth * utility, ceiling)
    curve = surplus_curve(market, worth, floor, ceiling, first)
    known_bids, known_surplus = curve.level * curve.bids, curve.level * curve.surplus
    surplus = np.array(list(map(np.interp, bids.T, known_bids.T, known_surplus.T)))
    return np.where((bids >= floor).T, surplus, 0)


def context_surplus(
    scorer: Scorer,
    ids: Ints,
    context: Ints,
    weight: Floats,
    value: float,
    floor: Floats,
    first: Floats,
) -> Floats:
    """Each context's mean surplus by the bundle, `[contexts, MULTIPLIERS]`, from a row sample."""
    chances = _SAMPLE / (context.max() + 1) / np.bincount(context)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(context)) < chances[context])
    market, ceiling = scorer.market(ids[rows]), scorer.bid_limit(ids[rows])
    utility = scorer.columns(ids[rows])["utility"]
    surplus = multiplier_surplus(market, utility, value, floor[rows], ceiling, first[rows])
    members = sparse_rows(context[rows, None], len(chances), weight[rows])
    return np.asarray(members.T @ surplus / members.sum(axis=0)[:, None])


def choose_multiplier(
    surplus: Floats, sizes: Floats, names: Sequence[str], periods: int, confidence: float
) -> Contexts:
    """Choose from each context's mean surplus, `[contexts, MULTIPLIERS]`, and its traffic."""
    gains = CubicSpline(np.log(MULTIPLIERS), surplus.T)(np.log(_CHOICES))
    shares = sizes / sizes.sum()
    regrets = gains.max(axis=0) - gains
    radius = mix_radius(len(names), periods, confidence)
    worst = worst_regrets(regrets, shares, radius)
    at_stake = (gains @ shares).max()
    if at_stake < _LEAST_SURPLUS:
        raise InputError(
            "No multiplier makes a profit, as the value is far out of line with the prices. It is "
            "the worth of one outcome, in their currency."
        )

    def lowest_best(losses: Floats) -> Ints:
        return np.asarray(np.argmax(losses <= losses.min(axis=0) + _TIE * at_stake, axis=0))

    best, usual = lowest_best(worst), lowest_best(regrets @ shares)
    own = _CHOICES[lowest_best(regrets)]
    shown = np.flatnonzero((own.min() / 2 <= _CHOICES) & (own.max() * 1.5 >= _CHOICES))[::4]
    columns = (shares, own, gains[best], regrets[best], regrets[shown].T)
    return Contexts(
        multiplier=float(_CHOICES[best]),
        worst_regret=float(worst[best]),
        usual_multiplier=float(_CHOICES[usual]),
        usual_worst_regret=float(worst[usual]),
        periods=periods,
        confidence=confidence,
        contexts=list(map(Context, names, *(column.tolist() for column in columns))),
        multipliers=_CHOICES[shown].tolist(),
    )
