"""The Bayes limit: what the best possible use of a simulated log gives.

It is told the simulator's formulas and priors, every curve and interaction, the overall level, and
each category's exact effects on prices and on our bids. It learns from the log only what those
leave open of each category's effect on outcomes, and predicts and bids by the posterior mean.
"""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from bidsight_training.matrices import sparse_rows
from bidsight_training.simulator import CATEGORIES, Auctions, Simulator, noise_cdf, signal_levels

LIMIT = "Bayes limit"
_SHOWN = np.array([[0.35, 1, 0], [0.5, 0.6, 1]])
"""How a category's own effects on outcome, price and bid make up its log price and usual bid."""
_STEPS = 8


def believed(simulator: Simulator, logged: Auctions, fresh: Auctions) -> Auctions:
    """The `fresh` auctions with the log-odds that the `logged` ones lead to expect.

    The posterior is the nearest normal one (variational Bayes). Its variance v raises the mean of
    small odds by exp(v / 2), in the fit as in the prediction.
    """
    hidden, prior = _hidden_effects(simulator)
    won = logged.wins(logged.bid)
    levels, outcome = _levels(logged)[won], logged.outcome[won]
    design, shares = sparse_rows(levels, len(prior)), _signal_shares(logged, won)
    lifts = logged.world.signal * signal_levels(logged.world)[0]
    mean, covariance = np.zeros(len(prior)), np.zeros((len(prior),) * 2)

    def error(levels):
        variance = covariance[levels[:, :, None], levels[:, None]].sum(axis=(1, 2))
        return (mean - hidden)[levels].sum(axis=1) + variance / 2

    for _ in range(_STEPS):
        chances = expit((logged.log_odds[won] + error(levels))[:, None] + lifts)
        chance, slope = np.vecdot(shares, chances), np.vecdot(shares, chances * (1 - chances))
        gain = slope / (chance * (1 - chance))
        information = (design.T @ design.multiply((gain * slope)[:, None])).toarray()
        covariance = np.linalg.inv(information + np.diag(1 / prior))
        mean += covariance @ ((gain * (outcome - chance)) @ design - mean / prior)
    return replace(fresh, log_odds=fresh.log_odds + error(_levels(fresh)))


def _hidden_effects(simulator: Simulator):
    """Each level's effect on outcomes less what prices and bids show of it, and its variance."""
    hidden, variances = [], []
    for name, (levels, spreads) in CATEGORIES.items():
        prior, effects = np.diag(np.square(spreads)), simulator.effects[name][:, :3]
        gain = np.linalg.solve(_SHOWN @ prior @ _SHOWN.T, _SHOWN @ prior[0]) @ _SHOWN
        hidden.append(effects[:, 0] - effects @ gain)
        variances += [max(prior[0, 0] - gain @ prior[0], 1e-12)] * len(levels)
    return np.concatenate(hidden), np.array(variances)


def _levels(auctions: Auctions):
    """`[rows, categories]`: the place of each row's levels among those of all categories."""
    columns, start = [], 0
    for name, (levels, _) in CATEGORIES.items():
        codes = auctions.features[name].cast(pl.Enum(levels)).to_physical()
        columns.append(start + codes.to_numpy().astype(np.intp))
        start += len(levels)
    return np.column_stack(columns)


def _signal_shares(auctions: Auctions, won):
    """`[wins, levels]`: the hidden signal's posterior, given our bid and what the win showed."""
    world = auctions.world
    signals, shares = signal_levels(world)

    def below(price):
        score = ((np.log(price) - auctions.location) / auctions.scale)[won, None]
        noise = (score - world.rivals_know * signals) / np.sqrt(1 - world.rivals_know**2)
        return noise_cdf(world, noise)

    if world.auction == "first":
        shares = shares * below(auctions.bid)
    else:
        exact = (auctions.rival > auctions.floor)[won, None]
        shares = shares * (below(auctions.price * 1.001) - exact * below(auctions.price / 1.001))
    jitter = (np.log(auctions.bid) - auctions.usual_log_bid)[won, None] / world.jitter
    shares *= np.exp(-((jitter - world.we_know * signals) ** 2) / 2 / (1 - world.we_know**2))
    return shares / shares.sum(axis=1, keepdims=True)
