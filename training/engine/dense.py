"""The built-in dense models with all heads as one layer, and their backward pass written out.

Every tensor has a leading axis of lanes, and then one of rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.task import Task
from fedpareto.data.rows import Index
from fedpareto.objectives.losses import ROW_LOSSES, row_slopes
from fedpareto.training.models import MultiHead

from .lanes import Recipe
from .outer import Outer

_RELU_BACKWARD = torch.ops.aten.threshold_backward.grad_input
_SILU_BACKWARD = torch.ops.aten.silu_backward.grad_input


@dataclass(frozen=True)
class Trace:
    """What the backward pass needs: each layer's inputs, and the trunk's outputs before SiLU."""

    inputs: list[Tensor]
    sums: list[Tensor]
    mask: Tensor | None

    def rows(self, chosen: Tensor) -> "Trace":
        """Take some rows of a trace without dropout."""
        inputs, sums = ([t.index_select(1, chosen) for t in ts] for ts in (self.inputs, self.sums))
        return Trace(inputs, sums, None)


class DenseModel:
    """Where a dense model's layers lie in its vector, and the two passes through them.

    `tensors` are a weight and a bias for each layer of the trunk, and last for the heads.
    """

    def __init__(self, task: Task, model: MultiHead) -> None:
        segment = task.layout.parameters
        depth = len(segment.slots) - 2 * len(model.objectives)
        self.objectives = list(task.specs)
        self.specs = task.objectives
        self.width = model.width
        shapes = [slot.shape for slot in segment.slots[:depth]]
        edges = list(itertools.accumulate(segment.sizes[:depth], initial=0))
        self.trunk = list(zip(edges[:-1], edges[1:], shapes, strict=True))
        """Where each tensor of the trunk starts and stops, and its shape."""
        self.heads_start = edges[-1]
        outputs = [spec.outputs for spec in self.specs]
        self._starts = np.cumsum([0, *outputs]) * (self.width + 1)
        self._silu = any(isinstance(layer, nn.SiLU) for layer in model.trunk.children())
        self.all_heads = Heads(self.specs)
        self.all_places = self.places(np.arange(len(self.specs))[None])

    def head_kind(self, recipe: Recipe) -> tuple[str, int] | None:
        """Return the kind and width of a lane's head, if it holds one alone and not all."""
        spec = self.specs[self.objectives.index(recipe.objectives[0])]
        return (spec.kind, spec.outputs) if recipe.sum_gradients else None

    def places(self, heads: Index) -> Index:
        """Say where some heads lie after the trunk: first all their weights, then their biases.

        `heads` has a row of objectives for each lane, and each column is of one width.
        """
        weights, biases = [], []
        for column in heads.T:
            outputs, starts = self.specs[column[0]].outputs, self._starts[column, None]
            weights.append(starts + np.arange(outputs * self.width))
            biases.append(starts + outputs * self.width + np.arange(outputs))
        return np.concatenate(weights + biases, 1)

    def as_layer(self, heads: Tensor) -> list[Tensor]:
        """Turn the numbers at `places` into one weight and one bias."""
        outputs = heads.shape[1] // (self.width + 1)
        weight, bias = heads.split([outputs * self.width, outputs], 1)
        return [weight.unflatten(1, (outputs, self.width)).contiguous(), bias.contiguous()]

    def features(self, tensors: Sequence[Tensor], x: Tensor, mask: Tensor | None) -> Trace:
        """Run the trunk. The last of the trace's inputs goes into the heads."""
        inputs, sums = [x], []
        for at in range(0, len(self.trunk), 2):
            summed = linear(inputs[-1], *tensors[at : at + 2])
            if self._silu:
                sums.append(summed)
                inputs.append(nn.functional.silu(summed))
            else:
                inputs.append(summed.relu_())
        if mask is not None:
            inputs[-1] = inputs[-1] * mask
        return Trace(inputs, sums, mask)

    def forward(
        self, tensors: Sequence[Tensor], x: Tensor, mask: Tensor | None
    ) -> tuple[Trace, Tensor]:
        """Run the trunk and the heads, and return the trace and the heads' outputs."""
        trace = self.features(tensors, x, mask)
        return trace, linear(trace.inputs[-1], *tensors[-2:])

    def backward(
        self, tensors: Sequence[Tensor], trace: Trace, slopes: Tensor
    ) -> list[Outer | Tensor]:
        """Return each tensor's gradient, given the loss's `slopes` at the heads' outputs."""
        gradients: list[Outer | Tensor] = []
        for layer, inputs in reversed(list(enumerate(trace.inputs))):
            gradients[:0] = Outer(slopes, inputs), slopes.sum(1)
            if layer:
                weight = tensors[2 * layer]  # for a single output, a product of matrices is slow
                slopes = slopes * weight if weight.shape[1] == 1 else slopes.bmm(weight)
                if trace.mask is not None and inputs is trace.inputs[-1]:
                    slopes *= trace.mask
                if self._silu:
                    _SILU_BACKWARD(slopes, trace.sums[layer - 1], grad_input=slopes)
                else:
                    _RELU_BACKWARD(slopes, inputs, 0, grad_input=slopes)
        return gradients


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A single output comes quicker as a row than as a column."""
    product = weight.bmm(x.mT).mT if weight.shape[1] == 1 else x.bmm(weight.mT)
    return product.add_(bias.unsqueeze(1))


class Heads:
    """Some objectives, whose outputs lie side by side. Neighbours of one kind take one call."""

    def __init__(self, specs: Sequence[ObjectiveSpec]) -> None:
        self.outputs = [spec.outputs for spec in specs]
        runs = itertools.groupby((spec.kind, spec.outputs) for spec in specs)
        self._runs = [(kind, len(list(run)), width) for (kind, width), run in runs]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's loss on each objective."""
        parts = self._parts(outputs, labels)
        return _joined([ROW_LOSSES[kind](prediction, y) for kind, prediction, y in parts])

    def slopes(self, outputs: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient at the outputs of the weighted sum of those losses."""
        parts = zip(self._parts(outputs, labels), self._by_run(weights), strict=True)
        return _joined([row_slopes(*part).mul_(w.unsqueeze(-1)).flatten(-2) for part, w in parts])

    def _parts(self, outputs: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        predictions = outputs.split_with_sizes([n * width for _, n, width in self._runs], -1)
        for (kind, *shape), p, y in zip(self._runs, predictions, self._by_run(labels), strict=True):
            yield kind, p.view(*p.shape[:-1], *shape), y

    def _by_run(self, columns: Tensor) -> Sequence[Tensor]:
        return columns.split_with_sizes([count for _, count, _ in self._runs], -1)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if parts[1:] else parts[0]
