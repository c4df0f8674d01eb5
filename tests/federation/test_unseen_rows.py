"""No figure comes from rows that the model has trained on, and a run may only score a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, recall_score

import fedpareto
from fedpareto.commands.judging import evaluate
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from tests.privacy.jobs import real_sites
from tests.problems import as_file, figure, saved_model, train
from tests.sites import SiteGrid, deploy, sites_of
from tests.wards import loaded, saved, trial, ward, wards

ALONE = {"baselines": ["alone"]}
PRIVATE = {"model": {"name": "additive"}, "local": {}, "rounds": 8}
CATEGORIES = {"categories": {"sex": ["f", "m"], "sick": ["no", "yes"]}}


def rows_tested(summary):
    return summary["gains"]["days"]["overall"]["rows"] if "gains" in summary else 0


def restated(sites, column):
    return {name: own.assign(**{column: own[column] + 0.03}) for name, own in sites.items()}


@pytest.mark.parametrize("change", ["days", "glucose", "seed"])
def test_rows_that_the_first_model_trained_on_are_never_tested(change):
    sites = wards(200, "a")
    first = train(trial(sites), "first")
    unseen = set(loaded(first, "a").test.index)
    more = {"seed": 1} if change == "seed" else {}
    sites = sites if more else restated(sites, change)
    second = train(trial(sites, start_from="first", **ALONE, **more), "second")
    drawn = set(loaded(second, "a").test.index)
    assert 5 < rows_tested(second.summary) == len(drawn & unseen) < len(drawn)
    assert any("start_from has trained on" in text for text in second.summary["warnings"])


def test_new_rows_leave_the_old_test_rows_in_the_test():
    train(trial({"a": ward(200, 0)[:120]}), "first")
    second = train(trial({"a": ward(200, 0)}, start_from="first", **ALONE), "second")
    assert rows_tested(second.summary) == len(loaded(second, "a").test)
    assert "start_from" not in str(second.summary["warnings"])


def test_folds_test_only_the_rows_that_no_run_before_has_had():
    whole = ward(240, 0)
    train(trial({"a": whole[:100]}, {"folds": 3}), "first")
    train(trial({"b": whole[100:160]}, {"folds": 3}, start_from="first"), "second")
    third = train(trial({"c": whole}, {"folds": 3}, start_from="second", **ALONE))
    assert rows_tested(third.summary) == 80


def test_a_real_site_finds_its_earlier_rows_from_a_new_state_folder():
    sites = wards(200, "a")
    first = trial(sites)
    deploy(first, SiteGrid(real_sites(first, "earlier")), "first")
    second = trial(restated(sites, "days"), start_from="first", **ALONE)
    summary = deploy(second, SiteGrid(real_sites(second, "later")), "second")
    assert 10 < rows_tested(summary) < 30


def test_without_its_note_a_site_tests_only_under_the_same_split():
    sites = wards(200, "a")
    train(trial(sites), "first")
    shutil.rmtree("first/clients")
    assert rows_tested(train(trial(sites, start_from="first", **ALONE)).summary) > 40
    summary = train(trial(sites, start_from="first", seed=1, **ALONE)).summary
    assert rows_tested(summary) == 0 and "no note says" in str(summary["warnings"])


def test_a_private_run_moves_no_row_and_so_refuses():
    sites = wards(200)
    settings = PRIVATE | {"privacy": {"epsilon": 8.0, "rows": 200}}
    train(trial(sites, CATEGORIES, **settings), "first")
    with pytest.raises(UserError, match="start_from has trained at a, b"):
        train(trial(sites, CATEGORIES, start_from="first", seed=1, **settings))
    with pytest.raises(UserError, match="start_from has trained on rows"):
        train(trial(restated(sites, "days"), CATEGORIES, start_from="first", **settings))


@pytest.mark.parametrize("folder", ["run", "run/clients/a"])
def test_evaluate_knows_training_rows_however_the_file_is_saved(folder):
    sites = wards()
    train(trial(sites, {"folds": 2}), "run")
    own, new = sites["a"], ward(600, 7)
    shuffled = own.sample(frac=1, random_state=0).drop(columns="days")
    for table in (shuffled, own.assign(age=own.age.round()), pd.concat([own[:30], new[:100]])):
        table.to_parquet("copy.parquet")
        with pytest.raises(UserError, match=r"has trained on.*--force"):
            evaluate(Path(folder), Path("copy.parquet"), Path("out"))
    evaluate(Path(folder), Path(saved(new, "new.csv")), Path("out"))
    assert json.loads(Path("out/evaluation.json").read_text())["rows"] == 600


def test_rows_that_agree_by_chance_are_no_training_rows():
    def coarse(table):
        return table.assign(age=table.age // 20, glucose=table.glucose // 40, days=table.days // 5)

    train(trial({"a": coarse(ward(300, 0))}), "run")
    evaluate(Path("run"), Path(saved(coarse(ward(300, 1)), "new.csv")), Path("out"))
    with pytest.raises(UserError, match="has trained on"):
        evaluate(Path("run"), Path("a.csv"), Path("out"))


def test_no_rounds_score_the_model_on_all_rows_of_other_sites():
    first = train(trial(data={"folds": 2}, rounds=10), "first")
    others = wards(80, "xy", first_seed=10)
    others["y"] = others["y"].drop(columns="days")
    scoring = trial(others, rounds=0, start_from="first", personal={"kind": "offsets"}, **ALONE)
    summary = train(scoring, "scored").summary
    assert saved_model("scored").equal(saved_model("first"))
    assert set(summary["global"]["sick"]) == {"test"} and not summary["personal"]
    rows = pd.concat(others.values())
    said = first.predict(rows)
    assert figure(summary, "sick", "sensitivity", of="pooled") == pytest.approx(
        recall_score(rows.sick == "yes", said["predicted_sick"] == "yes")
    )
    assert figure(summary, "days", "r2") == pytest.approx(
        r2_score(rows.days[:80], said["predicted_days"][:80]), abs=1e-5
    )
    assert rows_tested(summary) == 80 and "only scores" in Path("scored/report.html").read_text()
    with pytest.raises(UserError, match="never overwritten"):
        train(scoring, "scored")
    assert train(scoring, "scored", resume=True).summary["global"] == summary["global"]

    grid = SiteGrid(sites_of(scoring, agreed=as_file(scoring)))
    assert deploy(scoring, grid, "deployed")["global"] == summary["global"]
    kinds = {type(request).__name__ for _, request in grid.requests}
    assert kinds == {"Describe", "Join", "SumResiduals", "Evaluate", "Finish"}


def test_a_site_that_agreed_to_train_is_not_scored_whole():
    train(trial(), "first")
    agreed = as_file(trial(may_vary=["rounds"]))
    scoring = trial(rounds=0, start_from="first")
    with pytest.raises(UserError, match="rounds is 0"):
        deploy(scoring, SiteGrid(sites_of(scoring, agreed=agreed)))


def test_a_private_run_that_only_scores_has_one_release():
    privacy = {"epsilon": 8.0, "rows": 400, "secure_sum": True}
    first = train(trial(wards(400), CATEGORIES, privacy=privacy, **PRIVATE), "first")
    others = wards(400, "xyz", first_seed=10)
    scoring = changed(
        trial(others, CATEGORIES, privacy=privacy, **PRIVATE), rounds=0, start_from="first"
    )
    grid = SiteGrid(real_sites(scoring))
    summary = deploy(scoring, grid, "scored")
    assert [own["name"] for own in summary["privacy"]["releases"]] == ["scores"]
    rows = pd.concat(others.values())
    truth = r2_score(rows.days, first.predict(rows)["predicted_days"])
    assert figure(summary, "days", "r2") == pytest.approx(truth, abs=0.1)
    assert len(json.loads(Path("x-ledger.json").read_text())["charges"]) == 1
    own = json.loads((grid.handlers[2].write_scores().path / "scores.json").read_text())
    assert own["scores"]["global"]["days"]["test"]["rows"] == 400
    assert np.isfinite(fedpareto.load("state/x").predict(rows)["predicted_days"]).all()


@pytest.mark.parametrize("data", [{"folds": 3}, {"test_fraction": 0.3}])
def test_a_run_resumes_with_more_rows_but_not_with_restated_ones(data):
    table = ward(200, 0)
    train(trial({"a": table}, data), "run")
    table = pd.concat([table, ward(30, 1)])
    assert train(trial({"a": table}, data, rounds=4), "run", resume=True).summary["rounds"] == 4
    restated = trial({"a": table.assign(days=table.days.round(1))}, data, rounds=5)
    for _ in range(2):
        with pytest.raises(UserError, match="edited since the run began"):
            train(restated, "run", resume=True)


def test_later_visits_of_trained_patients_are_not_tested(caplog):
    def visits(seed, patients):
        return ward(100, seed).assign(patient=patients)

    data = {"group": "patient", "folds": 3}
    train(trial({"a": visits(0, range(100))}, data), "first")
    later = visits(1, range(60, 160))
    run = train(trial({"a": later}, data, rounds=0, start_from="first"), "run")
    assert any("40 of the 100 rows" in text for text in run.summary["warnings"])
    evaluate(Path("first"), Path(saved(later, "later.csv")), Path("out"))
    assert "In 40 rows, patient" in Path("out/report.html").read_text()


def test_a_scoring_run_names_a_column_in_another_unit():
    train(trial(), "first")
    other = ward(100, 9).assign(glucose=lambda table: table.glucose / 18)
    run = train(trial({"d": other}, rounds=0, start_from="first"))
    assert any("glucose seems to be in another unit" in text for text in run.summary["warnings"])
