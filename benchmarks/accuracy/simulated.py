"""The simulated worlds: each run trains on one draw of auctions and is scored on another."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from benchmarks.accuracy import peers, statistics
from benchmarks.accuracy.limit import LIMIT, believed
from benchmarks.accuracy.tables import judged, print_table
from bidsight_models.bidding import best_bid
from bidsight_models.frames import encode_frame
from bidsight_models.scorer import Scorer, Terms
from bidsight_training.assessment import methods
from bidsight_training.assessment.evaluation import evaluate_log, importance
from bidsight_training.assessment.methods import BIDSIGHT, PLAIN
from bidsight_training.assessment.metrics import log_losses
from bidsight_training.config import Config
from bidsight_training.loading import load_log
from bidsight_training.simulator import WORLDS, Simulator, World
from bidsight_training.trainer import fit

EIGHT = list(WORLDS)[:8]
HARDER = {"first-price", "retargeting", "own-signal"}
SCORED_ROWS = 100_000
SAMPLED_DOWN = 50
_PERTURBED = (
    *("outcome_rate", "signal", "rivals_know", "we_know"),
    *("signal_share", "price_spread", "jitter", "win_rate"),
)


def perturbed(world: World, random) -> World:
    """The world with each of its settings moved by up to 15%."""
    settings = {name: getattr(world, name) for name in _PERTURBED if getattr(world, name)}
    return replace(world, **{name: v * random.uniform(0.85, 1.15) for name, v in settings.items()})


def run(name: str, seed: int, rows: int, perturb: bool) -> dict:
    """One world's figures for one seed, by (measure, method) or by measure alone."""
    random = np.random.default_rng([seed, list(WORLDS).index(name)])
    world = perturbed(WORLDS[name], random) if perturb else WORLDS[name]
    simulator = Simulator(world, seed)
    config = Config(seed=seed, random_bids=world.auction == "first")
    auctions, fresh = simulator.draw(rows), simulator.draw(SCORED_ROWS)
    log = load_log(auctions.log(), config)
    scorer = Scorer(fit(log, config).bundle)
    wins = log.take(log.outcome >= 0)
    weight = importance(scorer.columns(wins.ids), wins.outcome)
    true_rate = auctions.rate.mean()
    figures = {
        "weighted": np.average(wins.outcome, weights=weight) / true_rate,
        "weight_low": np.quantile(weight, 0.01),
        "weight_high": np.quantile(weight, 0.99),
    }
    if name == "random-wins":
        return figures

    ids, truth = encode_frame(scorer.encoder, fresh.features), fresh.rate
    scores = scorer.columns(ids, Terms(value=np.full(len(ids), simulator.value), floor=fresh.floor))
    rates = methods.predict_rates(scorer, log, ids, random)
    rates[peers.LIGHTGBM] = peers.lightgbm_rates(log, ids, peers.LIGHTGBM_SIMULATED, random)
    best = fresh.profit(fresh.best_bids(simulator.value), simulator.value)
    limit = believed(simulator, auctions, fresh)
    own_bids = {LIMIT: limit.best_bids(simulator.value), BIDSIGHT: scores["best_bid"]}
    for method, rate in ({LIMIT: limit.rate} | rates).items():
        bid = own_bids[method] if method in own_bids else _peer_bids(scorer, ids, rate, simulator)
        figures["ratio", method] = rate.mean() / truth.mean()
        figures["excess", method] = np.mean(log_losses(truth, rate) - log_losses(truth, truth))
        figures["profit", method] = fresh.profit(bid, simulator.value) / best
    inside = (scores["price_low"] <= fresh.price) & (fresh.price <= scores["price_high"])
    figures["covered"] = inside.mean()

    later = load_log(simulator.draw(rows).log(), config, encoder=scorer.encoder)
    estimate = evaluate_log(scorer, later).all_traffic["utility"].log_loss
    figures["evaluated"] = estimate / log_losses(truth, scores["utility"]).mean()
    if name == "informed":
        factor = np.where(log.outcome == 0, SAMPLED_DOWN, 1.0)
        thinned = replace(log, weight=factor).take(factor * random.random(rows) < 1)
        again = Scorer(fit(thinned, config).bundle).columns(ids)
        for field in ("utility", "utility_won"):
            figures["thinned", field] = again[field].mean() / scores[field].mean()
        figures |= statistics.run_on_auctions(scorer, log, true_rate)
    return figures


