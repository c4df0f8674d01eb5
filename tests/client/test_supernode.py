"""The ClientApp on a node that Flower keeps for run after run."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, RecordDict

import fedpareto
from fedpareto.client import client_app
from fedpareto.core.settings.export import changed
from tests.problems import EXAMPLES, clinic, flat, patients
from tests.sites import SiteGrid, deploy


def node(flower_run):
    config = {"name": "a", "state": "state", "data": "site-0.csv"}
    context = Context(flower_run, 2, config, RecordDict(), {})
    return SimpleNamespace(name="a", refusal=None, reply=lambda m: client_app()(m, context))


def test_a_node_serves_a_second_run_and_keeps_the_first():
    experiment = clinic({"a": patients()})
    deploy(experiment, SiteGrid([node(1)]), "first")
    first = Path("state/model.safetensors").read_bytes()
    deploy(changed(experiment, seed=1), SiteGrid([node(2)]), "second")
    second = Path("state/runs", json.loads(Path("second/checkpoint/run.json").read_text())["run"])
    assert flat(fedpareto.load(second).model).equal(flat(fedpareto.load("second").model))
    assert Path("state/model.safetensors").read_bytes() == first


def test_the_example_declares_the_keys_that_the_manual_passes():
    project = tomllib.loads((EXAMPLES / "flower-app/pyproject.toml").read_text(encoding="utf-8"))
    assert {"out", "resume"} <= project["tool"]["flwr"]["app"]["config"].keys()
