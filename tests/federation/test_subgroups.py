"""A run's results by subgroup."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from fedpareto.commands.judging import evaluate
from fedpareto.report import write_report
from tests.problems import as_file, train
from tests.sites import SiteGrid, deploy, sites_of
from tests.wards import loaded, saved, trial, ward, wards


def test_each_groups_figures_are_those_of_its_rows_at_all_sites():
    train(trial(rounds=10), "first")
    sites = wards(200, "xyz", first_seed=5)
    sites["y"]["sex"] = sites["y"].sex.str.upper()
    experiment = trial(sites, rounds=0, start_from="first", subgroups=["sex", "age"])
    run = train(experiment, "run")
    rows = pd.concat(sites.values(), ignore_index=True)
    rows["said"] = run.predict(rows)["predicted_days"]
    by_sex, by_age = (run.summary["subgroups"][column]["days"] for column in ("sex", "age"))
    for sex, own in rows.groupby(rows.sex.str.lower()):
        assert by_sex[sex]["rows"] == len(own)
        assert by_sex[sex]["r2"] == pytest.approx(r2_score(own.days, own.said), abs=1e-5)
    assert [own["rows"] for own in by_age.values()] == pytest.approx([150] * 4, abs=20)
    youngest = rows[rows.age <= float(next(iter(by_age)).removeprefix("up to "))]
    assert next(iter(by_age.values()))["r2"] == pytest.approx(
        r2_score(youngest.days, youngest.said), abs=1e-5
    )
    assert "Results by age" in Path("run/report.html").read_text()
    deployed = deploy(
        experiment, SiteGrid(sites_of(experiment, agreed=as_file(experiment))), "real"
    )
    assert deployed["subgroups"] == run.summary["subgroups"]


def test_a_small_group_stays_at_its_site_and_its_column_moves_no_row():
    table = ward(300, 0).assign(origin=["rare"] * 3 + ["north"] * 100 + ["south"] * 197)
    experiment = trial({"a": table}, {"folds": 3}, subgroups=["origin", "lacking"])
    [site] = sites_of(experiment, agreed=as_file(experiment))
    summary = deploy(experiment, SiteGrid([site]))
    assert list(summary["subgroups"]["origin"]["days"]) == ["south"]  # north would give it away
    assert "rare" not in Path("state/a/audit.jsonl").read_text()
    assert any("no results by lacking" in text for text in summary["warnings"])
    assert "rare" in write_report(site.write_scores().path).read_text()
    grouped, plain = train(experiment), train(trial({"a": table}, {"folds": 3}))
    assert np.array_equal(*(loaded(run, "a").train.store.folds for run in (grouped, plain)))


def test_a_private_run_has_its_subgroups_only_in_the_sites_reports():
    data = {"categories": {"sex": ["f", "m"], "sick": ["no", "yes"]}}
    run = train(trial(data=data, subgroups=["sex"], privacy={"secure_sum": True}), "run")
    assert (
        "subgroups" not in run.summary
        and "stay at the sites" in Path("run/report.html").read_text()
    )
    assert "Results by sex" in write_report(Path("run/clients/a")).read_text()


def test_evaluate_takes_several_columns():
    train(trial(), "run")
    evaluate(Path("run"), Path(saved(ward(400, 9), "new.csv")), Path("out"), by=["sex", "age"])
    groups = json.loads(Path("out/evaluation.json").read_text())["objectives"]["days"]["groups"]
    assert [name.split(":")[0] for name in groups] == ["sex"] * 2 + ["age"] * 4


def test_no_subgroup_names_a_patient_or_differs_from_another_by_one():
    table = ward(320, 0).assign(patient_id=[f"PT{row // 8}" for row in range(320)])
    table["gender"] = ["x", *table.sex[1:]]
    table["unit"] = ["z" * 600] + ["north"] * 119 + ["south"] * 200
    columns = ["sex", "gender", "patient_id", "unit"]
    found = train(trial({"a": table}, {"folds": 3}, subgroups=columns, rounds=1)).summary
    told = {column: list(own["days"]) for column, own in found["subgroups"].items()}
    assert told["sex"] == ["f", "m"] and told["unit"] == ["south"]
    assert table.sex[0] not in told.get("gender", []) and "patient_id" not in told


def test_the_rows_that_a_scoring_run_leaves_out_are_never_a_few():
    first = ward(2000, 0)
    train(trial({"a": first}, {"folds": 3}, rounds=1), "first")
    again = pd.concat([first[:2], ward(59, 1)])
    run = train(trial({"a": again}, rounds=0, start_from="first"), "run")
    assert (
        json.loads((run.path / "scores.json").read_text())["curves"]["global"]["days"]["rows"] == 56
    )
