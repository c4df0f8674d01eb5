"""Clients as objectives, and the baseline of a model for each objective."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from fedpareto import Experiment
from fedpareto.client.agreement import differences
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from tests.privacy.jobs import last, private, real_sites, recorded
from tests.problems import (
    Point,
    bowls,
    clinic,
    figure,
    half_square,
    patients,
    position,
    saved_model,
    summary_of,
    train,
)
from tests.sites import ask

CENTRES = {"p": [0.0], "q": [1.0], "r": [10.0]}


def per_client(**settings):
    data = {name: TensorDataset(torch.tensor([row]).double()) for name, row in CENTRES.items()}
    return Experiment(
        model=Point([3.0]),
        data=data | {"assignment": "per-client"},
        objectives={"fit": half_square},
        **{"rounds": 1, "local": {"steps": 1}} | settings,
    )


def loss(summary, name):
    return figure(summary, name, "loss", split="train")


@pytest.mark.parametrize("stack", [True, False])
def test_each_client_is_an_objective_with_its_own_weight_and_figures(stack):
    strategy = {"rule": "linear", "preference": {"p": 1, "q": 0, "r": 3}}
    run = train(per_client(strategy=strategy, local={"steps": 1, "lr": 1, "stack": stack}), "run")
    assert position(run.model) == pytest.approx([7.5])
    assert run.history[0]["losses"] == {"p": 4.5, "q": 2, "r": 24.5}
    assert run.summary["weights"] == {"p": 0.25, "q": 0, "r": 0.75}
    found = {name: loss(run.summary, name) for name in run.summary["global"]}
    assert found == pytest.approx({name: (7.5 - c) ** 2 / 2 for name, [c] in CENTRES.items()})


def test_chebyshev_ends_midway_between_the_farthest_clients():
    run = train(per_client(rounds=150, strategy={"rule": "chebyshev"}))
    assert position(run.model) == pytest.approx([5], abs=0.01)


def test_a_round_that_lacks_a_client_cannot_look_stationary():
    [line] = train(per_client(clients_per_round=2)).history
    assert len(line["weights"]) == 2 and "stationarity" not in line


def test_a_table_keeps_its_label_for_predictions_and_for_the_verdict():
    files = {"a": patients(80), "b": patients(80, 1)}
    settings = {"objectives": {"sick": "binary"}, "baselines": ["constant", "alone", "single"]}
    run = train(clinic(files, {"assignment": "per-client"}, **settings), "run")
    assert set(run.summary["global"]) == set(run.summary["baselines"]["single"]) == {"a", "b"}
    assert "predicted_sick" in run.predict("site-0.csv")
    assert "Was it worth it?" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"privacy": {"secure_sum": True}}, "secure_sum"),
        ({"privacy": {"epsilon": 1, "rows": 9}}, "epsilon"),
        ({"strategy": {"weights_first": True}}, "weights_first"),
        ({"strategy": {"aggregator": "median"}}, "median"),
        ({"strategy": {"name": "mgda"}}, "line search"),
        ({"strategy": {"rule": "linear", "preference": {"fit": 1}}}, "'fit'"),
    ],
)
def test_what_cannot_go_with_it_is_refused(settings, named):
    with pytest.raises(UserError, match=named):
        train(per_client(**settings))


def test_it_needs_one_objective():
    with pytest.raises(UserError, match="left, right"):
        train(data={"assignment": "per-client", "clients": 2})


TWO = {"p": ("a", [[2, 0]]), "q": ("b", [[0, 4]])}


@pytest.mark.parametrize("strategy", [{"rule": "linear"}, {"name": "fedavg"}])
def test_single_models_and_delta_m_worked_by_hand(strategy):
    # Alone, two steps of ½ leave a quarter of the way. Together they end at (0.75, 1.5).
    settings = {"rounds": 2, "local": {"steps": 1, "lr": 0.5}, "strategy": strategy}
    summary = train(bowls(TWO, baselines=["single"], **settings), "run").summary
    alone = {s: figure(summary["baselines"], s, "loss", "single", "train") for s in "ab"}
    assert alone == pytest.approx({"a": 0.5**2 / 2, "b": 1 / 2})
    together = {"a": (1.25**2 + 1.5**2) / 2, "b": (0.75**2 + 2.5**2) / 2}
    expected = sum(100 * (together[s] / alone[s] - 1) for s in "ab") / 2
    assert summary["delta_m"] == pytest.approx(expected)
    assert f"{expected:+.1f}" in Path("run/report.html").read_text("utf-8")


def test_a_single_model_is_that_of_a_run_with_no_weight_on_the_others():
    settings = {"rounds": 3, "data": {"clients": 2}, "model": {"hidden": [8]}}
    summary = train(**settings, baselines=["single"]).summary
    aimed = {"rule": "linear", "preference": {"left": 0, "right": 1}}
    expected = figure(train(**settings, strategy=aimed).summary, "right", "loss")
    assert figure(summary["baselines"], "right", "loss", "single") == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("strategy", [{"scale_regression": True}, {"heads": "own", "lr": 0.3}])
def test_with_one_objective_the_single_model_is_the_runs(strategy):
    files = {"a": patients(), "b": patients(60, 1)}
    settings = {"objectives": {"days": "regression"}, "baselines": ["single"], "rounds": 4}
    summary = train(clinic(files, strategy=strategy, **settings)).summary
    assert summary["delta_m"] == pytest.approx(0, abs=1e-3)


def test_single_models_go_on_with_the_run_and_a_damaged_one_is_named():
    whole = bowls(TWO, rounds=4, baselines=["single"], strategy={"optimizer": "adam"})
    train(changed(whole, rounds=2), "run")
    assert (
        train(whole, "run", resume=True).summary["baselines"] == train(whole).summary["baselines"]
    )
    Path("run/checkpoint/single-1.safetensors").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"single-1\.safetensors"):
        train(changed(whole, rounds=5), "run", resume=True)


def test_real_sites_train_the_single_models_only_if_they_have_agreed():
    experiment = private(None, baselines=["constant", "single"], personal={})
    sites, passed = recorded(experiment, real_sites(experiment))
    simulated = train(experiment, "simulated").summary
    assert summary_of("run")["delta_m"] == pytest.approx(simulated["delta_m"], abs=1e-3)
    assert set(summary_of("run")["baselines"]) == {"constant", "single"}
    torch.testing.assert_close(saved_model("run"), saved_model("simulated"))

    asked = [last(passed, kind, only="sick") for kind in (messages.Train, messages.Evaluate)]
    for request in asked:
        assert "does not hold" in ask(sites["a"], request.model_copy(update={"only": "other"}))
    plain = changed(experiment, baselines=[])
    sites, passed = recorded(plain, real_sites(plain, "other-state"), out="other")
    for request in asked:
        mine = request.model_copy(update={"run": last(passed, messages.Join).run})
        assert "only" in ask(sites["a"], mine)


def test_leave_to_vary_the_baselines_is_no_leave_to_train_more():
    agreed = Experiment(may_vary=["baselines"])
    assert not differences(ClientJob.of(Experiment(baselines=["alone"])), agreed)
    assert differences(ClientJob.of(Experiment(baselines=["single"])), agreed)


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy": {"secure_sum": True}},
        {"privacy": {"epsilon": 1, "rows": 9}},
        {"strategy": {"name": "mgda"}},
        {"strategy": {"name": "local"}},
    ],
)
def test_some_runs_have_no_single_models(settings):
    with pytest.raises(UserError, match="single"):
        Experiment(baselines=["single"], **settings)
