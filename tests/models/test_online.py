"""The online corrections of a really trained bundle, in the market that it was trained on."""

import json
from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bidsight
from bidsight_models.corrections import BOUND
from bidsight_models.drift import Estimate, Tolerance, estimate
from bidsight_models.errors import InputError
from bidsight_models.evidence import expected_outcomes, outcome_evidence
from bidsight_models.frames import encode_frame
from bidsight_models.online import OnlineModel
from bidsight_models.predictor import CovarianceFit
from bidsight_models.scorer import Scorer
from bidsight_training.simulator import WORLDS, Shift, Simulator
from tests.models.streams import Stream, factors

TRIPLED = Shift(feature="device", value="desktop", odds=3)
DEARER = Shift(feature="device", value="desktop", price=1.6)
LATER = 1000.0


@pytest.fixture(scope="module")
def scorer(bundle_path):
    return Scorer(bundle_path)


@pytest.fixture(scope="module")
def draw(auctions):
    """Draws the same new auctions whichever tests ran before."""

    def draw(rows, shift=None, world=auctions.world):
        simulator = Simulator(world, seed=1)
        simulator.draw(len(auctions.bid))
        return simulator.draw(rows, shift)

    return draw


@pytest.fixture(scope="module")
def calm(scorer, draw):
    return Stream.of(scorer, draw(120_000))


@pytest.fixture(scope="module")
def tripled(scorer, draw):
    return Stream.of(scorer, draw(200_000, TRIPLED), start=LATER)


@pytest.fixture(scope="module")
def dearer(scorer, draw):
    return Stream.of(scorer, draw(100_000, DEARER), start=LATER)


@pytest.fixture(scope="module")
def probes(scorer, draw):
    """Encoded requests inside the segment that shifts, and outside it."""
    features = draw(2000).features
    inside = features["device"] == "desktop"
    return [encode_frame(scorer.encoder, features.filter(rows)) for rows in (inside, ~inside)]


@pytest.fixture(scope="module")
def settled_state(scorer, calm):
    return calm.teach(OnlineModel(scorer)).to_bytes()


@pytest.fixture
def settled(scorer, settled_state):
    return OnlineModel.from_bytes(scorer, settled_state)


def test_without_a_shift_nothing_is_corrected(scorer, calm):
    model = OnlineModel(scorer)
    assert not model.correction()
    for batch in calm.batches(5000):
        assert not batch.teach(model).correction()
    status = json.loads(json.dumps(model.status(), allow_nan=False))
    assert (status["state"], status["price_state"]) == ("learning", "learning")
    recent = status["recent"]
    assert recent["wins_observed"] == pytest.approx(recent["wins_expected"], rel=0.1)
    assert recent["outcomes_observed"] == pytest.approx(recent["outcomes_expected"], rel=0.25)


def test_lower_bids_do_not_teach_the_selection_bias_back_in(scorer, draw):
    drawn = draw(300_000)
    stream = Stream.of(scorer, drawn, bid=drawn.bid / 2)
    utility = scorer.columns(stream.auctions.ids[stream.won])["utility"]
    assert stream.outcome.sum() < 0.7 * utility.sum()
    assert not stream.teach(OnlineModel(scorer)).correction()


@pytest.mark.parametrize("batch", [2000, 100_000], ids=["prompt", "delayed past the half-life"])
def test_a_threefold_shift_is_followed_without_overshoot(
    bundle_path, settled, tripled, draw, probes, batch
):
    drawn = draw(4000, TRIPLED)
    inside = drawn.features["device"] == "desktop"
    served, ratios = Scorer(bundle_path), []
    ids, truth = encode_frame(served.encoder, drawn.features.filter(inside)), drawn.rate[inside]
    for part in tripled.batches(batch):
        served.correction = part.teach(settled).correction()
        ratios.append(served.columns(ids)["utility"].mean() / truth.mean())
    assert 0.8 < ratios[-1] <= max(ratios) < 1.2
    assert_allclose(factors(settled, probes[1]), 1, atol=0.02)
    assert factors(settled, probes[0])[1] == 1
    assert settled.status()["corrections"][0]["segment"] == "desktop"


