"""Survival objectives, from a draft to predictions."""

import json
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedpareto
from fedpareto.commands import judging, preparing
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.objectives import follow_up
from fedpareto.strategies.registry import STRATEGIES
from tests.objectives.cohorts import OBJECTIVE, cohort, harrell, study, write_cohort
from tests.privacy.jobs import recorded
from tests.problems import EXAMPLES, figure, flat, saved_model, summary_of, train, write_rows

RANGES = {"a": [-3, 3], "b": [-3, 3], "c": [-3, 3], "days": [0, 300]}
NOISY = {"epsilon": 8.0, "rate": 0.25, "rows": 300}


def concordance_of(run, name="death"):
    _, risks, times, events = cohort(2000, 9)
    predicted = fedpareto.load(run).predict(write_cohort("new", 2000, 9))[f"predicted_{name}"]
    return harrell(predicted, times, events), harrell(risks, times, events)


def drafted(*, words=("0", "1"), rows=200, event="died", **options):
    """Draft from the descriptions of three sites."""
    files = []
    for seed, name in enumerate("nsw"):
        file = Path(write_cohort(name, rows, seed, words, event))
        preparing.describe(file, Path(f"{name}.json"))
        files.append(file if rows < 10 else Path(f"{name}.json"))  # only a file shows its times
    options.setdefault("survival", [f"days:{event}"])
    options.setdefault("private", False)
    preparing.init("table", files, **options)
    return tomllib.loads(Path("experiment.toml").read_text("utf-8"))


@pytest.mark.slow
def test_untuned_it_nearly_has_the_true_risk_and_the_true_chances():
    drafted(rows=1000)
    objectives = {"died": OBJECTIVE | {"times": [30, 100]}}
    summary = train(fedpareto.Experiment("experiment.toml", objectives=objectives), "run").summary
    found, true = concordance_of("run", "died")
    assert found > true - 0.01
    predicted, ratios = fedpareto.load("run").predict("new.csv"), np.exp(cohort(2000, 9)[1])
    for time in (30, 100):
        assert abs(predicted[f"survival_died_{time}"] - np.exp(-ratios * time / 100)).mean() < 0.04
    alone, constant = (
        figure(summary["baselines"], "died", "concordance", model, of="pooled")
        for model in ("alone", "constant")
    )
    assert (alone, constant) == (pytest.approx(true, abs=0.03), pytest.approx(0.5))


@pytest.mark.slow
def test_the_example_matches_a_pooled_cox_model(data_file):
    folder = data_file("survival")
    files = {file.stem: str(file) for file in folder.glob("site-*.csv")}
    train(fedpareto.Experiment(EXAMPLES / "survival.toml", data={"files": files}), "run")
    test = pd.read_csv(folder / "test.csv")
    risks = fedpareto.load("run").predict(test)["predicted_died"]
    assert harrell(risks, test["days"].to_numpy(), test["died"].to_numpy() == 1) > 0.675 - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_learns_the_risk(name):
    objectives = {"death": OBJECTIVE, "died": "binary"}
    settings = {"strategy": {"name": name}, "local": {"steps": 2, "lr": 0.5}}
    summary = train(study(rounds=12, objectives=objectives, **settings)).summary
    model = "global" if summary["global"] else "personal"
    assert figure(summary, "death", "concordance", model, "train", "pooled") > 0.65


