"""The drafted recipe for tables, from the files to figures that can be trusted."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

import fedpareto
from fedpareto import Experiment
from fedpareto.backends.inspection import inspect
from fedpareto.commands.preparing import init
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed, warnings_for
from fedpareto.data.sources import Access, open_source
from fedpareto.strategies import FSMGDA
from fedpareto.training.engine.trainer import Trainer
from tests.memory_grid import MemoryGrid
from tests.problems import EXAMPLES, bowls, clinic, figure, flat, patients, train, write_rows


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


def site(count, seed, shift=0.0):
    """`bend` is no straight function of x, `rare` is mostly no, and `noise` has no cause."""
    rng = np.random.default_rng(seed)
    x, other = rng.uniform(-2, 2, (2, count))
    columns = {
        "x": x.round(3),
        "other": np.where(rng.random(count) < 0.2, "", other.round(2).astype(str)),
        "flag": rng.integers(2, size=count),
        "bend": (abs(x) + shift + 0.2 * rng.normal(size=count)).round(3),
        "rare": np.where(x + rng.logistic(size=count) > 2.8, "yes", "no"),
        "noise": rng.choice(["no", "yes"], count),
    }
    return [list(columns), *(list(map(str, row)) for row in zip(*columns.values(), strict=True))]


def drafted(sites, labels=("bend", "rare", "noise"), **changes):
    files = [Path(write_rows(f"{name}.csv", rows)) for name, rows in sites.items()]
    init("table", files, labels, private=False)
    return Experiment("experiment.toml", **changes)


@pytest.fixture
def small():
    sites = {"a": site(80, 0), "b": site(150, 1, 1.0), "c": site(30, 2)}
    return drafted(sites, rounds=6, evaluate_every=2, local={"round_rows": 90})


def opened(experiment, name):
    return open_source(ClientJob.of(experiment), Access.granted_by(experiment)).site(name)


def models(run):
    return torch.cat([flat(run.model), *(flat(run.personal_model(name)) for name in "abc")])


def test_the_draft_is_held_against_a_site_that_can_bend_and_warns_of_noise():
    sites = {"a": site(300, 0), "b": site(300, 1, 1.0)}
    experiment = drafted(sites, rounds=80, data={"folds": 0, "test_fraction": 0.3})
    assert experiment.strategy.weight_decay == pytest.approx(20 / (600 * 3), rel=0.01)
    run = train(experiment)
    summary, test = run.summary, opened(experiment, "b").test
    assert warnings_for(experiment) == []
    assert summary["gains"]["bend"]["sites"]["b"]["alone"] > 0.8  # a line would get 0
    assert figure(summary, "bend", "r2", "personal") > 0.7 > 0.4 > figure(summary, "bend", "r2")
    assert figure(summary["baselines"], "rare", "auc", "constant", of="pooled") == 0.5
    assert figure(
        summary["baselines"], "bend", "r2", "constant", "train", "pooled"
    ) == pytest.approx(0)
    [useless] = [text for text in summary["warnings"] if "no better than a constant" in text]
    assert "constant for noise, as far" in useless and "never predicts" not in str(
        summary["warnings"]
    )

    table, answers = np.array(site(300, 1, 1.0)[1:])[test], run.predict("b.csv", "b")
    gains = {name: found["sites"]["b"]["shared"] for name, found in summary["gains"].items()}
    bend, rare = table[:, 3].astype(float), table[:, 4]
    assert gains["bend"] == pytest.approx(r2_score(bend, answers["predicted_bend"][test]), abs=1e-5)
    assert gains["rare"] == pytest.approx(
        roc_auc_score(rare, answers["probability_rare_yes"][test])
    )
    scored = json.loads((run.path / "scores.json").read_text())["clients"]["b"]["personal"]["rare"]
    balanced = balanced_accuracy_score(rare, answers["predicted_rare"][test])
    assert scored["test"]["balanced_accuracy"] == pytest.approx(balanced) and balanced > 0.6


def test_the_inputs_are_a_cut_score_a_flag_and_ramps(small):
    x, other, flag = (task := inspect(small).task).features
    assert [(f.flag, f.ramps) for f in (x, other, flag)] == [(False, 6), (True, 6), (False, 0)]
    run = train(small)
    far = [
        ["x", "other", "flag"],
        ["1e3", "", "1"],
        ["1e9", "", "1"],
        ["1e9", str(other.fill), "1"],
    ]
    first, second, filled = run.predict(write_rows("far.csv", far))["predicted_bend"]
    assert first == pytest.approx(second) != filled and task.input_shape == (7 + 8 + 1,)


def test_a_binary_head_starts_at_the_pooled_log_odds(small):
    run = train(changed(small, rounds=1, data={"folds": 0}, strategy={"lr": 1e-30}))
    yes = sum(Path(f"{name}.csv").read_text().count(",yes,") for name in "abc")
    assert run.model.heads[1].bias.sigmoid().item() == pytest.approx(yes / 260, abs=0.003)


def test_a_rounds_rows_are_shared_by_size_but_never_fewer_than_the_batch_size(small, monkeypatch):
    sizes, run = {}, Trainer.run

    def spy(self, lanes):
        sizes.update({lane.client: lane.batches.shape[1] for lane in lanes})
        return run(self, lanes)

    monkeypatch.setattr(Trainer, "run", spy)
    train(changed(small, rounds=1, data={"folds": 0}, local={"stack": False}))
    assert sizes == {"a": round(90 * 80 / 260), "b": round(90 * 150 / 260), "c": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"strategy": {"name": "fmgda"}, "personal": {"kind": "ditto"}}]
)
def test_dropout_has_its_effect_and_is_the_same_stacked_or_looped(small, more):
    plain = changed(changed(small, rounds=2, strategy={"optimizer": "sgd", "lr": 0.5}), **more)
    stacked = models(train(plain))
    looped = models(train(changed(plain, local={"stack": False})))
    torch.testing.assert_close(stacked, looped, rtol=0, atol=1e-6)
    assert (stacked - models(train(changed(plain, model={"dropout": 0.0})))).abs().max() > 1e-3


def test_dropout_keeps_its_share_of_the_units_afresh_in_each_round():
    def unchanged(rounds):
        rows = [["age", "dose", "ward", "days"], ["1", "2", "x", "5"]]
        model = {"name": "mlp", "hidden": [4000], "dropout": 0.25}
        data = {"test_fraction": 0.0, "min_count": 1, "standardize": False}
        base = clinic(
            {"a": rows}, data, rounds=rounds, model=model, objectives={"days": "regression"}
        )
        start, end = (
            train(changed(base, local={"steps": 1}, strategy={"lr": lr})).model
            for lr in (1e-30, 1e-4)
        )
        alive = start.trunk(torch.tensor([[1.0, 2, 1]]))[0] > 0.1
        return (start.heads[0].weight == end.heads[0].weight)[0, alive].float().mean().item()

    assert [unchanged(1), unchanged(2)] == pytest.approx([0.25, 0.25**2], abs=0.03)


@pytest.mark.slow
def test_the_recipe_resumes_to_the_same_bits_and_runs_in_flowers_loop(small, tmp_path):
    unbroken = train(small)
    fedpareto.run(small, "run", quiet=True, on_round=lambda line: line["round"] == 3)
    resumed = train(small, "run", resume=True)
    assert models(resumed).equal(models(unbroken))
    assert resumed.summary["gains"] == unbroken.summary["gains"]
    FSMGDA(small).start(MemoryGrid(small, tmp_path / "sites"), ArrayRecord(), 6)
    at_site, expected = fedpareto.load("sites/b").predict("a.csv"), unbroken.predict("a.csv", "b")
    for name, values in expected.items():
        assert at_site[name] == pytest.approx(values, abs=1e-5)


@pytest.mark.slow
def test_a_real_consortium_reaches_its_pooled_model_and_is_the_same_over_grpc(data_file, cli):
    folder = data_file("consortia/buildings")
    meta = json.loads((folder / "meta.json").read_text())
    init("table", sorted((folder / "sites").glob("*.csv")), list(meta["labels"]), private=False)
    cli("run", "experiment.toml", "--out=run", "--backend=grpc")
    theirs, ours = fedpareto.load("run"), train(Experiment("experiment.toml"))
    torch.testing.assert_close(flat(theirs.model), flat(ours.model), rtol=0, atol=1e-5)
    for label in meta["labels"]:
        assert figure(theirs.summary, label, "r2", "personal", of="pooled") > 0.95
        assert theirs.summary["gains"][label]["overall"]["low"] > 0


def test_a_numeric_threshold_decides_the_prediction_and_the_metrics():
    objectives = {"sick": {"kind": "binary", "threshold": 0.45}}
    run = train(clinic({"a": patients()}, {"test_fraction": 0.0}, objectives=objectives))
    answers, truth = run.predict("site-0.csv"), np.array([row[3] for row in patients()[1:]])
    assert ((answers["probability_sick_yes"] > 0.45) == (answers["predicted_sick"] == "yes")).all()
    assert (abs(answers["probability_sick_yes"] - 0.475) < 0.025).any()
    assert figure(run.summary, "sick", split="train") == np.mean(answers["predicted_sick"] == truth)


@pytest.mark.parametrize("personal", [{"lambda": "auto"}, {"kind": "offsets"}])
def test_the_global_model_answers_for_a_label_that_a_site_lacks(personal):
    files = {"a": [row[:4] for row in patients()], "b": [[*r[:3], r[5]] for r in patients(seed=1)]}
    objectives = {"sick": "binary", "days": "regression"}
    run = train(clinic(files, objectives=objectives, personal=personal), "run")
    shared = run.predict("site-0.csv")["predicted_days"]
    for answers in (
        run.predict("site-0.csv", "a"),
        fedpareto.load("run/clients/a").predict("site-0.csv"),
    ):
        assert (answers["predicted_days"] == shared).all()


@settings(max_examples=15)
@given(seed=st.integers(0, 999), extra=st.integers(1, 30))
def test_no_row_changes_sides_when_rows_are_added_or_reordered(seed, extra):
    header, *rows = patients(200 + extra, seed)
    data = {"split": "stable", "validation_fraction": 0.2}

    def sides(rows):
        table = opened(clinic({"a": [header, *rows]}, data, seed=seed), "a")
        return [
            {tuple(rows[at]) for at in side} for side in (table.train, table.validation, table.test)
        ]

    before, after = sides(rows[:200]), sides(rows[::-1])
    assert all(old <= new for old, new in zip(before, after, strict=True))
    assert list(map(len, before)) == pytest.approx([100, 40, 60], abs=28)


@pytest.mark.parametrize("split", ["stable", "random"])
def test_equal_rows_are_split_too_and_validation_moves_no_test_row(split):
    rows = [patients()[0], *patients(2)[1:] * 500]
    plain = opened(clinic({"a": rows}, {"split": split}), "a")
    more = opened(clinic({"a": rows}, {"split": split, "validation_fraction": 0.1}), "a")
    assert plain.test.tolist() == more.test.tolist()
    assert [len(more.test), len(more.validation)] == pytest.approx([300, 100], rel=0.2)


def overshooting(**more):
    """x goes 4, 6, 7, 7.5, ... toward its training rows, past the validation rows at 6."""
    sets = [torch.utils.data.TensorDataset(torch.tensor([[c]]).double()) for c in (8.0, 6.0, 7.5)]
    base = bowls({"p": ("a", [[0]])}, rounds=12, evaluate_every=1, local={"steps": 1, "lr": 0.5})
    return changed(base, data={"factory": lambda name: sets}, personal={"lambda": 0}, **more)


@pytest.mark.parametrize("pause", [None, 1, 3])
def test_the_best_round_is_kept_with_its_figures_and_personal_models(pause):
    experiment = overshooting(keep="best", patience=3)
    if pause:
        fedpareto.run(experiment, "run", quiet=True, on_round=lambda line: line["round"] == pause)
    run = train(experiment, "run", resume=bool(pause))
    assert (run.summary["rounds"], run.summary["kept_round"], run.summary["warnings"]) == (5, 2, [])
    assert run.model.x.item() == run.personal_model("p").x.item() == 6
    assert figure(run.summary, "a", "loss") == 1.5**2 / 2
    assert figure(run.history[-1], "a", "loss", "personal", "train") == 0.25**2 / 2
    assert train(experiment, "run", resume=True).summary["rounds"] == 5


def test_a_rising_test_loss_and_an_unfinished_run_are_told_with_their_mend():
    [warning] = train(overshooting()).summary["warnings"]
    assert "test loss is rising for a (since round 4)" in warning and 'keep = "best"' in warning
    slow = clinic({"a": patients(200)}, rounds=20, evaluate_every=5, local={"lr": 0.01})
    warnings = " ".join(train(slow).summary["warnings"])
    assert "still improving at the end, for sick" in warnings and "Raise rounds" in warnings


@pytest.mark.parametrize(("row", "warns"), [(7.9882, False), (7.986, True)])
def test_a_loss_that_still_improves_may_end_a_little_above_its_lowest(row, warns):
    """In rounds 8 to 10, x is 7.9688, 7.9844 and 7.9922, so the loss rises 9% or 14-fold."""
    sets = [torch.utils.data.TensorDataset(torch.tensor([[c]], dtype=float)) for c in (8.0, row)]
    run = train(changed(overshooting(), rounds=10, data={"factory": lambda name: sets}))
    assert figure(run.history[-1], "a", "loss") > 1.03 * figure(run.history[-2], "a", "loss")
    assert ("test loss is rising" in " ".join(run.summary["warnings"])) == warns


def test_a_model_that_flags_nobody_is_told():
    objectives = {"rare": "binary"}
    data = {"features": ["flag"], "categorical": []}
    run = train(clinic({"a": site(300, 0)}, data, objectives=objectives, rounds=20))
    assert figure(run.summary, "rare") > 0.85
    assert "never predicts the class 'yes' for rare. Give" in " ".join(run.summary["warnings"])
    assert "no better than a constant for rare" in " ".join(run.summary["warnings"])


@pytest.mark.slow
def test_the_hospitals_overfitting_and_their_silent_class_are_flagged(data_file):
    data_file("heart-disease")
    experiment = Experiment(EXAMPLES / "hospitals.toml")
    warnings = " ".join(train(changed(experiment, data={"split": "random"})).summary["warnings"])
    assert "test loss is rising for ca" in warnings and "class '6' for thal" in warnings
    # Under the stable split, every site has too few test rows of that class to count it.
    summary = train(experiment, "stable").summary
    assert "to count some classes of thal" in " ".join(summary["warnings"])
    assert "balanced_accuracy" not in summary["global"]["thal"]["test"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": {"name": "tabular"}}, "needs a table"),
        ({"keep": "best"}, "Set data.validation_fraction"),
        ({"personal": {"kind": "offsets"}, "model": {"factory": "a:b"}}, "built-in model"),
        ({"baselines": ["alone"], "data": {"source": "celeba"}}, "source celeba lacks"),
        ({"objectives": {"y": {"kind": "regression", "threshold": 0.2}}}, "only a binary"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(changes, words):
    with pytest.raises(UserError, match=words):
        Experiment(**changes)


def test_a_run_whose_best_round_is_its_last_is_told_to_go_on():
    sites, data = {"a": patients(200)}, {"validation_fraction": 0.2}
    slow = clinic(sites, data, rounds=20, evaluate_every=5, local={"lr": 0.01}, keep="best")
    summary = train(slow).summary
    assert summary["kept_round"] == 20
    assert "still improving at the end, for sick" in " ".join(summary["warnings"])


def with_identifier(name, count):
    header, *rows = site(60, 0)
    return [[*header, name], *([*row, f"p{at % count}"] for at, row in enumerate(rows))]


@pytest.mark.parametrize(
    ("name", "count", "warned"),
    [("Patient ID", 20, True), ("Patient ID", 60, False), ("Ward ID", 3, False)],
)
def test_a_draft_groups_the_rows_of_one_patient(name, count, warned, caplog):
    assert drafted({"a": with_identifier(name, count)}).data.group == (name if warned else None)
    assert ("data.group" in caplog.text) is warned


def test_a_draft_from_too_few_patients_names_that_cause(caplog):
    caplog.set_level("INFO")
    with pytest.raises(UserError, match="no column in common"):
        drafted({"a": with_identifier("Patient ID", 3)})
    assert "'Patient ID' names fewer than 5 people" in caplog.text


def test_a_loss_that_rises_on_training_rows_too_is_not_called_overfitting():
    """Each step multiplies x's distance from all rows by -1.1."""
    sets = [torch.utils.data.TensorDataset(torch.tensor([[8.0]]).double())] * 2
    base = bowls({"p": ("a", [[0]])}, rounds=12, evaluate_every=1, local={"steps": 1, "lr": 2.1})
    summary = train(changed(base, data={"factory": lambda name: sets})).summary
    [warning] = [text for text in summary["warnings"] if "test loss is rising" in text]
    assert "(since round 1), and so is the training loss" in warning and "heart" not in warning
