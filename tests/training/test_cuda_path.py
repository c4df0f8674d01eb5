"""Whole runs with device = "cuda", on a stand-in for the card, give what they give on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpareto import Experiment, Metric, Objective
from fedpareto.core.settings.export import changed
from tests import fake_card
from tests.privacy.jobs import MASKED, NOISY, SHARED, additive, private
from tests.problems import train
from tests.training.test_stacked_models import Items, experiment_with
from tests.training.test_waves import AUTO, MIXED, clinics, models

REPEATABLE = {"noise_from_seed": True}


@pytest.fixture
def card(monkeypatch):
    return fake_card.installed(monkeypatch)


def assert_same_as_on_cpu(experiment, card):
    with card:
        on_card = train(changed(experiment, device="cuda", rounds=2))
    assert card.calls and not card.refusals
    on_cpu = train(changed(experiment, device="cpu", rounds=2))
    torch.testing.assert_close(models(on_card), models(on_cpu), rtol=1e-4, atol=1e-5)
    assert on_card.summary["warnings"] == on_cpu.summary["warnings"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: here + there,
        lambda here, there: (2 * there)[1:] @ here[1:],
        lambda here, there: torch.cat([there.new_zeros(3), here]),
        lambda here, there: there.index_select(0, here.long()),
        lambda here, there: here[there.long()],
        lambda here, there: here.sum().add_(there.sum()),
        lambda here, there: there.sum().numpy(),
        lambda here, there: torch.vmap(lambda row: row * here)(there),
        lambda here, there: nn.Linear(3, 1).to("cuda")(here),
        lambda here, there: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + here,
    ],
)
def test_the_stand_in_refuses_what_a_card_would(mistake, card):
    with card, pytest.raises(RuntimeError, match=r"card|two devices"):
        mistake(torch.ones(3), torch.ones(3, device="cuda"))


def test_the_stand_in_allows_what_a_card_would(card):
    with card:
        there = torch.arange(3.0).to("cuda")[torch.tensor([2, 1])] * torch.tensor(2.0)
        assert there.device.type == "cuda" and there.cpu().device.type == "cpu"
        assert (there.cpu() + torch.ones(2)).numpy().tolist() == [5, 3]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": MIXED | {"average": "rows"}, "local": {"weight_decay": 0.1}, **AUTO},
        slow({"strategy": {"true_stationarity": True}, "evaluate_every": 1}),
        slow({"strategy": {"name": "mgda"}, "model": {"name": "linear"}}),
        slow({"strategy": {"sketch": 64}, "attack": {"kind": "noise", "fraction": 0.4}}),
        slow({"local": {"optimizer": "adamw", "lr": 0.01, "clip": 0.5}, "personal": {}}),
        slow({"model": {"name": "tabular", "hidden": [9, 7], "dropout": 0.3}, "personal": {}}),
        slow({"strategy": {"name": "scaffold"}, **AUTO}),
        slow({"strategy": {"name": "scaffold"}, "local": {"stack": False}, **AUTO}),
        slow({"data": {"folds": 3, "test_fraction": 0.0}}),
    ],
    ids=str,
)
def test_built_in_models(settings, card):
    assert_same_as_on_cpu(clinics(**settings), card)


@pytest.mark.parametrize("stack", [True, slow(False)])
def test_an_own_model_with_draws_buffers_a_dataset_and_a_weighted_loss(stack, card):
    weights = torch.tensor([1.0, 3.0])
    objective = Objective(
        lambda output, batch: functional.cross_entropy(output, (batch[1] > 0).long(), weights),
        metrics={"largest": Metric(lambda output, _: output[:, 0], lambda all: all.max())},
    )
    middle = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3))
    experiment = experiment_with(middle, Items, loss=objective, local={"stack": stack})
    assert_same_as_on_cpu(experiment, card)


@pytest.mark.slow
def test_a_convolutional_model_is_stacked(card):
    data = {"source": "digit-grid", "clients": 2}
    settings = {"data": data, "model": {"name": "lenet"}, "local": {"steps": 1}}
    assert_same_as_on_cpu(Experiment(**settings, strategy={"name": "fedavg"}), card)


class OwnHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 5))

    def forward(self, x):
        return dict(zip(("sick", "days", "grade"), self.layers(x).split([1, 1, 3], 1), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: private(MASKED),
        lambda: private(NOISY | REPEATABLE),
        lambda: private(NOISY | REPEATABLE, model=OwnHeads()),
        lambda: additive(SHARED | REPEATABLE),
    ],
    ids=["masks", "noise", "noise and an own model", "additive"],
)
def test_private_runs(make, card):
    assert_same_as_on_cpu(make(), card)
