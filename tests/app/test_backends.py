"""One seed gives one model, whichever Grid carries the messages."""

import sys
from pathlib import Path

import pytest
import torch

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from tests.plain import flwr_run
from tests.problems import EXAMPLES, as_file, flat, summary_of, train
from tests.processes import offline

OWN_CODE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
from fedpareto import Objective

def build(input_shape, outputs):
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))

def data(name):
    return TensorDataset(torch.randn(50, 3), torch.randn(50))

fit = Objective(lambda out, batch: (out[:, 0] - batch[1]).square().mean())

def small(out, batch):
    return out.square().mean()

def rule(gram, losses, state):
    return [0.3, 0.7], {"calls": state.get("calls", 0) + 1}
"""
CASES = {
    "fsmgda": {"data": {"clients": 2}},
    "ditto": {"data": {"clients": 2}, "strategy": {"name": "ditto"}},
    "fsmgda-with-everything": {
        "data": {"clients": 2, "factory": "own:data"},
        "model": {"factory": "own:build"},
        "objectives": {"fit": "own:fit", "small": "own:small"},
        "strategy": {"rule": "own:rule", "sketch": 32},
        "attack": {"kind": "noise"},
        "personal": {"lambda": "auto"},
    },
}


def assert_same_as_memory(case, launch):
    Path("own.py").write_text(OWN_CODE)
    experiment = Experiment(rounds=2, **CASES[case])
    launch(as_file(experiment))
    theirs, ours = fedpareto.load("run"), train(experiment)
    torch.testing.assert_close(flat(theirs.model), flat(ours.model), rtol=0, atol=1e-5)
    for name in experiment.client_names if ClientJob.of(experiment).ditto_lambdas else ():
        own, expected = (flat(run.personal_model(name)) for run in (theirs, ours))
        torch.testing.assert_close(own, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_grpc_gives_the_memory_back_ends_model(case, cli):
    assert_same_as_memory(case, lambda file: cli("run", file, "--out=run", "--backend=grpc"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "backend"),
    [("ditto", "ray"), ("fsmgda-with-everything", "ray"), ("fsmgda-with-everything", "flower")],
)
def test_flowers_runtimes_give_the_memory_back_ends_model(case, backend):
    if backend == "ray":
        pytest.importorskip("ray")
    command = [sys.executable, "-m", "fedpareto", "run", "--out=run", f"--backend={backend}"]
    assert_same_as_memory(case, lambda file: offline(*command, file))


@pytest.mark.slow
def test_an_experiment_runs_on_an_existing_federation(tmp_path):
    nodes = [f"name='{name}' state='{tmp_path}/{name}'" for name in ("north", "south")]
    flwr_run(EXAMPLES / "flower-experiment", nodes, f"rounds=1 out='{tmp_path}/m'")
    expected = train(rounds=1, data={"clients": ["north", "south"]}).model
    torch.testing.assert_close(
        flat(fedpareto.load("north").model), flat(expected), rtol=0, atol=1e-5
    )
    assert Path("m").exists()


@pytest.mark.slow
def test_25_million_parameters_and_4_objectives_complete_a_round_over_grpc(cli):
    Path("wide.py").write_text(
        "def mean(out, batch): return out['left'].mean()\n"
        "def top(out, batch): return out['right'].max()"
    )
    objectives = {"mean": "wide:mean", "top": "wide:top"}
    settings = {
        "data": {"clients": 2},
        "model": {"hidden": [4940, 4940]},
        "local": {"steps": 1, "lr": 1e-3},
    }
    cli(
        "run",
        as_file(Experiment(rounds=1, objectives=objectives, **settings)),
        "--out=run",
        "--backend=grpc",
    )
    assert summary_of("run")["upload_bytes"] > 2 * 4 * 4 * 25_000_000
    assert len(summary_of("run")["weights"]) == 4


def test_a_python_object_is_refused_where_other_processes_need_it():
    with pytest.raises(UserError, match=r"model\.factory is a Python object"):
        fedpareto.run(Experiment(model=torch.nn.Linear(1, 1)), backend="grpc")


@pytest.mark.slow
def test_a_client_processs_mistake_ends_the_run_with_its_message(cli):
    Path("e.toml").write_text(
        "[data]\nsource = 'table'\nfeatures = ['x']\nfiles = { a = 'a.csv' }\n"
        "[objectives]\ny = 'binary'"
    )
    Path("a.csv").write_text("x,y\n1,no\nmany,yes\n")
    assert "line 3, column 'x'" in cli("run", "e.toml", "--out=run", "--backend=grpc", status=2)
    assert not Path("run").exists()


@pytest.mark.slow
def test_on_round_ends_a_run_on_flowers_runtime():
    pytest.importorskip("ray")
    file = as_file(Experiment(rounds=9, data={"clients": 2}))
    stop = "on_round=lambda line: line['round'] == 2"
    offline(
        sys.executable,
        "-c",
        f"import fedpareto; fedpareto.run({file!r}, 'run', backend='ray', {stop})",
    )
    expected = train(rounds=2, data={"clients": 2}).model
    torch.testing.assert_close(flat(fedpareto.load("run").model), flat(expected), rtol=0, atol=1e-5)
