"""Whole runs on problems with known answers."""

import itertools

import numpy as np
import pytest

from fedpareto import Experiment
from tests.problems import bowls, figure, position, train

ENDS = {"p": ("a", [[0, 0]]), "q": ("b", [[2, 0]])}  # the Pareto set is the line between them


def settle(rounds=200, **strategy):
    settings = {"rounds": rounds, "evaluate_every": rounds, "local": {"steps": 1, "lr": 0.2}}
    run = train(bowls(ENDS, [1.7, 1.0], strategy=strategy, **settings))
    return position(run.model)


def fonseca(rounds=500, **strategy):
    settings = {"rounds": rounds, "evaluate_every": rounds, "strategy": strategy}
    return train(data={"source": "fonseca-fleming"}, **settings)


def loss(run, name):
    return figure(run.summary, name, "loss", split="train")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "x", "within"),
    [
        ({"rule": "linear", "preference": {"a": 3, "b": 1}}, 0.5, 1e-6),
        ({"rule": "linear", "preference": {"a": 3, "b": 1}, "normalize": True}, 0.5, 1e-6),
        ({"rule": "wc-mgda", "preference": {"a": 4, "b": 1}}, 2 / 3, 1e-4),  # 4x² = (2 − x)²
        ({"rule": "chebyshev", "preference": {"a": 4, "b": 1}}, 2 / 3, 0.01),
        ({"rule": "wc-mgda", "ideal": {"a": 1}}, 1.5, 1e-4),  # x²/2 − 1 = (2 − x)²/2
        ({"rule": "global-criterion", "preference": {"a": 8, "b": 1}}, 2 / 3, 1e-4),
        ({"rule": "epsilon-constraint", "limits": {"b": 0.125}}, 1.5, 1e-4),
        ({"rule": "epsilon-constraint", "limits": {"b": 9.0}}, 0, 1e-4),
        ({"rule": "lexicographic", "order": ["b", "a"], "tolerance": 0.02}, 1.8, 1e-3),
        ({"rule": "utility", "utility": lambda f: -f["a"] - 3 * f["b"]}, 1.5, 1e-6),
        ({"rule": "utility", "utility": lambda f: f["a"] + 3 * f["b"]}, 1.5, 1e-6),
        ({"rule": lambda gram, losses, state: ({"a": 0.1, "b": 0.9}, state)}, 1.8, 1e-6),
        ({"name": "mgda", "rule": "linear", "preference": {"a": 3, "b": 1}}, 0.5, 1e-6),
    ],
)
def test_each_rule_ends_where_its_problem_is_solved(strategy, x, within):
    assert settle(**strategy) == pytest.approx([x, 0], abs=within)


@pytest.mark.slow
def test_a_limit_on_the_non_convex_front_is_reached():
    run = fonseca(rule="epsilon-constraint", limits={"f2": 0.5})
    assert loss(run, "f1") == pytest.approx(0.744, abs=0.005)
    assert run.summary["limits"]["f2"]["met"] and not run.summary["warnings"]


def test_a_limit_that_cannot_be_met_is_reported():
    run = fonseca(100, rule="epsilon-constraint", limits={"f2": -0.1})
    assert not run.summary["limits"]["f2"]["met"]
    assert "The limit f2 <= -0.1 is not met" in run.summary["warnings"][-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"source": "fonseca-fleming"}},
        {"data": {"clients": 3, "assignment": "identity"}, "model": {"hidden": [8]}},
        {
            "data": {"clients": 2},
            "model": {"hidden": [8]},
            "strategy": {"heads": "own", "sketch": 64},
        },
    ],
)
def test_mgda_never_raises_an_objective(settings):
    strategy = {"name": "mgda", **settings.get("strategy", {})}
    history = train(**settings | {"rounds": 12, "strategy": strategy}).history
    for before, after in itertools.pairwise(line["losses"] for line in history):
        assert all(after[name] <= before[name] for name in before)
    assert all(history[-1]["losses"][name] < first for name, first in history[0]["losses"].items())


def test_the_line_search_counts_the_weight_decay():
    local = {"weight_decay": 0.5}
    run = train(
        bowls({"p": ("a", [[3]])}, [3.0], rounds=20, local=local, strategy={"name": "mgda"})
    )
    assert position(run.model) == pytest.approx([2], abs=1e-4)


def test_the_line_search_takes_the_largest_step_that_meets_armijo():
    # For f = 5x² from x = 1, the steps 1, 1/2 and 1/4 overshoot, and 1/8 lands at −0.25.
    def steep(output, batch):
        return 5 * output.square().mean()

    run = train(bowls({"p": ("a", [[0]])}, [1.0], steep, strategy={"name": "mgda"}))
    assert run.history[0]["step_size"] == 1 / 8 and position(run.model) == [-0.25]


@pytest.mark.parametrize(("name", "rate"), [("fmgda", 1.0), ("fsmgda", 0.5)])
@pytest.mark.slow
def test_the_true_measure_falls_at_the_corollaries_rates(name, rate):
    rng = np.random.default_rng(0)
    centres = {"p": ("a", 0), "q": ("a", 2), "r": ("b", -3)}
    clients = {}
    for client, (objective, centre) in centres.items():
        noise = rng.normal(size=(40, 3))
        clients[client] = (objective, (noise - noise.mean(0) + [centre, 0, 0]).tolist())
    least = []
    for rounds in (16, 64, 256):
        strategy = {"name": name, "schedule": "corollary", "lr": 0.5, "true_stationarity": True}
        strategy["normalize"] = False
        local = {"steps": 4, "lr": 0.2, "batch_size": 4}
        experiment = bowls(
            clients,
            [0.0, 2.0, 2.0],
            rounds=rounds,
            evaluate_every=1,
            local=local,
            strategy=strategy,
        )
        measures = [line["true_stationarity"] for line in train(experiment).history]
        # The start's squared distance from the Pareto set is 8, and the server's rate is 0.5.
        assert np.mean(measures) <= 8 / 0.5 / rounds**rate
        least.append(min(measures))
    for short, long in itertools.pairwise(least):
        assert long <= max(short / 4**rate, 1e-12)


@pytest.mark.parametrize("rule", ["linear", "chebyshev", "wc-mgda"])
@pytest.mark.slow
def test_with_too_small_a_model_the_preference_moves_the_losses(rule):
    losses = []
    for left in (0.2, 0.5, 0.8):
        strategy = {"rule": rule, "preference": {"left": left, "right": 1 - left}}
        settings = {"data": {"clients": 2}, "model": {"hidden": [4]}, "local": {"steps": 5}}
        run = train(Experiment(rounds=60, evaluate_every=60, strategy=strategy, **settings))
        losses.append([loss(run, "left"), loss(run, "right")])
    left, right = np.diff(losses, axis=0).T
    assert (left < 0).all() and (right > 0).all()
