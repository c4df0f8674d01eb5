"""Cross-validation: the folds' models, what is scored by which, and the recalibration."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import fedpareto
from fedpareto.core.callback import numbers_in
from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.federation.queries.folds import requests_in
from fedpareto.federation.queries.table import require_implied
from fedpareto.federation.terms import Terms
from fedpareto.server.checkpoint import Checkpoints
from fedpareto.server.folder import RunFolder
from tests.problems import as_file, figure, flat, saved_model, summary_of, train
from tests.sites import SiteGrid, deploy, sites_of
from tests.wards import FEATURES, loaded, trial, ward, wards

JUDGED = {"baselines": ["constant", "alone"], "personal": {"kind": "offsets"}}
JOBS = {
    "offsets": JUDGED,
    "ditto": {"strategy": {"name": "ditto"}, "baselines": ["alone"]},
    "scaffold": {"strategy": {"name": "scaffold"}},
    "sketched": {"strategy": {"sketch": 16}},
    "weights first": {"strategy": {"weights_first": True}},
    "line search": {"strategy": {"name": "mgda"}},
    "sampled": {"clients_per_round": 2},
    "additive": {"model": {"name": "additive"}, "local": {}, "personal": {"kind": "refit"}},
}


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


def last_state(run):
    return Checkpoints(RunFolder(run.path)).load(run.experiment).state


def figures(summary):
    kept = {key: summary.get(key, {}) for key in ("global", "personal", "gains", "recalibration")}
    return {key: value for key, value in numbers_in(kept) if "ratio" not in key}


def test_the_folds_leave_the_final_models_training_as_it_was():
    plain = train(trial(data={"test_fraction": 0.0}), "plain")
    folded = train(trial(data={"folds": 3}), "folded")
    assert last_state(folded).parameters.equal(last_state(plain).parameters)
    assert folded.summary["rounds"] == len(folded.history) == 3
    assert not flat(folded.model).equal(flat(plain.model))  # it is recalibrated


def test_each_row_is_tested_by_a_model_that_never_saw_it():
    """With one site and full batches, a fold's model is plain gradient descent on the others."""
    settings = {"objectives": {"days": "regression"}, "model": {"name": "linear"}, "rounds": 10}
    fedavg = {"strategy": {"name": "fedavg"}, "local": {"steps": 1, "batch_size": 1000}}
    run = train(trial(wards(names="a"), {"folds": 4}, **settings, **fedavg), "run")
    store = loaded(run, "a").train.store
    x = np.column_stack([store.x.numpy(), np.ones(90)])
    y = store.y.numpy()[:, 0]
    predicted = np.zeros(90)
    for fold in range(4):
        held_out = store.folds == fold
        weights = Checkpoints(RunFolder(run.path)).load(run.experiment).setup.initial.parameters
        weights = weights.double().numpy()
        for _ in range(10):
            errors = x[~held_out] @ weights - y[~held_out]
            weights -= 0.1 * 2 * errors @ x[~held_out] / len(errors)
        predicted[held_out] = x[held_out] @ weights
    tested = run.history[-1]["global"]["days"]["test"]
    assert tested["r2"]["pooled"] == pytest.approx(r2_score(y, predicted), abs=1e-5)


def test_a_site_that_is_left_out_has_no_bearing_on_its_model():
    sites = wards()
    ranges = {"age": [30, 90], "glucose": [20, 200], "days": [0, 20]}
    before = last_state(train(trial(sites, {"folds": "sites", "ranges": ranges}), "before"))
    sites["b"] = ward(70, 9)
    after = last_state(train(trial(sites, {"folds": "sites", "ranges": ranges}), "after"))
    pairs = zip(before.folds, after.folds, strict=True)
    assert [one.parameters.equal(other.parameters) for one, other in pairs] == [False, True, False]


def test_a_label_that_one_site_holds_is_not_tested_by_site():
    sites = wards()
    sites |= {name: sites[name].drop(columns="days") for name in "bc"}
    summary = train(trial(sites, {"folds": "sites"}, **JUDGED)).summary
    assert set(summary["global"]["days"]) == {"train"} and set(summary["gains"]) == {"sick"}
    assert any("Only a holds days" in text for text in summary["warnings"])


def test_a_patients_rows_share_a_fold_and_new_rows_move_none():
    def folds(table):
        run = train(trial({"a": table}, {"folds": 5, "group": "patient"}, rounds=1))
        return loaded(run, "a").train.store.folds

    table = ward(120, 0).assign(patient=[f"P{row // 3}" for row in range(120)])
    whole = folds(table)
    assert (whole.reshape(-1, 3) == whole[::3, None]).all() and set(whole) == set(range(5))
    assert (folds(table[:90]) == whole[:90]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "folds"),
    [
        ("offsets", 3),
        *((job, 2) for job in JOBS if job != "offsets"),
        *((job, "sites") for job in JOBS),
    ],
)
def test_sites_with_an_agreement_give_the_simulations_figures_and_both_resume(job, folds):
    experiment = trial(data={"folds": folds}, rounds=4, **JOBS[job])
    whole = train(experiment, "whole")
    assert "test" in whole.summary["global"]["sick"]
    grid = SiteGrid(sites_of(experiment, agreed=as_file(experiment)))
    deployed = deploy(experiment, grid, "deployed")
    torch.testing.assert_close(saved_model("deployed"), saved_model("whole"), atol=1e-3, rtol=0)
    losses = {key: own for key, own in figures(whole.summary).items() if "loss" in key}
    assert {key: figures(deployed)[key] for key in losses} == pytest.approx(losses, abs=1e-3)

    fedpareto.run(experiment, "broken", quiet=True, on_round=lambda line: line["round"] == 2)
    resumed = train(experiment, "broken", resume=True)
    assert saved_model("broken").equal(saved_model("whole"))
    assert figures(resumed.summary) == figures(whole.summary)


