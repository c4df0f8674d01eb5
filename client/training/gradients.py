"""A step's losses and gradients, for one lane or a stack of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedpareto.core.errors import UserError
from fedpareto.core.losses import ROW_LOSSES, prediction_of

from .batches import BatchLoader, Piece
from .descent import Gradients
from .runtime import ModelRuntime


class Differentiator:
    """Gives `descend` its gradients, and keeps the losses of the first step.

    `forward` returns one lane's output or, when `stacked`, outputs with a leading axis of lanes.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        loader: BatchLoader,
        objectives: Sequence[str],
        parameters: Sequence[Tensor],
        forward: Callable[..., Any],
        *,
        stacked: bool,
    ) -> None:
        self._runtime = runtime
        self._loader = loader
        self._objectives = objectives
        self._parameters = parameters
        self._forward = forward
        self._stacked = stacked
        self.first_losses: list[Tensor] = []
        """For each piece of the first step, a (lanes, objectives) tensor."""

    def __call__(self, step: int) -> Gradients:
        total: Gradients = [None] * len(self._parameters)
        mixture = self._loader.recipe.mixture
        for piece in self._loader.pieces(step):
            output = self._forward(piece, *self._runtime.arguments(piece.batch, self._objectives))
            losses = [self._loss(name, output, piece) for name in self._objectives]
            if step == 0:
                self.first_losses.append(torch.stack(losses, -1).detach())
            if mixture:
                mean = losses[0].new_tensor(mixture.weights) @ torch.stack(losses)
            else:
                mean = losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
            if mean.requires_grad:
                part = torch.autograd.grad(mean.sum(), self._parameters, allow_unused=True)
                total = list(map(_add, total, part))
        if mixture:
            pairs = zip(total, mixture.gradients, strict=True)
            return [g if g is None or factor == 1 else g * factor for g, factor in pairs]
        return total

    def _loss(self, name: str, output: Any, piece: Piece) -> Tensor:
        """Return each lane's part of its mean loss that falls on this piece."""
        if name in self._runtime.custom:
            loss = self._runtime.custom[name].loss
            if self._stacked:
                batch = tree_map_only(Tensor, lambda t: t.unflatten(0, piece.shape), piece.batch)
                value: Tensor = torch.vmap(loss)(output, batch)
            else:
                value = loss(output, piece.batch)
            if value.numel() != piece.shape[0]:
                raise UserError(f"The loss of {name} must return one number: a mean over rows.")
            return value.reshape(piece.shape[0]) * (piece.shape[1] * piece.share)
        prediction = prediction_of(output, name).reshape(*piece.shape, -1)
        label = piece.batch[1][name].view(piece.shape).to(prediction.dtype)
        row_loss = ROW_LOSSES[self._runtime.task.specs[name].kind]
        if name in piece.weights:
            return (row_loss(prediction, label.nan_to_num()) * piece.weights[name]).sum(-1)
        return row_loss(prediction, label).sum(-1) * piece.share


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
