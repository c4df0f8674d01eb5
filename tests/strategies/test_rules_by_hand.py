"""Single steps of the steering rules. A run's resting point hides how it got there."""

import math

import numpy as np
import pytest

from tests.problems import bowls, position, train
from tests.strategies.test_rules import weigh

GRAM = [[1, 0.5], [0.5, 2]]
APART = {"p": ("a", [[1, 0]]), "q": ("b", [[0, 2]])}
"""From the origin, the losses are ½ and 2, and the Gram matrix is diag(1, 4)."""


@pytest.mark.parametrize(
    ("loss", "before", "after"),
    [
        (2, None, 1.8),  # m = 10 (1 − 0.2 (½ + 2m))
        (2, 1, 3.5),  # m = 1 + 10 (1 − 0.1 (½ + 2m)), since the weights were halved
        (0.5, 1, 0),
        (1e6, 1, 1000),
    ],
)
def test_a_multiplier_grows_by_the_excess_that_the_step_will_leave(loss, before, after):
    state = {"multipliers": {"b": before}} if before else {}
    losses, limits = {"a": 7.0, "b": loss}, {"limits": {"b": 1.0}}
    weights = weigh("epsilon-constraint", GRAM, losses, limits, step=0.2, state=state)
    assert weights == pytest.approx([1 / (1 + after), after / (1 + after)])


def test_a_limit_is_kept_by_a_step_of_k_times_the_rate():
    # The mean gradients have the Gram matrix ¾² diag(1, 4), and ηK = 0.4: m = 10 (1 − 0.9m).
    strategy = {"rule": "epsilon-constraint", "limits": {"b": 1.0}, "lr": 0.2}
    run = train(bowls(APART, local={"steps": 2, "lr": 0.5}, strategy=strategy))
    assert run.summary["weights"] == pytest.approx({"a": 0.5, "b": 0.5})


@pytest.mark.parametrize(
    ("loss", "limit", "met"), [(2, 1.99, True), (2, 1.97, False), (5e-5, 0, True), (2e-4, 0, False)]
)
def test_a_limit_counts_as_met_within_one_percent(loss, limit, met):
    clients = {**APART, "q": ("b", [[0, math.sqrt(2 * loss)]])}
    strategy = {"rule": "epsilon-constraint", "limits": {"b": limit}, "lr": 1e-12}
    report = train(bowls(clients, strategy=strategy)).summary["limits"]
    assert report == {"b": {"limit": limit, "loss": pytest.approx(loss), "met": met}}


def test_each_stage_gets_an_equal_share_of_the_rounds():
    strategy = {"rule": "lexicographic", "order": ["b"], "tolerance": 9.0}
    history = train(bowls(APART, rounds=6, local={"steps": 1}, strategy=strategy)).history
    assert [line["weights"]["a"] for line in history] == [0, 0, 0, 1, 1, 1]


def test_a_loss_below_its_ideal_gets_no_weight():
    losses = {"a": 1.0, "b": 3.0}
    for p in (1, 2):
        weights = weigh("global-criterion", GRAM, losses, {"p": p, "ideal": {"a": 2}})
        assert weights.tolist() == [0, 1]
    assert weigh("global-criterion", GRAM, losses, {"ideal": {"a": 2, "b": 3}}).tolist() == [0, 0]


def test_chebyshev_takes_the_softmax_of_the_losses_that_its_step_will_leave():
    # r = ½, so a step s leaves ½ f − ½ s α, and the temperature is 0.01. For α = (¼, ¾), the
    # logits must differ by ln 3: 100 (0.05 − s / 4) = ln 3.
    step = 4 * (0.05 - math.log(3) / 100)
    weights = weigh("chebyshev", np.eye(2), {"a": 0.9, "b": 1.0}, {}, step=step)
    assert weights == pytest.approx([1 / 4, 3 / 4])


def test_wc_mgda_holds_back_where_a_long_step_would_overshoot_the_balance():
    # A step of 1 with the weights (0.45, 0.55) leaves both losses at 0.55.
    weights = weigh("wc-mgda", np.eye(2), {"a": 1.0, "b": 1.1}, {}, step=1)
    assert weights == pytest.approx([0.45, 0.55])


@pytest.mark.parametrize("rule", ["chebyshev", "wc-mgda"])
@pytest.mark.parametrize(("wish", "expected"), [(0, [1, 0]), (0.001, [0, 0.1])])
def test_a_tiny_preference_takes_a_short_step_and_none_takes_no_part(rule, wish, expected):
    strategy = {"preference": {"a": 1 - wish, "b": wish}, "ideal": {"a": 2}}
    weights = weigh(rule, np.eye(2), {"a": 1.0, "b": 3.0}, strategy, step=1e-4)
    assert weights == pytest.approx(expected, abs=1e-6)


def test_a_utility_keeps_the_sign_of_its_first_slope():
    # The cost (f − 1)² falls with f at first. One step takes f from 2 to ½, where it must rise.
    strategy = {"rule": "utility", "utility": lambda f: (f["a"] - 1) ** 2, "lr": 0.25}
    run = train(bowls({"p": ("a", [[2]])}, rounds=2, local={"steps": 1}, strategy=strategy))
    assert [line["weights"]["a"] for line in run.history] == pytest.approx([2, -1])


def test_a_normalised_round_mixes_updates_of_the_median_length():
    run = train(bowls(APART, local={"steps": 1, "lr": 1}, strategy={"normalize": True}))
    assert position(run.model) == pytest.approx([1.5 / 2, 1.5 / 2])


def test_a_normalised_round_leaves_a_zero_update_out_of_the_step_and_the_measure():
    clients = {**APART, "r": ("c", [[0, 0]])}
    run = train(bowls(clients, local={"steps": 1}, strategy={"normalize": True}))
    assert run.summary["weights"] == pytest.approx({"a": 0.5, "b": 0.5, "c": 0})
    assert run.summary["stationarity"] == pytest.approx(0.8**2 * 1 + 0.2**2 * 4)