@pytest.mark.parametrize(("factor", "limit"), [(3, 1.2), (1 / 3, 1 / 0.8)])
@pytest.mark.parametrize("outcomes", [50, 150, 500])
def test_a_lucky_run_of_outcomes_is_held_back_from_overshooting(factor, limit, outcomes):
    # Luck of 2.9 standard errors, and a bundle that is 6% off.
    luck = (2.9 / np.sqrt(outcomes) + 0.06) * np.sign(factor - 1)
    fit, nothing = CovarianceFit(1), Estimate(np.zeros(1), np.zeros(1))
    fit.add([[1.0]], [np.log(factor) + luck], precision=[outcomes])
    found = estimate(fit, nothing, Tolerance.of([], 1000, 0.03, 0.0), strange=False, noise=1.0)
    assert 1 < np.exp(np.sign(luck) * (found.served[0] - np.log(factor))) < limit


def test_a_threefold_fall_is_followed(scorer, settled, draw, probes):
    drawn = draw(400_000, replace(TRIPLED, odds=1 / 3))
    Stream.of(scorer, drawn, start=LATER).teach(settled)
    truth = drawn.rate[drawn.features["device"] == "desktop"].mean()
    utility = scorer.columns(probes[0])["utility"].mean() * factors(settled, probes[0])[0]
    assert utility == pytest.approx(truth, rel=0.2)


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_wins_judged_before_a_change_already_point_to_its_size(factor):
    outcome = np.arange(30_000) < 300 * factor
    evidence = outcome_evidence(np.full(30_000, 0.01), outcome, np.zeros(30_000))
    step = evidence.slope.sum() / evidence.information.sum()
    assert np.exp(step) == pytest.approx(factor, rel=0.12)


def test_the_correction_fades_when_the_shift_ends(settled, tripled, calm, probes):
    assert factors(tripled[:100_000].teach(settled), probes[0])[0] > 2
    for _ in range(3):
        calm.teach(settled)
    assert factors(settled, probes[0])[0] < 1.25


@pytest.mark.parametrize("world", ["informed", "first-price", "floors"])
def test_a_price_shift_is_learned_as_one_from_any_censoring(scorer, settled, draw, probes, world):
    stream = Stream.of(scorer, draw(40_000, DEARER, WORLDS[world]), start=LATER)
    stream.teach(settled)
    assert_allclose(factors(settled, probes[0]), [1, 1.6], rtol=0.08)
    assert_allclose(factors(settled, probes[1]), [1, 1], rtol=0.03)


def test_old_wins_are_judged_by_the_prices_of_their_own_time(scorer, calm):
    model, a = OnlineModel(scorer), calm.auctions
    log_price = model.learn_prices(a, calm.won)
    model.learn_prices(replace(a, bid=4 * a.bid, price=4 * a.price, time=a.time + LATER), calm.won)
    calm.teach_outcomes(model, log_price)
    assert_allclose(factors(model, a.ids), [1, 4], rtol=0.05)


def test_bids_under_the_floor_or_unknown_say_nothing_of_prices(settled, settled_state, calm):
    a, lost = calm.auctions, np.zeros_like(calm.won)
    assert np.isnan(settled.learn_prices(replace(a, floor=2 * a.bid), lost)).all()
    assert np.isnan(settled.learn_prices(replace(a, bid=a.bid * np.nan), calm.won)).all()
    assert settled.to_bytes() == settled_state


def test_wins_with_neither_bid_nor_price_are_judged_by_the_plain_model(scorer, calm):
    unknown = np.full(len(calm.won), np.nan)
    bare = replace(calm, auctions=replace(calm.auctions, bid=unknown, price=unknown))
    assert not bare.teach(OnlineModel(scorer)).correction()


def test_absurd_evidence_gives_a_bounded_correction(settled, calm):
    a, won = calm[:3000].auctions, calm.won[:3000]
    settled.learn_outcomes(a, np.ones_like(won))
    settled.learn_prices(replace(a, bid=a.bid * 1e9, price=a.price * 1e9), won)
    assert_allclose(settled.correction().shifts(a.ids).max(axis=0), BOUND)