def _peer_bids(scorer: Scorer, ids, rate, simulator: Simulator):
    """A peer bids its expected value at second price, and shades that by our prices at first."""
    value, none = np.full(len(ids), 1000 * simulator.value), np.zeros(len(ids))
    if simulator.world.auction == "second":
        return value * rate
    market = replace(scorer.market(ids), base_log_odds=logit(rate), kappa=0.0, bend=None)
    return best_bid(market, value, none, value * rate, none + 1)[0]


def print_results(results: dict[str, dict]) -> None:
    """`results` holds each world's mean figures."""
    worlds = {name: figures for name, figures in results.items() if name != "random-wins"}
    header = [
        *("World", "Predicted over true rate", "The same for the weighted wins"),
        *("Excess log-loss, times lower than LightGBM's", "Profit of `best_bid`"),
        *("90% price interval covers", "Log-loss from `evaluate` over the true one"),
    ]
    print_table("Targets", header, (_targets(name, figures) for name, figures in worlds.items()))
    for measure, title, shown in (
        ("ratio", "Predicted over true rate", "{:.2f}".format),
        ("excess", "Excess log-loss, times 100,000", lambda loss: f"{loss * 1e5:,.1f}"),
        ("profit", "Profit, as a share of the best possible", "{:.0%}".format),
    ):
        rows = [
            {key[1]: shown(figure) for key, figure in figures.items() if key[0] == measure}
            for figures in worlds.values()
        ]
        cells = (
            [WORLDS[name].about, *row.values()] for name, row in zip(worlds, rows, strict=True)
        )
        print_table(title, ["World", *(rows[0] if rows else ())], cells)
    print_table("Safety", ["Check", "Result"], _safety(results))
    if "informed" in results:
        statistics.print_on_auctions(results["informed"])


def _targets(name: str, figures: dict) -> list[str]:
    within, lower, profit, covers = (
        (0.12, 4, 0.88, 0.05) if name in HARDER else (0.07, 6, 0.93, 0.02)
    )
    lower = 2 if name == "unbiased" else lower
    gains = [figures["excess", peers.LIGHTGBM] / figures["excess", m] for m in (BIDSIGHT, LIMIT)]

    def near_one(ratio: float) -> str:
        return judged(f"{ratio:.3f}", abs(ratio - 1) <= within)

    return [
        WORLDS[name].about + " †" * (name in HARDER),
        near_one(figures["ratio", BIDSIGHT]),
        near_one(figures["weighted"]),
        _at_least(lower, *gains, "{:.1f}".format),
        _at_least(profit, figures["profit", BIDSIGHT], figures["profit", LIMIT], "{:.1%}".format),
        judged(f"{figures['covered']:.1%}", abs(figures["covered"] - 0.9) <= covers),
        near_one(figures["evaluated"]),
    ]


def _at_least(target: float, ours: float, limit: float, shown) -> str:
    """The verdict and, after a miss, what the Bayes limit reaches."""
    verdict = judged(shown(ours), ours >= target)
    if ours >= target:
        return verdict
    return f"{verdict} (limit {shown(limit)}{', which misses too' * int(limit < target)})"


def _safety(results: dict[str, dict]):
    if figures := results.get("unbiased"):
        cost = figures["excess", BIDSIGHT] / figures["excess", PLAIN]
        check = "No bias: excess log-loss over that of the model on wins (at most 1.05)"
        yield check, judged(f"{cost:.3f}", cost <= 1.05)
    if figures := results.get("random-wins"):
        low, high = figures["weight_low"], figures["weight_high"]
        check = "Random wins: 1st and 99th percentile of the weights (within 0.9 to 1.1)"
        yield check, judged(f"{low:.3f} to {high:.3f}", low >= 0.9 and high <= 1.1)
    for field in ("utility", "utility_won") if "informed" in results else ():
        ratio = results["informed"]["thinned", field]
        check = f"Non-clicks sampled down {SAMPLED_DOWN} times: mean `{field}` over the full log's"
        yield f"{check} (within 5%)", judged(f"{ratio:.3f}", abs(ratio - 1) <= 0.05)
