"""Folders that a release stored still open, and go on to the numbers that it would have reached."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import fedpareto
from fedpareto.commands import app
from tests.compatibility import cases
from tests.compatibility.release import RELEASES
from tests.processes import free_port


@pytest.fixture(params=RELEASES)
def expected(request):
    """Copy a release's folders into the working directory, and return its numbers."""
    shutil.copytree(cases.FIXTURES / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def command(*arguments):
    assert not app(list(arguments), standalone_mode=False)


def leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {at: x for key, own in branches for at, x in leaves(own, f"{path}/{key}").items()}


def assert_holds(found, expected):
    """What was found may have more in it, such as a new column of predictions."""
    found, expected = leaves(found), leaves(expected)
    near = {
        at: pytest.approx(x, rel=1e-5, abs=1e-5) if isinstance(x, float) else x
        for at, x in expected.items()
    }
    assert {at: found.get(at) for at in expected} == near


def assert_reports(folder, word):
    command("report", folder)
    assert word in Path(folder, "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stored_run_opens_predicts_and_reports(name, expected):
    assert_holds(cases.numbers_of_run(name), expected["stored"][name])
    assert_reports(name, "sick")


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stored_run_resumes_to_the_releases_models(name, expected):
    command("run", f"{name}.toml", f"--out={name}", *cases.MORE)
    assert_holds(cases.numbers_of_run(name), expected["resumed"][name])


def test_a_stored_deployment_opens_predicts_and_reports(expected):
    assert_holds(cases.numbers_of_deployment(), expected["stored"]["deployed"])
    assert_reports("deployed", "sick")


def test_a_site_predicts_from_its_stored_state_folder_with_its_personal_model(expected):
    command("predict", "state/north", "new.csv", "--out=out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    columns = expected["stored"]["deployed"]["north"]["predictions"]
    written = {name: [type(own[0])(row[name]) for row in rows] for name, own in columns.items()}
    assert_holds(written, columns)


def test_a_stored_server_and_its_sites_resume_to_the_releases_models(expected, processes):
    address = f"127.0.0.1:{free_port()}"
    server = processes.start(*cases.server(address, *cases.MORE))
    server.says("Listening")
    for process in [*(processes.start(*cases.client(address, n)) for n in cases.SITES), server]:
        process.finish()
    assert_holds(cases.numbers_of_deployment(), expected["resumed"]["deployed"])


@pytest.mark.slow
def test_a_stored_comparison_reports_and_is_extended_by_a_seed(expected):
    assert_holds(cases.numbers_of_comparison(), expected["stored"]["comparison"])
    assert_reports("comparison", "local.lr")
    done = {file: file.read_bytes() for file in Path("comparison").rglob("metrics.jsonl")}
    command(*cases.COMPARE, "--seeds=2")
    assert_holds(cases.numbers_of_comparison(), expected["resumed"]["comparison"])
    assert len(done) == 2 and done == {file: file.read_bytes() for file in done}


def test_a_stored_front_reports_and_is_measured_again_without_training(expected):
    assert_reports("front", "f1")
    done = {file: file.read_bytes() for file in Path("front").rglob("metrics.jsonl")}
    command(*cases.FRONT)
    assert_holds(cases.numbers_of_front(), expected["stored"]["front"])
    assert len(done) == 2 and done == {file: file.read_bytes() for file in done}


def test_a_point_of_a_stored_front_resumes_from_its_own_experiment_file(expected):
    command("run", "front/point-1/experiment.toml", "--out=front/point-1", *cases.MORE)
    state = fedpareto.load("front/point-1").model.state_dict()
    found = {name: tensor.flatten().tolist() for name, tensor in state.items()}
    assert_holds(found, expected["resumed"]["front"])
