import copy

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

from fedpareto.client import proximal
from fedpareto.core.errors import UserError

FORMS = {
    "module": lambda model: model,
    "state_dict": lambda model: model.state_dict(),
    "named_parameters": lambda model: dict(model.named_parameters()),
    "record": lambda model: ArrayRecord(model.state_dict()),
    "parameters": lambda model: model.parameters(),
    "trainable": lambda model: [p for p in model.parameters() if p.requires_grad],
    "numpy": lambda model: ArrayRecord(model.state_dict()).to_numpy_ndarrays(),
    "record of a list": lambda model: ArrayRecord(FORMS["numpy"](model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_penalty_pulls_only_trainable_parameters_toward_the_anchor(form):
    anchor = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    anchor[1].bias.requires_grad_(False)
    model = copy.deepcopy(anchor)
    with torch.no_grad():
        model[0].weight += torch.tensor([3.0, -4.0])
        model[0].running_mean += 7
        model[1].bias += 9
    penalty = proximal(model, FORMS[form](anchor), 0.5)
    penalty.backward()
    assert penalty.item() == 0.25 * (9 + 16)
    assert model[0].weight.grad.tolist() == [1.5, -2.0]
    assert not model[1].weight.grad.any()
    assert all(parameter.grad is None for parameter in anchor.parameters())


def test_a_float16_model_does_not_overflow():
    model = nn.ParameterList([torch.full((2,), 300.0)]).half()
    assert proximal(model, [torch.zeros(2)], 1).item() == 90_000


@pytest.mark.parametrize(
    ("anchor", "lam", "text"),
    [
        (nn.Linear(1, 1), 1, r"no tensor weight of shape \(1, 2\)"),
        ({"weight": torch.zeros(1, 2)}, 1, "no tensor bias"),
        ([torch.zeros(1, 2)], 1, "has 1 tensors, and the model has 2"),
        (nn.Linear(2, 1), -1, "at least 0"),
    ],
)
def test_another_models_anchor_and_a_negative_lambda_are_refused(anchor, lam, text):
    with pytest.raises(UserError, match=text):
        proximal(nn.Linear(2, 1), anchor, lam)
