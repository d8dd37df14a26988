from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bidsight
from bidsight_models.frames import encode_frame
from bidsight_models.graph import OUTPUTS


@pytest.fixture(scope="module")
def scorer(bundle_path):
    return bidsight.Scorer(bundle_path)


def column(results, name):
    return np.array([result[name] for result in results])


def numbers(result):
    return {name: value for name, value in result.items() if isinstance(value, float)}


def test_bare_onnx_runtime_gives_the_scores(scorer, bundle_path, auctions, sample_requests):
    session = onnxruntime.InferenceSession(bundle_path / "model.onnx")
    assert {output.name for output in session.get_outputs()} == set(OUTPUTS)
    names = ["utility", "weight_negative", "weight_positive", "price_mean", "price_std"]
    outputs = session.run(names, {"ids": encode_frame(scorer.encoder, auctions.features.head(64))})
    results = scorer.score(sample_requests)
    for name, output in zip(names, outputs, strict=True):
        assert output[:, 0] == pytest.approx(column(results, name), rel=1e-6)


def test_a_row_scores_the_same_alone_and_among_rows_with_other_terms(scorer, sample_requests):
    terms = [{}, {"bid": 1.5}, {"value": 0.2}, {"floor": 2.0, "value": 0.4, "auction": "first"}]
    requests = [request | terms[index % 4] for index, request in enumerate(sample_requests)]
    for request, together in zip(requests, scorer.score(requests), strict=True):
        assert numbers(*scorer.score([request])) == pytest.approx(numbers(together), rel=1e-4)
        assert (together["win_probability"] is None) == ("bid" not in request)
        assert (together["best_bid"] is None) == ("value" not in request)


def test_threads_that_share_a_scorer_get_their_own_results(scorer, sample_requests):
    requests = [[request | {"value": 0.1}] for request in sample_requests[:100]] * 5
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scorer.score, requests)) == list(map(scorer.score, requests))


def test_the_weights_turn_the_plain_rate_into_the_utility(scorer, sample_requests):
    results = scorer.score(sample_requests)
    positive = column(results, "utility_won") * column(results, "weight_positive")
    negative = (1 - column(results, "utility_won")) * column(results, "weight_negative")
    assert positive / (positive + negative) == pytest.approx(column(results, "utility"), rel=1e-4)


def test_the_weights_average_one_on_the_training_wins(scorer, auctions):
    assert scorer.score(auctions.log())["weight"].mean() == pytest.approx(1, abs=0.01)


def test_a_bid_that_always_wins_has_the_utility(scorer, sample_requests):
    results = scorer.score([request | {"bid": 1e9} for request in sample_requests])
    assert column(results, "win_probability") == pytest.approx(1)
    assert column(results, "utility_at_bid") == pytest.approx(column(results, "utility"), rel=2e-3)


@pytest.mark.parametrize(("end", "share"), [("price_low", 0.05), ("price_high", 0.95)])
def test_the_interval_agrees_with_the_win_probability(scorer, sample_requests, end, share):
    bids = column(scorer.score(sample_requests), end)
    requests = [request | {"bid": bid} for request, bid in zip(sample_requests, bids, strict=True)]
    assert column(scorer.score(requests), "win_probability") == pytest.approx(share, abs=1e-3)


def test_a_floor_lifts_the_price_and_leaves_the_utility(scorer, sample_requests):
    free, slight, high = scorer.score([sample_requests[0] | {"floor": f} for f in (0, 1e-9, 500)])
    assert numbers(slight) == pytest.approx(numbers(free), rel=1e-3)
    assert high["utility"] == pytest.approx(free["utility"])
    assert [high[name] for name in ("price_low", "price_mean")] == pytest.approx([500, 500])


def test_a_huge_value_bids_no_higher_than_the_evidence(scorer, auctions, sample_requests):
    assert column(scorer.score(sample_requests, value=1e9), "best_bid").max() <= auctions.bid.max()
    capped = scorer.score([request | {"max_bid": 0.7} for request in sample_requests], value=1e9)
    assert column(capped, "best_bid").max() <= 0.7


def test_unknown_features_are_counted_and_score_like_usual_traffic(scorer, auctions):
    known = auctions.features.row(0, named=True)
    rows = [known, known | {"publisher": "new", "hour": None}, {}]
    results = scorer.score([{"features": row} for row in rows])
    assert column(results, "unknown_features").tolist() == [0, 2, len(known)]
    assert results[2]["utility"] == pytest.approx(auctions.rate.mean(), rel=0.35)


def test_without_debiasing_the_plain_model_answers(bundle_path, sample_requests):
    request = sample_requests[0] | {"bid": 1.0}
    (result,) = bidsight.Scorer(bundle_path, debias=False).score([request])
    assert result["utility"] == result["utility_won"] == pytest.approx(result["utility_at_bid"])
    assert (result["weight_negative"], result["weight_positive"]) == (1, 1)
    assert result["debiased"] is False


amounts = st.none() | st.floats(0, 1e12)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(number=st.floats(allow_nan=False, allow_infinity=False), terms=st.tuples(*[amounts] * 4))
def test_any_valid_request_gets_finite_and_ordered_scores(scorer, number, terms):
    request = dict(zip(("bid", "value", "floor", "max_bid"), terms, strict=True))
    (result,) = scorer.score([request | {"features": {"viewability": number}}])
    assert np.isfinite([value for value in result.values() if value is not None]).all()
    assert 0 < result["utility"] < 1
    assert result["price_low"] <= result["price_high"]
    if result["best_bid"]:
        assert (request["floor"] or 0) <= result["best_bid"] <= (request["max_bid"] or np.inf)
        assert result["expected_surplus"] > 0