def test_batches_and_restarts_change_nothing(scorer, tripled, probes):
    # At 10,000 auctions a second, only some are sampled for their prices.
    stream = replace(tripled, auctions=replace(tripled.auctions, time=tripled.auctions.time / 10))
    unbroken, resumed = OnlineModel(scorer), OnlineModel(scorer)
    for batch in stream[:60_000].batches(1777):
        batch.teach(unbroken)
        resumed = OnlineModel.from_bytes(scorer, batch.teach(resumed).to_bytes())
    assert resumed.to_bytes() == unbroken.to_bytes()
    at_once = stream[:60_000].teach(OnlineModel(scorer))
    assert at_once.correction()
    assert_allclose(factors(at_once, probes[0]), factors(unbroken, probes[0]), rtol=1e-6)
    assert at_once.status()["recent"] == pytest.approx(unbroken.status()["recent"])


@pytest.mark.parametrize("name", ["tripled", "dearer"])
def test_two_shards_match_one_learner(scorer, probes, request, name):
    stream = request.getfixturevalue(name)
    shards = [stream[first::2].teach(OnlineModel(scorer)) for first in (0, 1)]
    before = [shard.to_bytes() for shard in shards]
    merged, single = OnlineModel.merged(shards), stream.teach(OnlineModel(scorer))
    assert factors(single, probes[0]).max() > 1.5
    for ids in probes:
        assert_allclose(factors(merged, ids), factors(single, ids), rtol=0.05)
    assert [shard.to_bytes() for shard in shards] == before


@pytest.mark.parametrize("calm_rows", [0, 60_000], ids=["from the start", "after a calm"])
def test_shards_match_one_learner_on_few_outcomes(scorer, calm, tripled, probes, calm_rows):
    single, *shards = (OnlineModel(scorer) for _ in range(4))
    for stream in (calm[:calm_rows], tripled[:70_000]):
        stream.teach(single)
        stream[::2].teach(shards[0])
        stream[1::2].teach(shards[1])
    assert tripled.outcome[:70_000].sum() < 500
    assert factors(single, probes[0])[0] > 2
    for ids in probes:
        assert_allclose(factors(OnlineModel.merged(shards), ids), factors(single, ids), rtol=0.05)


def test_idle_shards_merge_to_no_correction(scorer):
    assert not OnlineModel.merged([OnlineModel(scorer), OnlineModel(scorer)]).correction()


@pytest.mark.parametrize("kept", [1 / 2, 1], ids=["it does worse", "it does as well"])
def test_a_new_creative_in_most_traffic_needs_less_evidence(scorer, settled_state, draw, kept):
    drawn = draw(60_000)
    familiar = Stream.of(scorer, drawn, start=LATER)
    renamed = replace(drawn, features=drawn.features.with_columns(creative=pl.lit("new")))
    strange = Stream.of(scorer, renamed, start=LATER)
    random, served = np.random.default_rng(0), []
    for stream in (familiar, strange):
        chance = kept * expected_outcomes(scorer.market(stream.auctions.ids), stream.auctions)
        stream = replace(stream, outcome=stream.won & (random.random(len(chance)) < chance))
        model, ids = OnlineModel.from_bytes(scorer, settled_state), stream.auctions.ids[:500]
        served.append([factors(part.teach(model), ids)[0] for part in stream.batches(2000)])
    assert_allclose(np.array(served)[:, -1], kept, rtol=0.25)
    if kept < 1:
        late, soon = (np.array(served) < 0.8).argmax(axis=1)
        assert soon < late / 2


