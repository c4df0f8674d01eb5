"""Momentum, clipping and AdamW, together with Ditto, stacks, mixtures and resuming."""

import pytest

from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from tests.problems import bowls, clinic, patients, position, train
from tests.training.test_training import assert_stack_equals_loop, models

LOCALS = [
    {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip": 0.3},
    {"momentum": 0.9, "weight_decay": 0.1, "clip": 0.3},
]


def two_sites(local, **settings):
    files = {"a": patients(40), "b": patients(30, 1)}
    return changed(clinic(files, personal={}, **settings), local=local)


@pytest.mark.parametrize("local", LOCALS)
@pytest.mark.parametrize("name", ["fsmgda", "ditto"])
def test_a_stack_takes_the_loops_steps(local, name, stacks):
    assert_stack_equals_loop(two_sites(local, strategy={"name": name}), stacks)


def test_a_resumed_run_takes_the_same_steps():
    experiment = two_sites(LOCALS[0])
    train(changed(experiment, rounds=1), "run")
    assert models(train(experiment, "run", resume=True)).equal(models(train(experiment)))


def test_dittos_pull_is_part_of_the_gradient_that_momentum_keeps():
    # From v = w = 0 toward 4, with steps of ¼: g = −4 and v = 1. Then g = (1 − 4) + 2 (1 − 0) = −1,
    # and the velocity is ½ (−4) − 1 = −3. The global model has no pull, and its velocity is −5.
    local, personal = {"steps": 2, "lr": 0.25, "momentum": 0.5}, {"lambda": 2.0}
    run = train(
        bowls({"p": ("a", [[4.0]])}, local=local, strategy={"name": "ditto"}, personal=personal)
    )
    assert position(run.personal_model("p")) == pytest.approx([1 + 3 / 4])
    assert position(run.model) == pytest.approx([1 + 5 / 4])


def test_true_stationarity_is_of_the_gradient_whatever_the_optimiser():
    local = {"steps": 1, "lr": 1.0, "optimizer": "adamw", "clip": 0.1}
    run = train(bowls({"p": ("a", [[4.0]])}, local=local, strategy={"true_stationarity": True}))
    assert position(run.model) == pytest.approx([1])
    assert run.history[-1]["true_stationarity"] == pytest.approx(3**2)


def test_an_optimizer_that_is_none_is_named():
    with pytest.raises(UserError, match=r"local\.optimizer must return a torch Optimizer"):
        train(bowls({"p": ("a", [[4.0]])}, local={"optimizer": lambda parameters, lr: lr}))