def test_a_secure_sum_changes_neither_the_model_nor_the_scores():
    plain = train(study({"min_count": 1}))
    masked = train(study({"min_count": 1}, privacy={"secure_sum": True}))
    assert flat(masked.model) == pytest.approx(flat(plain.model), abs=1e-5)
    first, second = (
        figure(r.summary, "death", "concordance", of="pooled") for r in (plain, masked)
    )
    assert first == pytest.approx(second, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_with_differential_privacy_the_intervals_are_declared(masked):
    privacy = NOISY | {"secure_sum": masked, "noise_from_seed": True}
    experiment = study({"ranges": RANGES}, 400, rounds=15, local={"lr": 0.3}, privacy=privacy)
    summary = train(experiment, "run").summary
    [spec] = json.loads(Path("run/task.json").read_text())["task"]["objectives"]
    assert spec["edges"] == pytest.approx([300 * (at / 8) ** 2 for at in range(9)], rel=0.07)
    found, true = concordance_of("run")
    assert found > true - 0.03
    assert figure(summary, "death", "concordance", of="pooled") == pytest.approx(true, abs=0.07)
    with pytest.raises(UserError, match=r"Give days a plausible"):
        study({"ranges": {key: RANGES[key] for key in "abc"}}, privacy=privacy)


def test_real_sites_train_the_same_model_and_merge_rare_risks():
    experiment = study(baselines=["constant", "alone"], personal={"kind": "offsets"})
    _, passed = recorded(experiment)
    train(experiment, "memory")
    assert saved_model("run") == pytest.approx(saved_model("memory"), abs=1e-6)
    assert summary_of("run")["gains"]["death"]["metric"] == "concordance"
    sent = [
        follow_up.dense(score.follow_up).sum((1, 2))
        for _, _, reply in passed
        if isinstance(reply, messages.Evaluation)
        for by_objective in reply.scores.values()
        for score in by_objective["death"].values()
    ]
    assert min(rows[rows > 0].min() for rows in sent) == 5


@pytest.mark.drawn
def test_evaluate_export_and_the_reports_agree_with_predict():
    train(study(objectives={"death": OBJECTIVE | {"times": [0.5, 900]}}), "run")
    x, _, times, events = cohort(300, 9)
    predicted = fedpareto.load("run").predict(write_cohort("new", 300, 9))
    assert list(predicted) == ["predicted_death", "survival_death_0.5", "survival_death_900"]
    judging.evaluate(Path("run"), Path("new.csv"), Path("scores"))
    found = json.loads(Path("scores/scores.json").read_text())["death"]["concordance"]
    assert found["value"] == pytest.approx(harrell(predicted["predicted_death"], times, events))
    assert found["low"] < found["value"] < found["high"] < found["low"] + 0.12
    for folder in ("run", "scores"):
        assert "Survival by risk group" in Path(folder, "report.html").read_text("utf-8")
    judging.export(Path("run"), Path("model.onnx"))
    inputs = dict(zip("abc", x.T.astype(np.float32).copy(), strict=True))
    exported = onnxruntime.InferenceSession("model.onnx").run(list(predicted), inputs)
    assert np.array(exported) == pytest.approx(np.array(list(predicted.values())), abs=1e-5)


def test_any_spelling_of_the_events_trains_the_same_model():
    expected = flat(train(study({"split": "random"})).model)
    for words, categories in ((("Alive", "DEAD"), {}), (("1", "0"), {"died": [1, 0]})):
        experiment = study({"split": "random", "categories": categories}, words=words)
        assert flat(train(experiment).model).equal(expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [("-1,1", "line 122, column 'days': a time cannot"), ("5,2", "'2' could mean an event or")],
)
def test_an_unclear_outcome_is_refused(row, cause):
    experiment = study()
    Path("n.csv").write_text(Path("n.csv").read_text() + f"0,0,0,{row}\n")
    with pytest.raises(UserError, match=cause):
        train(experiment)


@pytest.mark.parametrize(
    ("objective", "data", "cause"),
    [
        ({"kind": "survival"}, {}, "it needs event"),
        ({"kind": "binary", "event": "died"}, {}, "only a survival objective"),
        (OBJECTIVE | {"event": "a"}, {}, "also in data.features"),
        (OBJECTIVE | {"event": "days"}, {}, "another than event"),
        (OBJECTIVE | {"event": "dead"}, {}, "both columns 'days' and 'dead'"),
        (OBJECTIVE, {"categories": {"died": [0, 1, 2]}}, "must list two values"),
        (OBJECTIVE, {"ranges": {"days": [-5, 9]}}, "range of times"),
        (OBJECTIVE, {"min_count": 75}, r"\[shortest, longest\] in \[data.ranges\]"),
    ],
)
def test_wrong_settings_name_their_cause(objective, data, cause):
    with pytest.raises(UserError, match=cause):
        train(study(data, objectives={"death": objective}))


def test_a_run_goes_on_only_with_the_same_intervals():
    train(study(), "first")
    assert train(study(start_from="first")).summary["status"] == "finished"
    with pytest.raises(UserError, match="range and times for death"):
        train(study({"ranges": {"days": [0, 50]}}, start_from="first"))


def test_a_site_without_events_still_counts():
    experiment = study(baselines=["constant", "alone"], personal={"kind": "offsets"})
    write_cohort("n", 120, 0, ("0", "0"))
    write_rows("w.csv", [line.split(",")[:4] for line in Path("w.csv").read_text().split()])
    summary = train(experiment, "run").summary
    clients = json.loads(Path("run/task.json").read_text())["clients"]
    assert [name for name, client in clients.items() if client["labelled"]] == ["n", "s"]
    assert list(summary["gains"]["death"]["sites"]) == ["s"]


@pytest.mark.parametrize(
    ("words", "event", "declared"),
    [
        (("no", "yes"), "died", None),
        (("1", "2"), "status", {"status": ["1", "2"]}),
        (("living", "dead"), "status", {"status": ["living", "dead"]}),
        (("1", "0"), "censored", {"censored": ["1", "0"]}),
    ],
)
def test_a_draft_declares_events_that_do_not_speak_for_themselves(words, event, declared):
    draft = drafted(words=words, event=event)
    assert draft["objectives"] == {event: OBJECTIVE | {"event": event}}
    assert draft["data"]["features"] == ["a", "b", "c"]
    assert draft["data"].get("categories") == declared


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"private": True}, {"rows": 9}, {"label": ["died"]}])
def test_drafts_run_as_they_are(options):
    [*_, name] = drafted(**options)["objectives"]
    summary = train(fedpareto.Experiment("experiment.toml", rounds=1)).summary
    assert (summary["status"], name in summary["global"]) == ("finished", True)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [("days", "two columns"), ("died:days", "more than two values"), ("day:died", "mean 'days'")],
)
def test_a_draft_refuses_other_columns(pair, cause):
    with pytest.raises(UserError, match=cause):
        drafted(survival=[pair])