def test_a_round_is_one_exchange_and_the_site_holds_the_server_to_the_folds():
    experiment = trial(data={"folds": 3}, **JUDGED)
    deploy(experiment, grid := SiteGrid(sites_of(experiment, agreed=as_file(experiment))))
    asked = {type(request): request for name, request in grid.requests if name == "a"}
    lines = Path("state/a/audit.jsonl").read_text().splitlines()
    assert Counter(json.loads(line)["kind"] for line in lines)["update"] == 3

    terms = Terms(ClientJob.of(experiment), [experiment], "a")
    together, evaluate = asked[messages.TrainFolds], asked[messages.Evaluate]
    lies = [
        together.model_copy(update={"folds": [0, 1, 1, 1]}),
        together.model_copy(update={"steps": 1}),
        together.model_copy(update={"batch_sizes": [0, 0, 0, 10**6]}),
        together.model_copy(update={"parameters": together.parameters[:2]}),
        list(requests_in(together))[1],
        evaluate.model_copy(update={"fold_parameters": evaluate.fold_parameters[:1]}),
        evaluate.model_copy(update={"untrained": ["sick"]}),
    ]
    for lie in lies:
        with pytest.raises(NotAgreed):
            require_implied(lie, terms)


@pytest.mark.slow
def test_recalibration_tames_a_model_that_has_learnt_noise():
    rng = np.random.default_rng(0)

    def noisy(table):
        return table.join(pd.DataFrame(rng.normal(size=(len(table), 25)).round(2)).add_prefix("x"))

    sites = {name: noisy(table) for name, table in wards(100).items()}
    features = [*FEATURES, *(f"x{at}" for at in range(25))]
    settings = {"rounds": 25, "objectives": {"sick": "binary"}, "local": {"lr": 0.5}}
    raw = train(trial(sites, {"features": features, "test_fraction": 0.0}, **settings))
    tamed = train(trial(sites, {"features": features, "folds": 5}, **settings))
    new = noisy(ward(4000, 50))

    def log_loss(run):
        chances = run.predict(new)["probability_sick_yes"]
        return -np.log(np.where(new.sick == "yes", chances, 1 - chances) + 1e-12).mean()

    assert tamed.summary["recalibration"]["sick"]["slope"] < 0.5
    assert log_loss(tamed) < 0.7 < log_loss(raw)
    assert figure(tamed.summary, "sick", "loss", of="pooled") == pytest.approx(
        log_loss(tamed), abs=0.08
    )


def test_a_resume_that_is_cut_short_keeps_the_recalibrated_model(monkeypatch):
    experiment = trial(data={"folds": 2})
    before = train(experiment, "run").summary
    model = saved_model("run")
    monkeypatch.setattr("fedpareto.federation.rounds.Rounds.close", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(experiment, "run", resume=True)
    assert saved_model("run").equal(model) and summary_of("run")["global"] == before["global"]


def test_beside_held_out_rows_the_folds_are_validation():
    summary = train(trial(data={"folds": 3, "test_fraction": 0.3}, **JUDGED)).summary
    assert set(summary["global"]["sick"]) == {"train", "validation", "test"}
    assert 50 < summary["gains"]["days"]["overall"]["rows"] < 110 and "recalibration" in summary


def test_a_label_too_scarce_to_spare_a_fold_trains_in_all_of_them():
    sites = wards()
    sites["c"].loc[5:, "days"] = np.nan
    run = train(trial(sites, {"folds": 3}, **JUDGED))
    scored = json.loads((run.path / "scores.json").read_text())["clients"]["c"]["global"]
    assert run.summary["gains"]["sick"]["sites"]["c"]["rows"] == 85
    assert "test" not in scored.get("days", {}) and "missed" not in str(run.history)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data": {"folds": 1}}, 'from 2 to 50, or "sites"'),
        ({"privacy": {"secure_sum": True}}, "answers each round only once.*data.folds = 0"),
        ({"privacy": {"epsilon": 3.0, "rows": 90}}, "add to the noise.*data.folds = 0"),
        ({"baselines": ["single"]}, "not by folds"),
        ({"data": {"folds": "sites", "files": {"a": "a.csv"}}}, "needs 2 to 50 sites"),
    ],
)
def test_what_cannot_have_folds_is_refused_with_the_reason(settings, words):
    with pytest.raises(UserError, match=words):
        changed(trial(data={"folds": 3}), **settings)
