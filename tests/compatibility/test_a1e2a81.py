"""Folders that a1e2a81 stored still open, and go on to the numbers that it would have reached."""

import csv
from pathlib import Path

import pytest

import fedpareto
from tests.compatibility import cases_a1e2a81 as cases
from tests.compatibility.stored import (
    assert_holds,
    assert_reports,
    command,
    trust_the_server,
    unpack,
)
from tests.processes import free_port


@pytest.fixture
def expected():
    return unpack("a1e2a81")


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
    trust_the_server(file := Path("deployed.toml"))
    file.write_text(file.read_text().replace("rounds = 3", "rounds = 5"))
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
