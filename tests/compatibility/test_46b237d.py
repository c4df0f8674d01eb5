"""Folders that 46b237d stored still open, and go on to the numbers that it would have reached."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fedpareto
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from tests.compatibility import cases_46b237d as cases
from tests.compatibility.stored import (
    assert_holds,
    assert_reports,
    command,
    trust_the_server,
    unpack,
)
from tests.problems import history_of, summary_of
from tests.processes import free_port


@pytest.fixture
def expected():
    return unpack("46b237d")


def charges(case):
    ledgers = (json.loads(Path(case, f"{name}.json").read_text()) for name in cases.SITES)
    return [[(own["token"], own["epsilon"]) for own in ledger["charges"]] for ledger in ledgers]


def deploy(case, processes):
    command(*cases.provision())
    address = f"127.0.0.1:{free_port()}"
    server = processes.start(*cases.server(case, address, "--resume"))
    server.says("Listening")
    sites = [processes.start(*cases.client(case, address, name)) for name in cases.SITES]
    for process in (*sites, server):
        process.finish()


@pytest.mark.parametrize("case", cases.RUNS)
def test_a_stored_run_opens_predicts_and_reports(case, expected):
    assert_holds(cases.numbers_of(case), expected["stored"][case])
    assert_reports(case, "days")


@pytest.mark.parametrize("case", [case for case in cases.RUNS if "simulated" not in case])
def test_a_stored_run_resumes_from_its_users_file_to_the_releases_model(case, expected):
    more = [] if case.endswith("-stopped") else ["--set=rounds=5"]
    if "drafted" in case:
        more = ["--set=rounds=3", "--set=model.hidden=[3]", *more]
    command("run", cases.file_of(case), f"--out={case}", "--resume", *more)
    assert_holds(cases.numbers_of(case), expected["resumed"][case])


@pytest.mark.usefixtures("expected")
def test_a_site_still_knows_the_data_that_its_stored_run_began_on():
    rows = pd.read_csv("north.csv")
    rows.assign(age=12 * rows["age"]).to_csv("north.csv", index=False)
    with pytest.raises(UserError, match="changed since the run began: age"):
        fedpareto.run("survival.toml", "survival-stopped", resume=True, quiet=True)


@pytest.mark.parametrize("case", ["survival-stopped", "drafted-stopped"])
@pytest.mark.usefixtures("expected")
def test_unchanged_data_is_not_taken_for_changed(case):
    note = Path(case, "clients/north/data.json")
    before = json.loads(note.read_text())["digest"]
    more = ["--set=rounds=3", "--set=model.hidden=[3]"] if "drafted" in case else []
    command("run", cases.file_of(case), f"--out={case}", "--resume", *more)
    assert json.loads(note.read_text())["digest"] == before


def test_a_simulation_whose_noise_came_from_the_seed_resumes_and_still_says_so(expected):
    command("run", "simulated.toml", "--out=simulated-stopped", "--resume")
    summary = summary_of("simulated-stopped")
    assert (summary["status"], summary["rounds"]) == ("finished", 3)
    assert summary["privacy"]["noise_from_seed"]


def test_a_stored_private_run_opens_at_the_server_and_at_each_site(expected, capsys):
    assert_holds(cases.numbers_of_deployment("private"), expected["stored"]["private"])
    assert_reports("private/run", "ε = 3")
    sent = len(Path("private/north/audit.jsonl").read_text().splitlines()) - 1
    assert_reports("private/north", f"{sent} messages left this site")
    command("runs", "private/north")
    assert "finished" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("case", ["private-stopped", "private"])
def test_a_private_run_resumes_with_no_round_lost_and_no_new_charge(case, expected, processes):
    before, audited = charges(case), Path(case, "north/audit.jsonl").read_bytes()
    deploy(case, processes)
    assert_holds(cases.numbers_of_deployment(case), expected["resumed"][case])
    assert not any("void" in line for line in history_of(f"{case}/run"))
    assert summary_of(f"{case}/run")["global"]
    assert charges(case) == before and list(map(len, before)) == [1, 1, 1]
    assert Path(case, "north/audit.jsonl").read_bytes().startswith(audited)


@pytest.mark.slow
def test_a_masked_run_resumes_with_the_split_that_it_began_with(expected, processes):
    trust_the_server("masked.toml")
    deploy("masked-stopped", processes)
    found = cases.numbers_of_deployment("masked-stopped")
    assert_holds(found, expected["resumed"]["masked-stopped"])


@pytest.mark.slow
def test_a_stored_study_is_extended_with_the_settings_that_it_began_with(expected):
    assert_holds(cases.numbers_of_study(), expected["stored"]["study"])
    assert_reports("study", "local.lr")
    command(*cases.COMPARE, "--seeds=2")
    assert_holds(cases.numbers_of_study(), expected["resumed"]["study"])
    splits = {fedpareto.load(run).experiment.data.split for run in Path("study").glob("runs/*/*")}
    assert splits == {"random"}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["a1e2a81", "46b237d"], indirect=True)
def test_a_releases_credentials_are_read_and_added_to(release):
    release.cli(*cases.provision())
    command("provision", "--out=keys", "--client=east", "--remove=west")
    assert Credentials.read(Path("keys/server"), "server").revoked()[1] == {"west"}
    north, east = (Credentials.read(Path("keys/clients", n), "client") for n in ("north", "east"))
    assert north.authority == east.authority
