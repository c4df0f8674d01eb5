"""The ordinary Flower app among the examples, and the code on the manual's page about it."""

import importlib
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict

from tests.plain import PlainGrid, flwr_run
from tests.problems import EXAMPLES, ROOT
from tests.project.manual import blocks

APP, PAGE = EXAMPLES / "flower-app", ROOT / "docs/deployment.md"


def context(node_config=(), run_config=()):
    return Context(1, 2, dict(node_config), RecordDict(), dict(run_config))


@pytest.fixture
def example(monkeypatch):
    """Run the example's own ServerApp and ClientApps in this process, and load its model."""
    monkeypatch.syspath_prepend(APP)
    server, client, task = map(
        importlib.import_module, names := ("server_app", "client_app", "task")
    )

    def run(rounds):
        nodes = [context({"partition-id": at, "num-partitions": 2}) for at in range(2)]
        grid = PlainGrid([partial(client.app, context=node) for node in nodes])
        server.app(grid, context(run_config={"rounds": rounds, "lr": 0.1, "out": "here.pt"}))
        model = task.Net().eval()
        model.load_state_dict(torch.load("here.pt"))
        return model, task.load_data(nodes[0])[1].tensors

    yield run
    for name in names:
        del sys.modules[name]


def test_the_example_learns_both_objectives(example):
    model, (images, digits) = example(5)
    outputs = model(images)
    assert (outputs["digit"].argmax(1) == digits).float().mean() > 0.8
    assert (outputs["odd"].argmax(1) == digits % 2).float().mean() > 0.8


@pytest.mark.slow
def test_flwr_run_gives_the_examples_model(example, tmp_path):
    nodes = [f"partition-id={at} num-partitions=2" for at in range(2)]
    printed = flwr_run(APP, nodes, f"rounds=1 out='{tmp_path}/there.pt'")
    assert Path("there.pt").exists() and "accuracy/odd" in printed, printed
    torch.testing.assert_close(torch.load("there.pt"), dict(example(1)[0].state_dict()))


def test_the_pages_changes_are_the_examples_lines():
    source = "".join(file.read_text("utf-8") for file in APP.glob("*.py")).splitlines()
    lines = "".join(blocks(PAGE, "diff")).splitlines()
    added = {line[1:] for line in lines if line.startswith("+")}
    assert len(added) == 3 and added <= set(source)


def test_the_pages_ditto_pulls_personal_models_to_the_clipped_global_one():
    page = {}
    exec("".join(blocks(PAGE, "py")), page)
    page["strategy"].noise_multiplier = 0

    def site(target, own, message):
        model = torch.nn.ParameterDict({"w": torch.zeros(1)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)

        def loss_of(model, batch):
            return (model["w"] - batch).square().sum() / 2

        page["train_personal"](model, optimizer, loss_of, [target], message, own)
        trained, metrics = {"w": torch.tensor([target])}, {"num-examples": 1}
        content = {"arrays": ArrayRecord(trained), "metrics": MetricRecord(metrics)}
        return Message(RecordDict(content), reply_to=message)

    sites = {4.0: context(), 8.0: context()}
    grid = PlainGrid([partial(site, *pair) for pair in sites.items()], evaluates=False)
    result = page["strategy"].start(grid, ArrayRecord({"w": torch.zeros(1)}), 2)
    # Clipping moves w from 0 to 1 to 2. Each round, v ← v − (v − target + v − w) / 4.
    assert result.arrays["w"].numpy().item() == pytest.approx(2)
    personal = [own.state["personal"]["w"].numpy().item() for own in sites.values()]
    assert personal == pytest.approx([1.75, 3.25])
