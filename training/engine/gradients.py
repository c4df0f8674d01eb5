"""A step's losses and gradients, for one lane or a stack of them."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.objectives.losses import ROW_LOSSES, prediction_of

from .batches import BatchLoader, Piece
from .linear import LinearCalls
from .outer import Gradients, added, scaled
from .runtime import ModelRuntime
from .stacking import Vmap
from .unlabelled import has_no_label


class Differentiator:
    """Gives `descend` its gradients, and keeps the losses of the first step.

    `forward` returns one lane's output. In a stack, which has a `vmap` for the user's losses, it
    returns outputs with a leading axis of lanes.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        loader: BatchLoader,
        parameters: Sequence[Tensor],
        forward: Callable[..., Any],
        *,
        vmap: Vmap | None = None,
    ) -> None:
        self._runtime = runtime
        self._loader = loader
        self._objectives = loader.recipe.objectives
        self._parameters = parameters
        self._forward = forward
        self._mixture = loader.recipe.mixture
        self._first: Tensor | None = None
        self._saw_nan: Tensor | None = None
        self._shares = dict.fromkeys(self._objectives, 1.0)
        self._vmap = vmap
        self._linear = LinearCalls(parameters) if vmap else None
        self.stacked = vmap is not None
        self.loss: Tensor | float = 0.0

    @property
    def first_losses(self) -> Tensor:
        """A (lanes, objectives) tensor, with NaN where the first step had no label.

        A stack cannot leave a batch out, so there a NaN of any step shows here.
        """
        assert self._first is not None
        if self._saw_nan is None:
            return self._first
        return self._first.masked_fill(self._saw_nan, math.nan)

    @torch.enable_grad()
    def __call__(self, step: int) -> Gradients:
        total, losses, shares = self._sum_over_pieces(step)
        if self._loader.spans[1:] and shares != self._shares:
            self._shares = shares  # each mean is over the pieces that have labels
            total, losses, _ = self._sum_over_pieces(step)
        if self._first is None:
            self._first = losses
            for at, name in enumerate(self._objectives):
                if not shares[name]:
                    losses[:, at] = math.nan
        if self._mixture:
            pairs = zip(total, self._mixture.gradients, strict=True)
            return [None if g is None else scaled(g, factor) for g, factor in pairs]
        return total

    def _sum_over_pieces(self, step: int) -> tuple[Gradients, Tensor, dict[str, float]]:
        """Return the gradients, the losses, and the share of the rows that each loss counts."""
        total: Gradients = [None] * len(self._parameters)
        parts: list[Tensor] = []
        shares, self.loss = dict.fromkeys(self._objectives, 1.0), 0.0
        skipped = dict.fromkeys(self._objectives, 0)
        for piece in self._loader.pieces(step):
            if self.stacked:
                piece = piece.by_lane()
            args, kwargs = self._runtime.call(piece.batch, self._objectives)
            with self._linear or nullcontext():
                output = self._forward(piece, *args, **kwargs)
            losses = []
            for name in self._objectives:
                if (loss := self._loss(name, output, piece)) is None:
                    skipped[name] += piece.shape[1]
                    shares[name] = 1 - skipped[name] / self._loader.width
                    loss = torch.zeros(1, device=self._runtime.device)
                losses.append(loss)
            del output  # unless the graph holds it, the backward pass has its memory
            if self._first is None or not parts:
                parts.append(torch.stack(losses, -1).detach())
            if self._mixture:
                every = torch.stack(losses)
                every = every.to(torch.promote_types(every.dtype, torch.float32))
                mean = every.new_tensor(self._mixture.weights) @ every
            else:
                mean = losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
            if self._runtime.stepping.is_own:
                self.loss = self.loss + mean.detach().sum()
            if mean.requires_grad:
                total = list(map(added, total, self._gradients(mean.sum())))
        return total, torch.stack(parts).sum(0) if parts[1:] else parts[0], shares

    def _gradients(self, loss: Tensor) -> Gradients:
        if self._linear:
            return self._linear.gradients(loss)
        if not self._runtime.calls_backward:
            return torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        found = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        return found

    def _loss(self, name: str, output: Any, piece: Piece) -> Tensor | None:
        """Return each lane's part of its mean loss that falls on this piece."""
        if name in self._runtime.custom:
            if (value := self._own_loss(name, output, piece)) is None:
                return None
            return value * (piece.shape[1] * piece.share / (self._shares[name] or 1))
        prediction = prediction_of(output, name).reshape(*piece.shape, -1)
        if prediction.itemsize < 4:  # half precision cannot hold every label
            prediction = prediction.float()
        label = piece.labels[name].to(prediction.dtype)
        row_loss = ROW_LOSSES[self._runtime.task.specs[name].kind]
        return (row_loss(prediction, label.nan_to_num()) * piece.weights[name]).sum(-1)

    def _own_loss(self, name: str, output: Any, piece: Piece) -> Tensor | None:
        objective, is_users = self._runtime.custom[name], self._runtime.is_users(name)
        if self._vmap:
            value: Tensor = self._vmap(objective.loss)(output, piece.batch).reshape(piece.shape[0])
            if is_users:
                is_nan = value.isnan()[:, None]
                self._saw_nan = is_nan if self._saw_nan is None else self._saw_nan | is_nan
            return value
        value = self._one_number(f"The loss of {name}", objective.loss(output, piece.batch))
        if is_users and has_no_label(objective, value.item(), output, piece.batch):
            return None
        if objective.penalty:
            penalty = objective.penalty(self._runtime.replica.module)
            return value + self._one_number(f"The penalty of {name}", penalty)
        return value

    def _one_number(self, what: str, value: Any) -> Tensor:
        if isinstance(value, int | float):
            value = torch.tensor(float(value))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(f"{what} must return one number: a mean over rows, as a tensor.")
        return value.reshape(1).to(self._runtime.device)
