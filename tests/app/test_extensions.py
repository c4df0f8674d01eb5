"""The user's own callbacks, aggregators, attacks and options."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.training.site import Permissions, Site
from tests.problems import as_file, bowls, figure, flat, position, train

ONE_STEP = {"steps": 1, "lr": 1}
THREE = {"p": ("a", [[1]]), "q": ("a", [[2]] * 2), "r": ("a", [[9]] * 5)}
HALVING = {"local": {"steps": 1, "lr": 0.5}, "rounds": 9}


@pytest.mark.parametrize("answer", [True, np.True_, torch.tensor(True)])
def test_on_round_ends_the_run_with_that_rounds_model_and_figures(answer):
    experiment = bowls({"p": ("a", [[8]])}, **HALVING)
    run = fedpareto.run(experiment, quiet=True, on_round=lambda line: line["round"] == 2 and answer)
    assert (run.summary["status"], run.summary["rounds"], position(run.model)) == (
        "finished",
        2,
        [6],
    )
    assert figure(run.summary, "a", "loss", split="train") == 2 and not run.summary["warnings"]


def test_on_round_sees_each_line_and_cannot_change_it_and_a_stopped_run_resumes():
    experiment, seen = bowls({"p": ("a", [[8]])}, **HALVING), []
    fedpareto.run(experiment, "run", quiet=True, on_round=lambda line: line["round"] == 3)

    def meddle(line):
        seen.append(dict(line, losses=dict(line["losses"])))
        line["losses"].clear()
        return 17  # as `file.write` does

    run = fedpareto.run(experiment, "run", resume=True, quiet=True, on_round=meddle)
    assert seen == run.history[3:] and position(run.model) == [8 - 8 / 2**9]


@pytest.mark.parametrize("name", ["fsmgda", "fedavg"])
@pytest.mark.parametrize(("average", "mean"), [("clients", 4), ("rows", 50 / 8)])
def test_an_own_aggregator_gets_updates_weights_and_options(name, average, mean):
    def scaled_mean(updates, weights, factor):
        return factor * weights @ updates

    strategy = {"aggregator": scaled_mean, "average": average, "options": {"factor": 2}}
    run = train(bowls(THREE, local=ONE_STEP, strategy={"name": name, **strategy}))
    assert position(run.model) == pytest.approx([2 * mean]) and not run.summary["warnings"]


def test_an_own_rule_and_an_own_aggregator_share_the_options():
    strategy = {
        "rule": lambda gram, losses, state, weight: ([weight], state),
        "aggregator": lambda updates, weights, row: updates[row],
        "options": {"weight": 0.5, "row": 2},
    }
    assert position(train(bowls(THREE, local=ONE_STEP, strategy=strategy)).model) == [4.5]
    assert position(
        train(bowls(THREE, local=ONE_STEP, strategy=strategy | {"name": "fedavg"})).model
    ) == [9]
    with pytest.raises(UserError, match="unexpected keyword argument 'rwo'"):
        train(bowls(THREE, strategy=strategy | {"options": {"weight": 1, "row": 0, "rwo": 0}}))


def test_options_without_an_own_function_get_the_warning():
    [warning] = train(bowls(THREE, strategy={"options": {"a": 1}})).summary["warnings"]
    assert warning.startswith("strategy.options has no effect")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"strategy": {"aggregator": lambda updates, weights: updates}}, "strategy.aggregator"),
        ({"strategy": {"aggregator": lambda u, w: u[0], "sketch": 64}}, "needs whole updates"),
        ({"strategy": {"options": {"a": object()}}}, "only numbers, text"),
        ({"strategy": {"aggregator": lambda u, w: u[0] * np.nan}}, "not finite"),
        ({"attack": {"kind": lambda update, rng: None}}, "attack.kind, which.*a NoneType"),
    ],
)
def test_a_mistake_in_an_own_function_is_named(settings, words):
    with pytest.raises(UserError, match=words):
        train(bowls(THREE, **settings))


def test_an_own_attack_changes_the_update_of_a_client_that_trained_on_true_labels():
    settings = {"rounds": 1, "data": {"clients": 2}, "strategy": {"name": "fedavg"}}
    harmless = train(**settings, attack={"kind": lambda update, rng: update})
    assert flat(harmless.model).equal(flat(train(**settings).model))
    attack = {"kind": lambda update, rng: -3 * update.numpy(), "fraction": 0.25}
    clients = dict.fromkeys("pqrs", ("a", [[1]]))
    assert position(train(bowls(clients, local=ONE_STEP, attack=attack)).model) == [0]


def test_an_own_attack_is_imported_only_if_the_operator_allows_it():
    job = ClientJob.of(Experiment(attack={"kind": "os:getcwd"}))
    with pytest.raises(UserError, match="--allow os:getcwd"):
        Site(job, Permissions(allow_attack=True))


@pytest.mark.slow
def test_own_functions_by_path_resume_and_run_over_grpc():
    Path("mine.py").write_text(
        "def jitter(update, rng): return update * rng.uniform()\n"
        "def pick(updates, weights, share): return updates.quantile(share, 0)\n"
    )
    strategy = {"aggregator": "mine:pick", "options": {"share": 0.4}}
    file = as_file(
        Experiment(rounds=3, data={"clients": 2}, strategy=strategy, attack={"kind": "mine:jitter"})
    )
    fedpareto.run(file, "run", quiet=True, on_round=lambda line: True)
    resumed = fedpareto.run(file, "run", backend="grpc", resume=True, quiet=True)
    torch.testing.assert_close(flat(resumed.model), flat(train(file).model), rtol=0, atol=1e-5)
