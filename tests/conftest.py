import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fedpareto  # noqa: F401 - turns Flower's telemetry off before anything imports it
from tests.processes import Processes

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user-state"))


@pytest.fixture(autouse=True)
def _charts_are_built_but_not_drawn(request, monkeypatch):
    """Drawing takes longer than most runs, so it is left to the tests that are marked for it."""
    if not any(map(request.node.get_closest_marker, ("drawn", "slow"))):
        monkeypatch.setattr("fedpareto.report.page.Chart.source", "")


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as own:
        yield own


@pytest.fixture
def cli(processes):
    """Run a command to its end in a real process, and return what it printed."""
    return lambda *arguments, status=0: processes.start(*arguments).finish(status)


@pytest.fixture(scope="session")
def data_file():
    """Find real data. A test that lacks it is skipped, so that no test ever downloads."""
    root = os.environ.get("FEDPARETO_DATA")

    def find(name):
        if not root or not Path(root, name).exists():
            pytest.skip(f"FEDPARETO_DATA holds no {name}")
        return Path(root, name)

    return find


def pytest_configure(config):
    if root := os.environ.get("FEDPARETO_DATA"):
        os.environ["FEDPARETO_DATA"] = str(Path(root).absolute())
