"""Telling from the user's own loss that a batch has no label for it."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.errors import DataError
from fedpareto.core.objective import Objective
from fedpareto.core.torch_private import tree_map


def has_no_label(objective: Objective, loss: float, output: Any, batch: Any) -> bool:
    """Whether the loss is NaN whatever the model says, or is a 0 that does not depend on it.

    The first is what a mean over no rows gives, and the second what a guard against that does.
    """
    if not math.isnan(loss) and (loss or objective.penalty):
        return False
    floats: list[Tensor] = []
    _changed(output, _is_float, floats.append)
    if not floats or any(_has_rows(leaf) and leaf.isnan().any() for leaf in floats):
        return False
    if math.isnan(loss):
        other = _loss_of(objective, output, batch, _has_rows, _harmless)
        if unlabelled := other is None or math.isnan(float(other)):
            _require_masked(objective, output, batch)
        return unlabelled
    with torch.enable_grad():
        other = _loss_of(objective, output, batch, _is_float, lambda t: t.detach().requires_grad_())
    return other is not None and not getattr(other, "requires_grad", False)


def _require_masked(objective: Objective, output: Any, batch: Any) -> None:
    """One NaN among the labels must not pass for a batch without any."""
    loss = math.nan
    with suppress(Exception):
        filled = _changed(batch, _has_rows, lambda t: t.where(~t.isnan(), t.nanmedian(0).values))
        loss = float(objective.loss(output, filled).detach())
    if math.isfinite(loss):
        raise DataError(
            "Some labels are NaN, and so the loss of their whole batch is NaN. Leave those rows "
            "out in the loss, with a mask such as ~y.isnan()."
        )


def _changed(nest: Any, chosen: Callable[[Any], bool], change: Callable[[Tensor], Any]) -> Any:
    """Return a nest, which may hold dataclasses, with some of its tensors changed."""

    def visit(leaf: Any) -> Any:
        if chosen(leaf):
            return change(leaf)
        if not is_dataclass(leaf) or isinstance(leaf, type):
            return leaf
        twin = copy.copy(leaf)
        for field in fields(leaf):
            object.__setattr__(twin, field.name, tree_map(visit, getattr(leaf, field.name, None)))
        return twin

    return tree_map(visit, nest)


def _loss_of(
    objective: Objective,
    output: Any,
    batch: Any,
    chosen: Callable[[Any], bool],
    change: Callable[[Tensor], Tensor],
) -> Any:
    """Return the loss with some of the output's tensors changed; None if it takes no others."""
    with suppress(Exception):
        return objective.loss(_changed(output, chosen, change), batch)
    return None


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _has_rows(leaf: Any) -> bool:
    """A single number may be the loss itself, from a model that gets the labels."""
    return _is_float(leaf) and leaf.dim() > 0


def _harmless(like: Tensor) -> Tensor:
    """Return numbers that pass for logits, probabilities and scales alike."""
    return torch.linspace(0.25, 0.75, like.numel()).to(like).view(like.shape)
