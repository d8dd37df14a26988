"""The estimator's parts against independent references."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from scipy import integrate, optimize, stats
from scipy.special import expit

import bidsight
from bidsight_models.errors import TrainingError
from bidsight_models.market import price_effect
from bidsight_training.config import Config
from bidsight_training.estimator import export
from bidsight_training.estimator.basis import Basis, Embedding
from bidsight_training.estimator.bounds import Bounds
from bidsight_training.estimator.effects import Effects
from bidsight_training.estimator.evidence import (
    SLOPES,
    PriceTerm,
    marginalise,
    shrink,
    weigh_evidence,
)
from bidsight_training.estimator.solver import Hessian
from bidsight_training.loading import load_log
from bidsight_training.matrices import one_hot
from bidsight_training.trainer import fit


@pytest.fixture(scope="module")
def log(auctions):
    return load_log(auctions.log().head(6_000), Config())


def test_each_kind_of_row_gives_its_bound(log):
    nan = np.nan
    rows = [
        # won, bid, floor, price -> price, exact, side
        ((1, 3, 0, 2), (2, 1, 0)),
        ((1, 3, 2, 2), (2, 0, 1)),
        ((1, 3, 2, 1), (2, 0, 1)),
        ((1, 3, 0, 0), (3, 0, 1)),
        ((1, 3, 0, nan), (3, 0, 1)),
        ((1, 3, 0, 3), (3, 1, 0)),
        ((0, 3, 0, 3), (3, 0, -1)),
        ((0, 3, 0, nan), (3, 0, -1)),
        ((0, 3, 0, 5), (5, 1, 0)),
        ((0, 3, 4, nan), (3, 0, 0)),
        ((0, 3, 4, 4), (4, 0, 1)),
        ((0, 0, 0, nan), (1, 0, 0)),
    ]
    won, bid, floor, price = np.array([row for row, _ in rows]).T
    part = log.take(slice(len(rows)))
    bounds = Bounds.of(replace(part, won=won > 0, bid=bid, floor=floor, price=price))
    found = np.column_stack([bounds.price, bounds.exact, bounds.side])
    assert found.tolist() == [list(expected) for _, expected in rows]


def test_a_bounded_price_averages_its_effect():
    slopes = np.array([0.6, 0.3, 1.0, -0.5, 2.0, 0.4])

    def term(score, exact, slopes=slopes):
        return PriceTerm(np.array([score]), np.array([exact]), np.array([0.7]))(slopes)

    for bound in (-2.0, 0.3, 3.0):
        mass = integrate.quad(lambda r: np.exp(term(r, 1)[0][0]) * stats.norm.pdf(r), -8, bound)[0]
        value, derivatives = term(bound, 0)
        assert value[0] == pytest.approx(np.log(mass / stats.norm.cdf(bound)), abs=0.02)
        numeric = optimize.approx_fprime(slopes, lambda at, t=bound: term(t, 0, at)[0][0])
        assert derivatives[:, 0] == pytest.approx(numeric, abs=1e-5)
    assert len(slopes) == SLOPES


def test_shrinkage_is_zero_for_noise_and_slight_for_clear_evidence():
    shrunk = [shrink(z * 0.05, 0.05, spread=0.5, odds=0.5) for z in np.linspace(0, 10, 41)]
    assert not any(shrunk[:9])
    assert np.all(np.diff(shrunk) >= 0)
    assert shrunk[-1] == pytest.approx(0.5, rel=0.02)


def test_newton_systems_are_solved_as_dense_algebra_does(log):
    random, basis = np.random.default_rng(0), Basis(log)
    dense = np.vstack([np.log(log.bid), np.ones(len(log))])
    design = np.column_stack([basis.matrix.toarray()[log.ids].sum(axis=1), dense.T])
    curvature = random.uniform(0, 0.25, len(log))
    precision, right = random.uniform(1, 30, (2, design.shape[1]))
    found = Hessian(one_hot(log), basis.matrix, dense, curvature, precision).solve(right, 1e-8)
    expected = np.linalg.solve(design.T * curvature @ design + np.diag(precision), right)
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("spread", [0.1, 0.8])
def test_effects_are_shrunk_about_as_well_as_with_the_true_prior(spread):
    random = np.random.default_rng(0)
    truth, site = random.normal(-1, spread, 200), random.integers(200, size=10_000)
    outcome = random.random(len(site)) < expit(truth[site])
    wins = load_log(_auctions(random, outcome, site=site), Config(complete=True))
    effects = Effects(Basis(wins), wins, np.zeros((len(wins), 0)))
    effects.fit(wins.weight)
    grid = np.linspace(-5, 3, 400)[:, None]
    likelihood = stats.binom.pmf(np.bincount(site, outcome), np.bincount(site), expit(grid))
    posterior = likelihood * stats.norm.pdf(grid, -1, spread)
    best = (grid * posterior).sum(axis=0) / posterior.sum(axis=0)
    assert np.std(effects.log_odds() - truth[site]) < 1.05 * np.std((best - truth)[site])


def test_each_advertisers_own_audience_is_found_and_exported():
    random = np.random.default_rng(0)
    advertiser, audience = random.integers(3, size=6_000), random.integers(12, size=6_000)
    truth = expit(-2.5 + 2.0 * (audience % 6 == advertiser))
    frame = _auctions(random, random.random(6_000) < truth, seller=advertiser, kind=audience)
    scorer = bidsight.Scorer(bidsight.train(frame, complete=True))
    assert np.abs(scorer.score(frame)["utility"].to_numpy() - truth).mean() < 0.02


def test_only_clear_evidence_moves_the_rate():
    def kappa(estimate):
        slopes, covariance = np.eye(SLOPES)[0] * estimate, np.diag([0.15**2, *[0.9] * 5])
        return weigh_evidence(slopes, covariance, 0, gap=0, gap_error=0.1).slopes[0]

    assert [kappa(estimate) for estimate in (-0.3, -0.1, 0, 0.1)] == [0, 0, 0, 0]
    assert [kappa(-0.8), kappa(0.8)] == pytest.approx([-0.8, 0.8], rel=0.12)


@pytest.mark.parametrize(("step", "slope_beyond"), [(0, 0.6), (2, 0.3)])
def test_a_trend_that_bends_is_followed_halfway_beyond_the_wins(step, slope_beyond):
    estimate, scores = np.array([0.6, 0, step, 0, 0, 0]), np.linspace(-3, 1, 100)
    bias = weigh_evidence(estimate, 0.01**2 * np.eye(SLOPES), 0, gap=0, gap_error=0.1)
    term = PriceTerm(scores, np.ones(100), np.zeros(100))
    found = marginalise(bias, term, np.zeros(100), np.ones(100), rate=0.01, rows=100)
    effect = price_effect(np.arange(4.0), found.kappa, np.array(found.bend) if step else None)
    assert np.diff(effect) == pytest.approx([0.6, slope_beyond, slope_beyond], abs=0.02)


def test_a_steep_step_with_no_trend_beside_it_is_recovered():
    scores, truth = stats.norm.ppf(np.linspace(0.001, 0.9, 200)), np.array([0, 0, 0, 0, 6.0, 0])
    term = PriceTerm(scores, np.ones(200), np.resize([-1.0, 1.0], 200))
    columns = term(truth)[1]
    information = 2_000 * np.cov(columns)
    covariance = np.linalg.inv(information + np.eye(SLOPES))
    bias = weigh_evidence(covariance @ information @ truth, covariance, 0, gap=0, gap_error=0.1)
    errors = [np.std((slopes - truth) @ columns) for slopes in (bias.slopes, bias.estimate)]
    assert errors[0] < errors[1] / 2


def _auctions(random, outcome, **codes):
    """Won auctions with these outcomes and categories."""
    names = {name: np.char.add(name, column.astype(str)) for name, column in codes.items()}
    price = random.uniform(1, 5, len(outcome))
    return pl.DataFrame(names | {"price": price, "outcome": outcome * 1}).with_columns(bid=5, won=1)


def test_the_embedding_and_its_gradient_match_plain_indexing(log):
    embedding, ids = Embedding(Basis(log), width=3), torch.from_numpy(log.ids[:200].copy())
    torch.manual_seed(0)
    for parameter in embedding.parameters():
        torch.nn.init.normal_(parameter)
    embedding.rows.data[0] = 0
    table = (
        embedding.rows[embedding.mask] + (embedding.ramps @ embedding.curves)[embedding.ramp_row]
    )
    ours, plain = embedding(ids), table[ids].sum(dim=1)
    assert ours.detach().numpy() == pytest.approx(embedding.table()[ids].sum(axis=1), abs=1e-4)
    found, expected = (
        torch.autograd.grad(summed.square().sum(), [embedding.rows, embedding.curves])
        for summed in (ours, plain)
    )
    torch.testing.assert_close(found[0][1:], expected[0][1:], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=1e-2)


def test_a_graph_that_loses_tiny_rates_is_not_published(log, monkeypatch):
    class Rounding(export.Graph):
        """Right but for an error of 1e-8 in the utility, as ONNX Runtime's Sigmoid has."""

        def run(self, ids):
            summary, scores = super().run(ids)
            summary[:, 0] += 1e-8
            return summary, scores

    monkeypatch.setattr(export, "Graph", Rounding)
    with pytest.raises(TrainingError, match="disagree on utility"):
        fit(log, Config())
