"""Telling from the user's own loss that a batch has no label for it."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fedpareto.core.objective import Objective


def has_no_label(objective: Objective, loss: float, output: Any, batch: Any) -> bool:
    """Whether the loss is NaN whatever the model says, or is a 0 that does not depend on it.

    The first is what a mean over no rows gives, and the second what a guard against that does.
    """
    if math.isnan(loss):
        if any(_has_rows(leaf) and leaf.isnan().any() for leaf in tree_leaves(output)):
            return False
        other = _loss_of(objective, output, batch, _has_rows, _harmless)
        return other is None or math.isnan(float(other))
    if loss or objective.penalty or not any(map(_is_float, tree_leaves(output))):
        return False
    with torch.enable_grad():
        other = _loss_of(objective, output, batch, _is_float, lambda t: t.detach().requires_grad_())
    return other is not None and not getattr(other, "requires_grad", False)


def _loss_of(
    objective: Objective,
    output: Any,
    batch: Any,
    chosen: Callable[[Any], bool],
    change: Callable[[Tensor], Tensor],
) -> Any:
    """Return the loss with some of the output's tensors changed; None if it takes no others."""
    with suppress(Exception):
        return objective.loss(tree_map(lambda t: change(t) if chosen(t) else t, output), batch)
    return None


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _has_rows(leaf: Any) -> bool:
    """A single number may be the loss itself, from a model that gets the labels."""
    return _is_float(leaf) and leaf.dim() > 0


def _harmless(like: Tensor) -> Tensor:
    """Return numbers that pass for logits, probabilities and scales alike."""
    return torch.linspace(0.25, 0.75, like.numel()).to(like).view(like.shape)
