"""Ranges and categories that the experiment declares."""

import json
from pathlib import Path

import pytest

from fedpareto.core.errors import UserError
from tests.problems import clinic, patients, train
from tests.sites import SiteGrid, deploy, sites_of


def task_of(folder):
    task = json.loads(Path(folder, "task.json").read_text())["task"]
    return {part["name"]: part for part in task["features"] + task["objectives"]}


def test_declared_columns_scale_by_their_range_and_nothing_of_them_is_sent():
    data = {"ranges": {"AGE": [20, 80], "days": [0, 400]}, "categories": {"grade": [7, 3, 6]}}
    experiment = clinic({"a": patients()}, data, model={"name": "tabular"})
    deploy(experiment, SiteGrid(sites_of(experiment)))
    task = task_of("run")
    assert (task["age"]["offset"], task["age"]["scale"]) == (50, 30)
    assert task["age"]["knots"] == pytest.approx([-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1])
    assert (task["days"]["mean"], task["days"]["scale"]) == (200, 200)
    assert task["grade"]["classes"] == ["7", "3", "6"]
    lines = map(json.loads, Path("state/a/audit.jsonl").read_text().splitlines())
    sent = {line["kind"]: line.get("content") for line in lines}
    assert {name for name, told in sent["description"]["columns"].items() if told} == {
        *("dose", "ward", "sick")
    }
    assert list(sent["counts"]["histograms"]) == ["dose"]


def test_a_class_with_four_cases_at_each_site_trains_once_it_is_declared():
    def rare(seed):
        header, *rows = patients(40, seed)
        return [header] + [[*r[:3], "yes" if at < 4 else "no", *r[4:]] for at, r in enumerate(rows)]

    sites, objectives = {f"s{seed}": rare(seed) for seed in range(6)}, {"sick": "binary"}
    with pytest.raises(UserError, match=r"list them in \[data.categories\]"):
        train(clinic(sites, objectives=objectives))
    run = train(clinic(sites, {"categories": {"sick": ["no", "yes"]}}, objectives=objectives))
    assert list(run.summary["global"]["sick"]["train"]) == ["loss", "brier"]  # no count leaves


def test_values_that_a_declaration_misses_get_a_warning():
    data = {"ranges": {"age": [0, 1]}, "categories": {"ward": ["north"], "grade": [3, 6]}}
    assert train(clinic({"a": patients()}, data)).summary["warnings"][:3] == [
        "a: column ward has categories that data.categories does not list; they count as missing.",
        "a: column age has values far outside its range in data.ranges.",
        "a: grade has classes that data.categories does not list; their rows are left out.",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"ranges": {"age": [80, 20]}}, r"\[lowest, highest\]"),
        ({"ranges": {"agee": [20, 80]}}, "Did you mean 'age'"),
        ({"ranges": {"ward": [0, 1]}}, "no feature or label of numbers"),
        ({"categories": {"ward": ["a", "A "]}}, "each value once"),
        ({"categories": {"sick": [0, 1, 2]}}, "needs two classes"),
    ],
)
def test_a_wrong_declaration_is_named(data, message):
    with pytest.raises(UserError, match=message):
        clinic({"a": patients()}, data)
