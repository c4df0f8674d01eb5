"""Real servers that ask for too much, and real sites that stay up."""

import json
import signal
from pathlib import Path

import pytest

import fedpareto
from fedpareto.core.settings.export import changed
from tests.deployment import Deployment
from tests.problems import as_file, clinic, flat, patients, summary_of, train

pytestmark = pytest.mark.slow

GREEDY = {
    "data.test_fraction=0.295": "data.test_fraction is 0.295 in place of 0.3",
    "data.features=['age','dose','ward','surname','hiv']": "features is longer by surname, hiv",
    "objectives.surname=multiclass": "objectives.surname.kind is 'multiclass' in place of unset",
    "data.min_count=1": "data.min_count is 1 in place of 5",
    "local.batch_size=1": "local.batch_size is 1 in place of 16",
    "model.hidden=[20000,20000]": "model.hidden is [20000, 20000] in place of [8]",
}
ENDLESS = """
from fedpareto.federation.cohorts import drawn
Train = drawn.Train
drawn.Train = lambda **fields: Train(**fields | {"steps": 10**9})
"""


def ward(names="a", **more):
    header, *rows = patients()
    table = [[*header, "surname", "hiv"], *([*row, f"S{n}", "0"] for n, row in enumerate(rows))]
    as_file(experiment := clinic(dict.fromkeys(names, table), **more))
    as_file(experiment, "agreed.toml")
    return experiment


def audit():
    return list(map(json.loads, Path("state/a/audit.jsonl").read_text().splitlines()))


def assert_refused(server, client, words):
    assert words in client.finish(2)
    server.says("a cannot join: The job is not the agreed agreed.toml")
    assert words in server.output and {line["kind"] for line in audit()} == {"error"}
    server.signal(signal.SIGKILL)


@pytest.mark.parametrize("change", GREEDY)
def test_another_job_is_refused_before_anything_from_a_row_leaves(processes, change):
    deployment, _ = Deployment(processes), ward()
    client = deployment.client("a", "--data=site-0.csv", "--agreed=agreed.toml")
    assert_refused(deployment.server("--set", change), client, GREEDY[change])


def test_a_request_for_a_billion_steps_is_refused(processes):
    deployment, _ = Deployment(processes), ward(timeout=1, give_up_after=10)
    server = deployment.server(prelude=ENDLESS)
    words = "implies no Train with this steps = 1000000000"
    assert words in deployment.client("a", "--data=site-0.csv", "--agreed=agreed.toml").finish(2)
    assert words in server.finish(1) and "update" not in [line["kind"] for line in audit()]


def test_a_site_with_its_own_rows_and_no_agreement_tells_nothing(processes):
    deployment, _ = Deployment(processes), ward()
    own = ["--insecure", "--name=a", "--state=state/a", "--data=site-0.csv"]
    client = processes.start("client", "--server", deployment.address, *own)
    server = deployment.server()
    assert "--agreed" in client.finish(2)
    assert {line["kind"] for line in audit()} == {"error"}
    server.signal(signal.SIGKILL)


def test_sites_that_stay_serve_a_comparison_a_refusal_a_front_and_another_run(processes, cli):
    deployment = Deployment(processes, names="ab", tls=True)
    experiment = ward("ab", may_vary=["local.lr", "rounds"], personal={})
    stay = ["--agreed=agreed.toml", "--stay", "--device=cpu"]
    sites = [
        deployment.client(name, f"--data=site-{at}.csv", *stay) for at, name in enumerate("ab")
    ]
    listen = ["--listen", deployment.address, "--credentials=keys/server"]
    cli("compare", "experiment.toml", "--out=study", "--vary=local.lr=0.01,0.02,0.03", *listen)
    assert len(list(Path("study").glob("runs/*/*/model.safetensors"))) == 3

    greedy = deployment.server("--set=seed=1", out="greedy")
    sites[0].says("seed is 1 in place of 0")
    greedy.signal(signal.SIGKILL)
    greedy.finish(-signal.SIGKILL)
    cli("front", "experiment.toml", "--out=front", "--points=2", *listen)
    deployment.server("--set=rounds=3").finish()
    sites[0].says("(?s)(The report is.*){6}")

    cli("predict", "state/a", "site-0.csv", "--out=out.csv")
    expected = train(changed(experiment, rounds=3))
    last = float(Path("out.csv").read_text().split(",")[-1])
    assert last == pytest.approx(
        expected.predict("site-0.csv", "a")["predicted_days"][-1], abs=1e-3
    )
    assert flat(fedpareto.load("state/a").model).equal(flat(fedpareto.load("run").model))
    run = json.loads(Path("run/checkpoint/run.json").read_text())["run"]
    sent = sum(line["bytes"] for line in audit() if line["run"] == run)
    assert sent == summary_of("run")["received_bytes"]["a"]
    assert Path("state/a/runs", run, "report.html").exists()
    assert cli("runs", "state/a").count("1 finished") == 6 and all(
        s.handle.is_alive() for s in sites
    )
