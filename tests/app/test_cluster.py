"""Simulations and studies on two Ray nodes. The second sees neither the code nor the results."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedpareto import Experiment
from fedpareto.cluster.files import paths_in
from fedpareto.core.settings.export import changed
from tests.problems import (
    as_file,
    clinic,
    history_of,
    patients,
    saved_model,
    summary_of,
    train,
    write_rows,
)
from tests.processes import PATIENCE, require_namespaces, wait_until
from tests.two_nodes import ADDRESS, HEAD, OTHER, TwoNodes

pytestmark = pytest.mark.slow

FEDPARETO = [sys.executable, "-m", "fedpareto"]
OWN_CODE = """
import os, signal
from pathlib import Path
from torch import nn
from cluster_sizes import HIDDEN, NOTES

def model(*_):
    node = os.environ.get("NODE")
    if node:
        Path(NOTES, node).write_text(str(os.getpid()))
        fuse = Path(NOTES, f"kill-{node}")
        if fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    return nn.Sequential(nn.Linear(4, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))

def loss(output, batch):
    return (output[:, 0] - batch[1]).square().mean()

def rows(name):
    import torch
    x = torch.randn(20, 4)
    return torch.utils.data.TensorDataset(x, x.sum(1))
"""
KILLING_SCRIPT = """
import os, signal, sys
from pathlib import Path
import fedpareto, fedpareto.backends.memory
import cluster_code

def loss(output, batch):
    return cluster_code.loss(output, batch)

def kill_a_worker(line):
    print("round", line["round"])
    if line["round"] == 3:
        os.kill(int(Path(sys.argv[2]).read_text()), signal.SIGKILL)

fedpareto.backends.memory.CHECKPOINT_SECONDS = 0
experiment = fedpareto.Experiment("experiment.toml", objectives={"y": loss})
fedpareto.run(experiment, "run", cluster=sys.argv[1], on_round=kill_a_worker, quiet=True)
"""


@pytest.fixture(scope="module")
def nodes():
    require_namespaces()
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    with TwoNodes() as own:
        yield own


@pytest.fixture
def notes(nodes, tmp_path, monkeypatch):
    """Work in a folder that only the head sees, and return one that both nodes see."""
    for folder in (nodes.home, nodes.shared):
        (folder / tmp_path.name).mkdir()
    monkeypatch.chdir(nodes.home / tmp_path.name)
    monkeypatch.delitem(sys.modules, "cluster_sizes", raising=False)
    return nodes.shared / tmp_path.name


@pytest.fixture
def experiment(notes):
    Path("cluster_code.py").write_text(OWN_CODE)
    Path("cluster_sizes.py").write_text(f"HIDDEN = 6\nNOTES = {str(notes)!r}\n")
    own = Experiment(
        rounds=5,
        data={"factory": "cluster_code:rows", "clients": 7},
        model={"factory": "cluster_code:model"},
        objectives={"y": "cluster_code:loss"},
        strategy={"name": "ditto"},
        local={"steps": 3, "batch_size": 8},
    )
    as_file(own, trusting=False)
    return own


def start(nodes, *command):
    return subprocess.Popen(
        nodes.on_head(*command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(driver, status=0):
    output, _ = driver.communicate(timeout=PATIENCE)
    assert driver.returncode == status and "Traceback" not in output, output
    return output


def command(nodes, words, address=ADDRESS):
    return start(nodes, *FEDPARETO, *words.split(), "--cluster", address)


def assert_same_models(ours, theirs):
    paths = sorted(paths_in(Path(ours)))
    assert paths == sorted(paths_in(Path(theirs)))
    for path in paths:
        if path.endswith(".safetensors"):
            found, due = (load_file(Path(folder, path)) for folder in (ours, theirs))
            torch.testing.assert_close(found, due, rtol=0, atol=1e-5)


def test_one_file_shared_out_gives_one_machines_model(nodes, notes):
    header, *rows = patients(300)
    owned = [[*row, f"site {at % 9}"] for at, row in enumerate(rows)]
    path = write_rows(notes / "all.csv", [[*header, "site"], *owned])
    experiment = clinic({}, data={"path": path, "split_by": "site"}, rounds=5)
    finish(command(nodes, f"run {as_file(experiment, trusting=False)} --out run"))
    assert_same_models("run", train(experiment, "alone").path)


def test_a_killed_worker_costs_no_result(nodes, notes, experiment):
    Path("script.py").write_text(KILLING_SCRIPT)
    output = finish(start(nodes, sys.executable, "script.py", ADDRESS, notes / OTHER))
    assert [line for line in output.splitlines() if line.startswith("round")] == [
        f"round {round}" for round in range(1, 6)
    ]
    assert {path.name for path in notes.iterdir()} == {HEAD, OTHER}
    assert [line["round"] for line in history_of("run")] == [1, 2, 3, 4, 5]
    assert_same_models("run", train(experiment, "alone").path)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_leaves_a_run_to_resume_and_no_worker(number, status, nodes, experiment):
    before = set(nodes.scratch.glob("fedpareto-*"))
    driver = command(nodes, "run experiment.toml --out run --set rounds=100000")
    wait_until(lambda: history_of("run") or driver.poll() is not None)
    assert set(nodes.workers("ray::Actor").values()) == {HEAD, OTHER}
    os.kill(driver.pid, number)
    assert "add --resume" in finish(driver, status)
    wait_until(lambda: not nodes.workers("ray::Actor"))
    assert set(nodes.scratch.glob("fedpareto-*")) == before
    longer = changed(experiment, rounds=summary_of("run")["rounds"] + 1)
    assert train(longer, "run", resume=True).summary["warnings"] == []
    assert_same_models("run", train(longer, "alone").path)


def test_a_studys_runs_are_spread_and_outlive_a_worker(nodes, notes, experiment):
    (notes / f"kill-{OTHER}").touch()
    output = finish(command(nodes, "compare experiment.toml --out study --seeds 4"))
    assert "run 4/4 finished" in output
    assert {path.name for path in notes.iterdir()} == {HEAD, OTHER}
    for seed in range(4):
        [folder] = Path("study/runs").glob(f"*/seed-{seed}")
        assert saved_model(folder).equal(saved_model(train(changed(experiment, seed=seed)).path))


def test_data_that_a_node_lacks_is_named(nodes, notes):
    file = as_file(clinic({"a": patients(), "b": patients()}), trusting=False)
    output = finish(command(nodes, f"run {file} --out run"), status=2)
    assert "Data files do not travel" in " ".join(output.split())
    assert not Path("run").exists()


def test_an_address_without_a_cluster_is_named(nodes, experiment):
    driver = command(nodes, "run experiment.toml --out run", address=f"{HEAD}:9")
    assert f"No Ray cluster answers at {HEAD}:9" in finish(driver, status=2)


def test_a_machine_that_is_no_node_is_told_how_to_join(nodes, experiment):
    words = ["run", Path("experiment.toml").absolute(), "--out", Path("run").absolute()]
    line = nodes.beside_the_cluster(*FEDPARETO, *words, "--cluster", ADDRESS)
    done = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "is no node of the Ray cluster" in done.stderr
