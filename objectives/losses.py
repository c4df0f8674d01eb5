"""The losses of all kinds of objective, as training looks them up by a spec's kind."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fedpareto.core import registry
from fedpareto.core.errors import UserError
from fedpareto.core.objective import Objective

from .kinds import label_kind_named
from .registry import LABEL_KINDS, UNLABELLED_KINDS

ROW_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    name: label_kind_named(name).loss for name in LABEL_KINDS
}
"""Map predictions (..., rows, outputs) and labels (..., rows) to one loss per row."""

SYNTHETIC: dict[str, Objective] = {
    name: registry.find("objective", name).objective
    for name in UNLABELLED_KINDS
    if registry.find("objective", name).objective
}
"""The built-in objectives whose loss reads a whole batch, as a user's own does."""


def row_slopes(kind: str, prediction: Tensor, label: Tensor) -> Tensor:
    """Return the gradient of each row's loss at its prediction."""
    return label_kind_named(kind).slopes(prediction, label)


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
