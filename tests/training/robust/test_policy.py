import numpy as np
import pytest

from bidsight_models.errors import InputError
from bidsight_training.robust.policy import Labelled, choose_policy
from tests.training.robust.worlds import policy_costs, treatments


def choose(log, **features):
    x, treated, cost, propensity = (column.to_numpy() for column in log)
    return choose_policy(Labelled(treated, "01"), cost, propensity, {"x": x, **features}, 0.9)


def test_example_3_4_treats_only_where_the_worst_costs_fall():
    rng = np.random.default_rng(0)
    noise = {"noise": rng.random(20_000), "shade": Labelled(rng.integers(3, size=20_000), "rgb")}
    policy = choose(treatments(rng, 20_000), **noise)
    x, treated, cost, limit = policy_costs(rng, policy, 200_000)
    assert policy.features == ["x"]
    assert treated[x < 0.1].all()
    assert not treated[x > 0.3].any()
    assert -np.quantile(cost, 0.9) > 0.27  # Never treating gives 0.166, and the best mean -0.053.
    assert (cost <= limit).mean() >= 0.9


def test_the_limit_holds_for_the_luckiest_of_ten_equal_decisions():
    rng = np.random.default_rng(1)
    decision = Labelled(np.arange(1000) % 10, "0123456789")
    limits = [
        choose_policy(decision, rng.random(1000), np.full(1000, 0.1), {}, 0.9).kinds[0].limit
        for _ in range(200)
    ]
    assert np.mean(limits) >= 0.9  # Costs are uniform, so a limit is its own coverage.


def test_a_decision_has_no_limit_where_it_was_never_tried():
    rng = np.random.default_rng(2)
    site = np.repeat([0, 1, 2], [2000, 2000, 12])
    bold = (site != 1) & (rng.random(len(site)) < 0.5)
    arguments = (
        Labelled(bold.astype(int), ["safe", "bold"]),
        rng.normal(size=len(site)) - 3 * bold + 9 * (site == 2),
        np.where(site == 1, 1, 0.5),
    )
    kinds = choose_policy(*arguments, {"site": Labelled(site, "abc")}, 0.9).kinds
    assert [kind.decision for kind in kinds] == ["bold", "safe", None]
    assert kinds[1].limits["bold"] is None
    (everything,) = choose_policy(*arguments, {}, 0.9).kinds
    assert everything.limits["bold"] is None


@pytest.mark.parametrize(
    ("rows", "decisions", "propensity", "message"),
    [(20, 2, 0.5, "not enough data"), (500, 2, 1.0, "no overlap"), (500, 1, 0.5, "from 2 to")],
)
def test_refusals(rows, decisions, propensity, message):
    decision = Labelled(np.arange(rows) % decisions, "ab"[:decisions])
    with pytest.raises(InputError, match=message):
        choose_policy(decision, np.arange(rows) / 7, np.full(rows, propensity), {}, 0.9)
