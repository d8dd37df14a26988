"""Files as each released format version wrote them, with the scores that they gave then.

The folders are never regenerated: a new format version gets a new one beside them.
"""

import json
from pathlib import Path

import pytest

import bidsight
from bidsight_models.bundle import Bundle
from bidsight_models.online import OnlineModel


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def folder(request):
    return request.param


def test_a_stored_bundle_is_written_again_as_it_was(folder, tmp_path):
    Bundle.read(folder / "bundle").write(tmp_path / "copy")
    assert Bundle.read(tmp_path / "copy") == Bundle.read(folder / "bundle")


def test_a_stored_bundle_and_learner_state_score_as_they_did(folder):
    stored = json.loads((folder / "scores.json").read_text())
    scorer = bidsight.Scorer(folder / "bundle")
    (result,) = scorer.score([stored["request"]])
    for name, value in stored["result"].items():
        within = 0.01 if name in ("best_bid", "expected_surplus") else 1e-3
        assert result[name] == (pytest.approx(value, within) if type(value) is float else value)

    state = (folder / "learner-state.msgpack").read_bytes()
    scorer.correction = OnlineModel.from_bytes(scorer, state).correction()
    (result,) = scorer.score([stored["request"]])
    assert result["utility"] == pytest.approx(stored["corrected_utility"], 1e-3)


def test_learner_state_of_format_1_keeps_its_evidence():
    folder = Path(__file__).parent / "1"
    scorer = bidsight.Scorer(folder / "bundle")
    opened = OnlineModel.from_bytes(scorer, (folder / "learner-state.msgpack").read_bytes())
    model = OnlineModel.from_bytes(scorer, opened.to_bytes())
    status, tablet = model.status(), model.correction().segments
    assert tablet == ((6, 7, 0.9648533151211347, 0.0),)
    assert status["effective_wins"] == pytest.approx(6445.1189)
    assert status["recent"]["outcomes_observed"] == pytest.approx(89.9386)
    # Merging solves again from the evidence alone, and holds a rise back by today's rule.
    solved = OnlineModel.merged([model, OnlineModel(scorer)]).correction()
    assert solved.segments == (pytest.approx((6, 7, 0.82, 0.0), abs=0.02),)
