"""The cohort of whole waves, held to the plain one whose clients each train in a loop."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Experiment
from fedpareto.backends.population_trainer import PopulationTrainer
from fedpareto.core.callback import numbers_in
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import finite_rows
from fedpareto.core.settings.export import changed
from fedpareto.training.answering import ClientWave
from fedpareto.training.client import Client
from fedpareto.training.engine import runtime, trainer
from fedpareto.training.round_store import PersonalModel
from fedpareto.training.simulation import requests
from fedpareto.training.simulation.population import Population
from fedpareto.training.simulation.round_table import MISSING, RoundTable
from tests.problems import clinic, flat, patients, train

DITTO, AUTO = {"strategy": {"name": "ditto"}}, {"personal": {"lambda": "auto"}}
MIXED = {"weights_first": True, "weigh_every": 2, "heads": "own"}


@pytest.fixture
def waves(monkeypatch):
    """The clients of each wave that was trained."""
    seen, fold = [], PopulationTrainer._fold
    monkeypatch.setattr(
        PopulationTrainer,
        "_fold",
        lambda *given, **more: seen.append(len(given[1].clients)) or fold(*given, **more),
    )
    return seen


def clinics(**settings):
    """Sites of three rows to a hundred, which lack a label in whole or in part."""
    sizes = {"a": 110, "b": 70, "c": 9, "d": 4, "e": 40}
    sites = {name: patients(rows, rows) for name, rows in sizes.items()}
    sites["e"] = [row[:3] + row[4:] for row in sites["e"]]
    for row in sites["a"][1:60] + sites["c"][1:3]:
        row[4] = ""
    base = clinic(sites, rounds=3, local={"steps": 3, "batch_size": 8}, data={"min_count": 1})
    return changed(base, **settings)


def models(run):
    trained = {name for line in run.history for name in line.get("lambdas", ())}
    if ClientJob.of(run.experiment).personal and not run.experiment.clients_per_round:
        trained = set(run.experiment.client_names) - run.history[0].get("missed", {}).keys()
    shared = [] if run.experiment.strategy.name == "local" else [run.model]
    return torch.cat(list(map(flat, shared + list(map(run.personal_model, sorted(trained))))))


def assert_equals_the_plain_cohort(experiment, waves):
    fast = train(experiment)
    assert waves
    waves.clear()
    plain = train(changed(experiment, local={"stack": False}))
    assert not waves
    torch.testing.assert_close(models(fast), models(plain), rtol=1e-5, atol=1e-5)
    assert fast.summary["warnings"] == plain.summary["warnings"]
    for ours, theirs in zip(fast.history, plain.history, strict=True):
        assert ours.get("missed") == theirs.get("missed") and ours.get("idle") == theirs.get("idle")
        assert ours["upload_bytes"] == theirs["upload_bytes"]
        skipped = dict.fromkeys(("seconds", "upload_bytes", "global", "personal"))
        ours, theirs = (dict(numbers_in(line | skipped)) for line in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    return fast


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": {"true_stationarity": True, "average": "rows"}, "evaluate_every": 1},
        {"strategy": {"rule": "chebyshev"}, "local": {"weight_decay": 0.1}, "personal": {}},
        {"strategy": {"name": "mgda"}, "model": {"name": "linear"}},
        {"strategy": {"sketch": 64, "heads": "own"}, "attack": {"kind": "noise", "fraction": 0.4}},
        {"strategy": {"aggregator": "k-loss"}, "local": {"optimizer": "adamw", "lr": 0.01}},
        {"strategy": MIXED, "local": {"weight_decay": 0.1}, "clients_per_round": 3},
        {"strategy": MIXED | {"average": "rows", "lr": 0.3, "scale_regression": True}, **AUTO},
        {"strategy": MIXED | {"heads": "weighted"}, "attack": {"fraction": 0.4}},
        {"strategy": MIXED | {"average": "rows"}, "local": {"momentum": 0.5}},
        {"model": {"name": "tabular", "hidden": [9, 7], "dropout": 0.3}, "personal": {}},
        {"strategy": {"name": "fedavg", "average": "rows"}, "local": {"round_rows": 90}},
        {"strategy": {"name": "qffl"}},
        {"strategy": {"name": "fedprox", "mu": 1.0}, **AUTO},
        {"strategy": {"name": "scaffold", "average": "rows"}, "clients_per_round": 3, **AUTO},
        {"strategy": {"name": "local"}},
        {**DITTO, **AUTO, "clients_per_round": 3, "sampling": "size"},
        {"strategy": {"name": "ditto", "aggregator": "clip"}, "attack": {"kind": "replacement"}},
    ],
    ids=str,
)
def test_waves_give_what_clients_give_one_by_one(settings, waves):
    assert_equals_the_plain_cohort(clinics(**settings), waves)


@pytest.mark.parametrize("strategy", [{"name": "fmgda"}, {"name": "fmgda", **MIXED}])
def test_small_waves_stacks_and_pieces_on_two_threads_change_nothing(strategy, waves, monkeypatch):
    monkeypatch.setattr(requests, "WAVE_BYTES", 3000)
    monkeypatch.setattr(trainer, "STACK_BYTES", {"cpu": 1000})
    monkeypatch.setattr(runtime.ModelRuntime, "gradient_rows", lambda *_: 30)
    experiment = clinics(strategy=strategy, local={"weight_decay": 0.1}, rounds=2, **AUTO)
    torch.set_num_threads(2)
    try:
        assert_equals_the_plain_cohort(experiment, waves)
    finally:
        torch.set_num_threads(1)


def own(labels, **settings):
    """Clients with their own datasets and model, and a loss that skips a label which is NaN."""
    torch.manual_seed(0)
    data = {
        f"c{at}": TensorDataset(torch.randn(len(y), 4), torch.tensor(y))
        for at, y in enumerate(labels)
    }

    def known(output, batch):
        errors = (output[:, 0] - batch[1].nan_to_num()).square() * ~batch[1].isnan()
        return errors.sum() / (~batch[1].isnan()).sum()

    objectives = {"a": known, "b": lambda output, _: functional.softplus(output[:, 1]).mean()}
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    local = {"steps": 3, "batch_size": 4}
    base = Experiment(rounds=2, model=model, data=data, objectives=objectives, local=local)
    return changed(base, **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, DITTO | AUTO, {"strategy": {"name": "term"}}, {"strategy": {"name": "scaffold"}, **AUTO}],
    ids=str,
)
def test_own_models_take_waves_too_and_an_odd_client_trains_alone(settings, waves):
    mostly_missing = [1.0] * 2 + [math.nan] * 14
    labels = [[1.0] * 3, [2.0] * 3, [0.5] * 50, [3.0] * 44, [1.0], mostly_missing]
    assert_equals_the_plain_cohort(own(labels, **settings), waves)


@pytest.mark.parametrize("strategy", [{"name": "ditto"}, MIXED], ids=str)
def test_a_client_whose_update_is_not_finite_is_left_out(strategy, waves):
    attack = {"kind": lambda update, rng: update * math.inf, "fraction": 0.2}
    run = assert_equals_the_plain_cohort(clinics(strategy=strategy, attack=attack), waves)
    [why] = run.history[0]["missed"].values()
    assert "not finite" in why and run.history[0]["clients"] == 4


@pytest.mark.parametrize(
    ("dtype", "size", "passes"), [(torch.float32, 3e38, True), (torch.float64, 1e150, False)]
)
def test_a_row_is_judged_by_its_entries_and_not_by_their_sum(dtype, size, passes):
    rows = torch.tensor([[size, -size], [size, size], [1, 2], [math.nan, 0]], dtype=dtype)
    assert finite_rows(rows).tolist() == [passes, passes, True, False]
    assert finite_rows(rows[:1]).tolist() == [passes]


def test_no_client_is_asked_by_itself_in_a_round_of_training(monkeypatch):
    monkeypatch.delattr(ClientWave, "messages")
    monkeypatch.delattr(Client, "probe")
    run = train(clinics(strategy=MIXED | {"rule": "chebyshev"}, **AUTO))
    assert run.summary["status"] == "finished"


def test_a_run_resumes_from_the_plain_cohorts_personal_models(monkeypatch):
    experiment = clinics(**DITTO, **AUTO, rounds=6, clients_per_round=3)
    with monkeypatch.context() as patch:
        patch.setattr(Population, "can_hold", lambda clients: False)
        train(changed(experiment, rounds=3), "run")
    resumed = train(experiment, "run", resume=True)
    torch.testing.assert_close(models(resumed), models(train(experiment)), rtol=0, atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 2), st.sets(st.integers(1, 12), max_size=5)), max_size=12))
def test_personal_models_keep_just_what_a_dict_would(puts):
    table, expected = RoundTable(3), [{}, {}, {}]
    for round, (client, older) in enumerate(puts, 1):
        model = PersonalModel(torch.full((2,), float(round)), torch.zeros(0))
        table.put(client, round, model, list(older))
        expected[client] = {at: at for at in {*expected[client].keys() & older, round}}
    for round in range(1, 13):
        for client, row in enumerate(table.find(np.arange(3), np.full(3, round))):
            found = None if row == MISSING else table.parameters[row, 0]
            assert found == expected[client].get(round)


def test_personal_models_reuse_their_rows():
    table, model = RoundTable(1), PersonalModel(torch.ones(2), torch.zeros(0))
    for round in range(1, 50):
        table.put(0, round, model, [round - 1])
    assert len(table.parameters) == 2 + 2  # beside the global and the initial model
