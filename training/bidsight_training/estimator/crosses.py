"""Pairs of features whose outcomes are far from what their separate effects give.

Each advertiser does well with an audience of its own. A log shows that long before it has outcomes
enough to train a network, so such pairs are searched for directly. In a pair, each value of one
feature (a *context*) gets its own effect for each value of the other (a *cell*).
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array, hstack
from scipy.special import expit, kl_div

from bidsight_models.arrays import Floats, Ints
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.effects import Effects, as_sampled
from bidsight_training.matrices import one_hot

MAX_CONTEXTS = 24
"""Each one costs the exported model a column and a hidden unit."""
_CANDIDATES = 400
_ROUNDS, _MAX_NEW_PAIRS = 3, 4
_FALSE_PAIRS = 0.05
"""About the most often that chance alone gives a pair, which would add only noise."""
_LEAST_CURVATURE = 0.1
_LEAST_CHI_SQUARE = 2.0
_USUAL_VARIANCES, _OUTLIER_VARIANCE = np.array([[0], [0.1], [0.2], [0.4]]) ** 2, 1.5**2
_NO_CELLS = np.zeros((0, 2), np.intp)


@dataclass(frozen=True)
class Crosses:
    """A request that has the table row `contexts[k]` gains the log-odds Σ table[ids, k]."""

    contexts: Ints
    table: Floats

    @classmethod
    def of(cls, effects: Effects, cells: Ints) -> Crosses:
        """The contexts that matter most, of the `cells` that `fit_with_cells` added."""
        table = effects.unpack(effects.coefficients)[0]
        rows, (context, other) = len(table) - len(cells), cells.T
        gain = np.bincount(context, effects.chi_squares()[rows:], rows)
        count = min(MAX_CONTEXTS, np.sum(gain > _LEAST_CHI_SQUARE))
        kept = np.argsort(-gain, kind="stable")[:count]
        columns = csc_array((table[rows:], (other, context)), (rows, rows))
        return cls(kept, columns[:, kept].toarray())

    def log_odds(self, log: BidLog) -> Floats:
        """What each row of the log gains."""
        rows = one_hot(log)
        gained: Floats = rows[:, self.contexts].multiply(rows @ self.table).sum(axis=1)
        return gained


def fit_with_cells(effects: Effects, basis: Basis, wins: BidLog, weight: Floats) -> Ints:
    """Fit, add the pairs that the fit misses, and repeat. Returns each cell's two table rows."""
    effects.fit(weight)
    cells = _NO_CELLS
    for _ in range(_ROUNDS):
        candidates, factors = _weigh_cells(effects, basis, wins, weight)
        pairs = _choose_pairs(basis, candidates, factors, known=cells)
        if not pairs:
            break
        for pair in pairs:
            effects.add_cells(_columns(wins, pair))
        effects.fit(weight)
        cells = np.vstack([cells, *pairs])
    return cells


def _weigh_cells(
    effects: Effects, basis: Basis, wins: BidLog, weight: Floats
) -> tuple[Ints, Floats]:
    """The cells of frequent values, and each one's log Bayes factors against having no effect:
    a row for each of the usual variances, and last for an outlier's."""
    weight, sampling = as_sampled(weight, wins.outcome)
    weight *= weight.sum() / (weight @ weight)
    table, chance = one_hot(wins), expit(effects.log_odds() + sampling)
    own = (weight * chance * (1 - chance)) @ table * basis.free
    rows = np.argsort(-own, kind="stable")[: min(_CANDIDATES, np.sum(own > 0))]
    # The feature with fewer values gives the contexts, so it comes first.
    feature = basis.owner[rows]
    rows = rows[np.lexsort((feature, np.bincount(feature)[feature]))]
    members = table[:, rows]

    def sums(values: Floats) -> Floats:
        part = members[values > 0]
        summed: Floats = (part.T @ part.multiply(values[values > 0, None])).toarray()
        return summed

    count, observed, expected = (sums(weight * each) for each in (1, wins.outcome, chance))
    curvature = expected * (1 - expected / np.maximum(count, 1e-9))
    at = np.nonzero(np.triu(curvature > _LEAST_CURVATURE, 1))
    n, o, e, c = count[at], observed[at], expected[at], curvature[at]
    # The two values' own effects have taken up part of the cell's. This much is left to show it.
    a, b = (np.diag(curvature) + 1 / effects.prior_variances()[rows])[np.array(at)]
    left = c - c * c * (a + b - 2 * c) / (a * b - c * c)

    def log_factor(square: Floats, variance: Floats | float) -> Floats:
        twice: Floats = square * variance / (1 + variance * left) - np.log1p(variance * left)
        return twice / 2

    # For a large effect on a few outcomes, the deviance is sound where the square is not.
    deviance = 2 * (kl_div(o, e) + kl_div(np.maximum(n - o, 0), n - e))
    usual = log_factor((o - e) ** 2, _USUAL_VARIANCES)
    return rows[np.transpose(at)], np.vstack([usual, log_factor(deviance * c, _OUTLIER_VARIANCE)])


def _choose_pairs(basis: Basis, cells: Ints, factors: Floats, known: Ints) -> list[Ints]:
    """The cells of each new pair whose Bayes factor is well over the number of pairs tried.

    A pair's cells are taken to share one usual variance, but for about one outlier. A pair far
    weaker than the best may be its echo, so it waits for the next round.
    """

    def pair_of(cells: Ints) -> Ints:
        codes: Ints = np.sort(basis.owner[cells]) @ np.array([len(basis.owner), 1])
        return codes

    new = ~np.isin(pair_of(cells), pair_of(known))
    cells, usual, outlier = cells[new], factors[:-1, new], factors[-1, new]
    _, pair, size = np.unique(pair_of(cells), return_inverse=True, return_counts=True)
    mixed = np.logaddexp(usual + np.log(size[pair]), outlier) - np.log(size[pair] + 1)
    totals = np.array([np.bincount(pair, row) for row in mixed])
    evidence = totals.max(axis=0)
    least = max(np.log((len(size) + 1) / _FALSE_PAIRS), evidence.max(initial=0) / 3)
    chosen = []
    for best in np.argsort(-evidence)[: min(_MAX_NEW_PAIRS, np.sum(evidence > least))]:
        inside = pair == best
        _, context = np.unique(cells[inside, 0], return_inverse=True)
        support = np.bincount(context, mixed[totals[:, best].argmax(), inside])
        kept = np.isin(context, np.argsort(-support)[:MAX_CONTEXTS])
        chosen.append(np.unique(cells[inside][kept], axis=0))
    return chosen


def _columns(wins: BidLog, cells: Ints) -> csr_array:
    """`[wins, cells]`: 1 where a win has both rows of a cell. The `cells` are sorted."""
    rows, (context, other) = one_hot(wins).tocsc(), cells.T
    parts = [rows[:, other[context == at]].multiply(rows[:, [at]]) for at in np.unique(context)]
    return csr_array(hstack(parts))
