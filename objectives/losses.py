"""The losses of the built-in objectives."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedpareto.core.errors import UserError
from fedpareto.core.objective import Objective

from .survival import survival_loss, survival_slopes


def _binary(prediction: Tensor, label: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(prediction[..., 0], label, reduction="none")


def _multiclass(prediction: Tensor, label: Tensor) -> Tensor:
    rows = prediction.flatten(0, -2)
    return functional.cross_entropy(rows, label.long().flatten(), reduction="none").view_as(label)


def _regression(prediction: Tensor, label: Tensor) -> Tensor:
    return functional.mse_loss(prediction[..., 0], label, reduction="none")


ROW_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "binary": _binary,
    "multiclass": _multiclass,
    "regression": _regression,
    "survival": survival_loss,
}
"""Map predictions (..., rows, outputs) and labels (..., rows) to one loss per row."""


def row_slopes(kind: str, prediction: Tensor, label: Tensor) -> Tensor:
    """Return the gradient of each row's loss at its prediction, without autograd."""
    if kind == "survival":
        return survival_slopes(prediction, label)
    label = label.unsqueeze(-1)
    if kind == "multiclass":
        return prediction.softmax(-1).scatter_add_(-1, label.long(), torch.full_like(label, -1))
    return prediction.sigmoid().sub_(label) if kind == "binary" else (prediction - label).mul_(2)


def _squared_distance(output: Tensor, batch: Any) -> Tensor:
    return torch.square(output - batch[0]).sum(-1).mean()


SYNTHETIC = {
    "fonseca-fleming": Objective(
        lambda output, batch: -(-_squared_distance(output, batch)).expm1()
    ),
    "point-estimation": Objective(
        lambda output, batch: _squared_distance(output, batch) / 2,
        metrics={
            "error": lambda output, batch: (output - batch[0]).pow(2).mean(),
            "error_squared": lambda output, batch: (output - batch[0]).pow(4).mean(),
        },
    ),
}
"""The model is a point, and the rows are the points that attract it."""


def prediction_of(output: Any, name: str) -> Tensor:
    """Pick an objective's prediction from what the model returned."""
    prediction = output.get(name) if isinstance(output, Mapping) else output
    if not isinstance(prediction, Tensor):
        raise UserError(f"The model's forward must return a dict with a tensor for {name!r}.")
    return prediction


def as_objective(key: str, found: object) -> Objective:
    """Accept the user's Objective, or a bare loss function."""
    if isinstance(found, Objective):
        return found
    if callable(found):
        return Objective(found)
    raise UserError(f"{key} should be a fedpareto.Objective, and is a {type(found).__name__}.")
