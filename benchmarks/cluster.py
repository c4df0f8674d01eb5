"""What a simulation on a cluster costs its driver and its workers, by rows and by clients.

The cluster has two nodes of one core, in network namespaces of their own. Making those needs root.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from fedpareto.core.settings.export import changed, to_toml
from fedpareto.server.folder import RunFolder
from tests.two_nodes import ADDRESS, TwoNodes

from . import tiny
from .measuring import typical_round

CLIENTS = 200
ROWS = (1_000, 30_000, 120_000)
FEW, MANY = 2_000, 10_000
POLL_SECONDS = 0.1


def _rows(count):
    x = torch.randn(count, tiny.INPUTS)
    return TensorDataset(x, x[:, :2].sum(1))


def small(_):
    return _rows(ROWS[0])


def medium(_):
    return _rows(ROWS[1])


def large(_):
    return _rows(ROWS[2])


@dataclass
class Usage:
    """A process's peak memory and its CPU time so far."""

    megabytes: float = 0.0
    seconds: float = 0.0

    def update(self, process):
        with suppress(OSError, IndexError):  # it has just ended
            status = Path(f"/proc/{process}/status").read_text()
            self.megabytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
            fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
            self.seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(nodes, experiment):
    """Run an experiment on the nodes. The workers' figures are sums over both."""
    file = nodes.home / "experiment.toml"
    out = nodes.home / f"run-{time.monotonic_ns()}"
    file.write_text(to_toml(experiment))
    command = [sys.executable, "-m", "fedpareto", "run", file, "--out", out, "--cluster", ADDRESS]
    process = subprocess.Popen(nodes.on_head(*command), stdout=subprocess.DEVNULL)
    driver = Usage()
    workers = {}
    while process.poll() is None:
        if len(workers) < 2:
            workers = {worker: Usage() for worker in nodes.workers("ray::Actor")}
        driver.update(process.pid)
        for worker, usage in workers.items():
            usage.update(worker)
        time.sleep(POLL_SECONDS)
    assert process.returncode == 0
    kibibytes = int(subprocess.check_output(["du", "-sk", out]).split()[0])
    return {
        "driver MB": driver.megabytes,
        "workers MB": sum(usage.megabytes for usage in workers.values()),
        "folder MB": kibibytes * 1024 / 1e6,
        "driver CPU s": driver.seconds,
        "workers CPU s": sum(usage.seconds for usage in workers.values()),
        "ms per round": 1e3 * typical_round(RunFolder(out).history()),
    }


def show(label, figures, *, heading=None):
    if heading:
        print(f"\n{heading:40}" + "".join(f"{name:>15}" for name in figures))
    print(f"{label:40}" + "".join(f"{figure:15,.0f}" for figure in figures.values()), flush=True)


def by_rows(nodes):
    base = tiny.experiments(CLIENTS, nodes.shared)["own datasets and model"]
    heading = f"{CLIENTS} clients on two workers"
    for factory, rows in zip((small, medium, large), ROWS, strict=True):
        experiment = changed(base, data={"factory": f"{__name__}:{factory.__name__}"})
        megabytes = CLIENTS * rows * (tiny.INPUTS + 1) * 4 / 1e6
        show(f"{megabytes:,.0f} MB of rows", measure(nodes, experiment), heading=heading)
        heading = None


def by_clients(nodes):
    """Each client's cost is the slope between two sizes."""
    experiments = {}
    for clients in (FEW, MANY):
        folder = nodes.shared / str(clients)
        folder.mkdir()
        experiments[clients] = tiny.experiments(clients, folder)
    for kind in experiments[FEW]:
        few = measure(nodes, experiments[FEW][kind])
        show(f"{FEW:,} clients", few, heading=f"Three rows each, {kind}")
        many = measure(nodes, experiments[MANY][kind])
        show(f"{MANY:,} clients", many)
        slopes = {name: (many[name] - few[name]) / (MANY - FEW) for name in few}
        show("each million more, by the slope", {name: 1e6 * own for name, own in slopes.items()})


def main():
    if find_spec("ray") is None or os.geteuid():
        print("\nThe part `cluster` needs Ray, and root for its network namespaces.")
        return
    with TwoNodes() as nodes:
        by_rows(nodes)
        by_clients(nodes)