def test_foreign_newer_or_damaged_state_is_refused(scorer, other_bundle_path, settled_state):
    with pytest.raises(InputError, match="belongs to model"):
        OnlineModel.from_bytes(Scorer(other_bundle_path), settled_state)
    newer = msgspec.msgpack.encode({"format_version": 99, "model": scorer.version})
    with pytest.raises(InputError, match="format 99"):
        OnlineModel.from_bytes(scorer, newer)
    hollow = msgspec.msgpack.encode({"format_version": 1, "model": scorer.version})
    for damaged in (settled_state[:-100], hollow):
        with pytest.raises(InputError, match="damaged"):
            OnlineModel.from_bytes(scorer, damaged)


def test_it_freezes_while_outcomes_have_stopped_and_then_recovers(settled, tripled, probes):
    before = tripled[:60_000].teach(settled).correction()
    tripled[60_000:120_000].without_outcomes().teach(settled)
    assert settled.status()["state"] == "frozen"
    assert "stopped" in settled.status()["reason"]
    assert settled.correction() == before
    for batch in tripled[120_000:].batches(5000):
        assert factors(batch.teach(settled), probes[0])[0] > 2
        assert factors(settled, probes[1])[0] == 1
    assert settled.status()["state"] == "learning"


def test_late_outcomes_freeze_it_and_undo_the_fall_that_they_caused(settled, calm):
    stream = replace(calm, auctions=replace(calm.auctions, time=calm.auctions.time + LATER))
    late = stream.outcome & (np.arange(len(stream.won)) % 3 > 0)
    assert stream.without_outcomes(late).teach(settled).correction()
    settled.note_late(stream.auctions.time[late].tolist())
    assert settled.status()["state"] == "frozen"
    assert "late" in settled.status()["reason"]
    assert not settled.correction()
    assert calm.teach(settled).status()["state"] == "learning"
    assert not settled.correction()


def test_a_few_late_outcomes_do_not_freeze_it(settled):
    settled.note_late([100.0] * 5)
    assert settled.status()["state"] == "learning"


def test_a_fresh_learner_does_not_blame_the_feed(scorer):
    status = OnlineModel(scorer).status()
    assert status["price_state"] == "off"
    assert "resolved yet" in status["price_reason"]


def test_prices_are_not_corrected_without_evidence_of_losses(scorer, dearer):
    model = OnlineModel(scorer)
    for _ in range(2):
        status = dearer[dearer.won][:3000].teach(model).status()
        assert (status["price_state"], status["largest_price_shift"]) == ("off", 0)
        assert "losses" in status["price_reason"]
        status = dearer[:10_000].teach(model).status()
        assert status["price_state"] == "learning"
        assert status["largest_price_shift"] == pytest.approx(np.log(1.6), abs=0.1)


def test_prices_freeze_when_win_notices_stop(settled, calm):
    settled.learn_prices(calm.auctions, np.zeros_like(calm.won))
    assert settled.status()["price_state"] == "frozen"
    assert not settled.correction()


def test_a_bundle_of_wins_alone_corrects_outcomes_but_not_prices(auctions, draw):
    scorer = Scorer(bidsight.train(auctions.log().head(90_000).filter(won=1).drop("won")))
    model = Stream.of(scorer, draw(100_000, replace(TRIPLED, price=1.2))).teach(OnlineModel(scorer))
    status = model.status()
    assert (status["price_state"], status["largest_price_shift"]) == ("off", 0)
    assert status["corrections"][0]["odds_factor"] == pytest.approx(2.7, rel=0.2)


def test_without_debiasing_it_learns_the_same_shift(bundle_path, calm, tripled, probes):
    model = calm.teach(OnlineModel(Scorer(bundle_path, debias=False)))
    assert not model.correction()
    assert factors(tripled.teach(model), probes[0])[0] == pytest.approx(3, rel=0.2)


def test_a_signal_in_our_own_bids_is_not_drift():
    simulator = Simulator(replace(WORLDS["own-signal"], outcome_rate=0.06), seed=2)
    scorer = Scorer(bidsight.train(simulator.draw(80_000).log()))
    assert scorer.manifest.usual_shift[0] > 0.2
    stream = Stream.of(scorer, simulator.draw(60_000))
    assert_allclose(factors(stream.teach(OnlineModel(scorer)), stream.auctions.ids), 1, atol=0.02)
