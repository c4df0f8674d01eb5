"""The ClientApp on a node that Flower keeps for run after run."""

import itertools
import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Context, RecordDict

import fedpareto
from fedpareto.client import client_app
from fedpareto.client.home import SiteFolder
from fedpareto.core.errors import FedparetoError
from fedpareto.core.settings.export import changed
from tests.problems import EXAMPLES, as_file, clinic, flat, patients
from tests.sites import SiteGrid, deploy

FLOWER_RUNS = itertools.count(10**6)


def supernode():
    """A SuperNode starts a process for each message, so nothing may be kept between two."""
    config = {"name": "a", "state": "state", "data": "site-0.csv", "agreed": "agreed.toml"}

    def reply(message):
        context = Context(next(FLOWER_RUNS), 2, config, RecordDict(), {})
        return client_app()(message, context)

    return SiteGrid([SimpleNamespace(name="a", reply=reply, refusal=None)])


def test_a_node_refuses_another_job_and_serves_the_agreed_one_twice(caplog):
    experiment = clinic({"a": patients()}, rounds=2, timeout=0.2, may_vary=["local.lr"])
    as_file(experiment, "agreed.toml")
    grid = supernode()
    grid.dismiss = lambda node, reason: pytest.fail(reason, pytrace=False)
    with pytest.raises((FedparetoError, pytest.fail.Exception), match="seed is 1 in place of 0"):
        deploy(changed(experiment, seed=1), grid, "greedy")
    lines = Path("state/audit.jsonl").read_text().splitlines()
    assert {json.loads(line)["kind"] for line in lines} == {"error"}

    for out, lr in (("first", 0.01), ("second", 0.02)):
        assert deploy(changed(experiment, local={"lr": lr}), supernode(), out)["rounds"] == 2
    assert len(SiteFolder(Path("state")).runs()) == 2
    assert flat(fedpareto.load("state").model).equal(flat(fedpareto.load("second").model))


def test_the_example_declares_the_keys_that_the_manual_passes():
    project = tomllib.loads((EXAMPLES / "flower-experiment/pyproject.toml").read_text("utf-8"))
    assert {"out", "resume"} <= project["tool"]["flwr"]["app"]["config"].keys()
