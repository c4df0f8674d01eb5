"""Private runs in real processes: killed in every phase, and on Flower."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.deployment import DIE, Deployment
from tests.privacy.jobs import MASKED, NOISY, private
from tests.problems import as_file, history_of, saved_model, summary_of, train
from tests.processes import offline, wait_until

pytestmark = pytest.mark.slow

ONCE = f"""
import os, pathlib, signal
def die_once(who, request):
    mark = f"killed-{{who}}-{{type(request).__name__}}-{{getattr(request, 'phase', '')}}"
    if getattr(request, "round", 0) == 2 and not os.path.exists(mark) and "Finish" not in mark:
        pathlib.Path(mark).touch()
        {DIE}
"""
SITE = f"""{ONCE}
from fedpareto.privacy.guard import Guard
answer = Guard.answer
def broken(self, query, request):
    reply = answer(self, query, request)
    die_once("site", request)
    return reply
Guard.answer = broken
"""
SERVER = f"""{ONCE}
from fedpareto.core.protocol.encoding import decode_request
from fedpareto.server.grpc.grid import GrpcGrid
send = GrpcGrid.send_and_receive
def broken(self, messages, **options):
    for reply in send(self, messages := list(messages), **options):
        die_once("server", decode_request(messages[0].content))
        yield reply
GrpcGrid.send_and_receive = broken
"""


def test_a_masked_run_keeps_its_bits_when_its_server_and_a_site_are_killed_in_each_phase(processes):
    settings = {"privacy": MASKED, "strategy": {"sketch": 16}, "rounds": 2, "timeout": 120}
    deployment = Deployment(processes, tls=True, **settings)
    starts = {
        "server": lambda: deployment.server(*["--resume"] * Path("run").exists(), prelude=SERVER),
        "b": lambda: deployment.client("b", prelude=SITE),
    }
    running = {name: start() for name, start in starts.items()}
    others = [deployment.client(name) for name in "ac"]

    def has_ended():
        for name, process in running.items():
            if process.handle.exitcode == -signal.SIGKILL:
                running[name] = starts[name]()
        return running["server"].handle.exitcode not in (None, -signal.SIGKILL)

    wait_until(has_ended, lambda: running["server"].output)
    for process in (*running.values(), *others):
        process.finish()
    train(deployment.experiment, "memory")
    assert saved_model("run").equal(saved_model("memory"))
    assert [line["clients"] for line in history_of("run")] == [3, 3]
    assert len(list(Path().glob("killed-*"))) == 12  # three sums, of two exchanges, on two sides


def test_sites_charge_their_ledgers_and_write_their_own_reports(processes):
    deployment = Deployment(processes, tls=True, privacy=MASKED | NOISY, rounds=2)
    flags = ("--agreed=experiment.toml", "--budget=4")
    sites = [deployment.client(name, *flags, f"--ledger={name}.json") for name in "abc"]
    for process in (deployment.server(), *sites):
        process.finish()
    [charge] = json.loads(Path("a.json").read_text())["charges"]
    assert charge["epsilon"] == 3 and not summary_of("run")["privacy"]["simulated"]
    assert "differential privacy with ε = 3" in Path("state/a/report.html").read_text()
    deployment.server(out="second")
    again = deployment.client("a", *flags, "--ledger=a.json", state="other")
    assert "spent 3 of its budget of 4" in again.finish(2)


def test_a_masked_run_on_flowers_runtime_gives_the_memory_back_ends_model():
    pytest.importorskip("ray")
    experiment = private(MASKED, rounds=1)
    command = [sys.executable, "-m", "fedpareto", "run", "--out=run", "--backend=ray"]
    offline(*command, as_file(experiment))
    train(experiment, "memory")
    torch.testing.assert_close(saved_model("run"), saved_model("memory"), rtol=0, atol=1e-5)
