"""A release's client understands today's server when that says the run is over."""

from pathlib import Path

import pytest
from flwr.app import Message

from fedpareto import Experiment
from fedpareto.core.protocol import encoding
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Describe
from fedpareto.server.grpc.grid import GrpcGrid
from tests.processes import wait_until

SLOW = """
import pathlib, time, torch

def load(name):
    pathlib.Path("busy").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    return torch.utils.data.TensorDataset(torch.randn(20, 3))
"""


@pytest.mark.slow
def test_a_released_client_that_is_busy_is_told_and_stops(release):
    Path("slow.py").write_text(SLOW)
    data = {"clients": ["a"], "factory": "slow:load"}
    code = {"model": {"factory": "slow:load"}, "objectives": {"y": "slow:load"}}
    job = ClientJob.of(Experiment(data=data, **code))
    grid = GrpcGrid("127.0.0.1:0", None)
    options = ("--insecure", "--name=a", "--state=a", "--allow=slow:load")
    with release.start("client", f"--server=127.0.0.1:{grid.port}", *options) as client:
        with grid:
            wait_until(grid.get_node_ids)
            content = encoding.encode(Describe(run="r", settings=job.encode()))
            grid.send_and_receive([Message(content, grid.get_node_ids()[0], "query")])
            wait_until(Path("busy").exists)
            grid.conclude("the run has finished.")
        Path("go").touch()
        with pytest.raises(AssertionError, match="refused a: the run has finished"):
            client.finish()
