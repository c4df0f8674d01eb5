"""Clipping for the built-in dense models, without forming any row's gradient (Goodfellow, 2015).

A row's gradient of a linear layer is δ aᵀ, where a is its input and δ the slope at its output.
So its length is ‖δ‖ ‖a‖, and the clipped sum is one product of matrices.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.layout import ModelState
from fedpareto.data.rows import Index, Store
from fedpareto.objectives.losses import ROW_LOSSES
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.models import MultiHead

from .per_row import Batch, PerRow, Weights
from .units import Units, clip_factors

Layer = tuple[int, Tensor, Tensor]
"""The place of a layer's weight among the parameters, with each row's a and δ."""


def is_dense(runtime: ModelRuntime) -> bool:
    model = runtime.replica.module
    built_in = all(spec.kind in ROW_LOSSES for spec in runtime.task.objectives)
    return (
        isinstance(model, MultiHead) and model.is_dense and built_in and not runtime.has_users_code
    )


class DensePerRow(PerRow):
    def gradients(self, index: Index, weights: Weights) -> Tensor:
        layers = self._layers(index, weights)
        vectors = layers[0][1].new_zeros(len(index), self.segment.size)
        views = self.segment.views(vectors)
        for at, a, delta in layers:
            torch.mul(delta[:, :, None], a[:, None, :], out=views[at])
            views[at + 1].copy_(delta)
        return vectors

    def clipped_sum(
        self, units: Units, weights: Weights, factors: Sequence[float], bound: float
    ) -> Tensor:
        if not units.are_rows:
            return super().clipped_sum(units, weights, factors, bound)
        total = torch.zeros(self.segment.size, dtype=self.segment.dtype, device=self.runtime.device)
        views, most = self.segment.views(total), self.runtime.piece_rows
        for index in np.split(units.index, range(most, len(units.index), most)):
            layers = self._layers(index, weights) if len(index) else []
            # All heads have one input, which is measured and cleaned once.
            inputs = {id(a): a for _, a, _ in layers}
            lengths = {key: _squares(a) for key, a in inputs.items()}
            inputs = {key: a.nan_to_num(0, 0, 0) for key, a in inputs.items()}
            squares = sum(
                _squares(delta) * (factors[at] ** 2 * lengths[id(a)] + factors[at + 1] ** 2)
                for at, a, delta in layers
            )
            scales = clip_factors(torch.as_tensor(squares).sqrt(), bound)
            for at, a, delta in layers:
                clipped = (delta * scales[:, None]).nan_to_num_(0, 0, 0)
                views[at].addmm_((clipped * factors[at]).to(a.dtype).T, inputs[id(a)])
                views[at + 1].add_(clipped.sum(0), alpha=factors[at + 1])
        return total

    def _layers(self, index: Index, weights: Weights) -> list[Layer]:
        model, batch = self.runtime.replica.module, self.batch(index)
        assert isinstance(model, MultiHead)
        seen, a = list[Layer](), self.runtime.call(batch.items, [])[0][0]
        for part in model.trunk.children():
            before, a = a, part(a)
            if isinstance(part, nn.Linear):
                seen.append((2 * len(seen), before, a))
        if (mask := self.dropout_mask(len(index))) is not None:
            a = a * mask
        depth, losses = len(seen), []
        for name, weight in weights.items():
            output = model.heads[place := model.objectives.index(name)](a)
            seen.append((2 * (depth + place), a, output))
            losses.append(weight * self.losses(name, {name: output}, batch))
        slopes = torch.autograd.grad(torch.stack(losses).sum(), [output for _, _, output in seen])
        plain = {id(a): a.detach() for _, a, _ in seen}
        return [(at, plain[id(a)], delta) for (at, a, _), delta in zip(seen, slopes, strict=True)]

    def can_stack(self, made_up: Batch, weights: Weights) -> bool:
        return True


def per_row_of(runtime: ModelRuntime, store: Store, initial: ModelState, *, stacks: bool) -> PerRow:
    """Choose the quickest way to each row's gradient that fits the model."""
    kind = DensePerRow if is_dense(runtime) else PerRow
    return kind(runtime, store, initial, stacks=stacks)


def _squares(rows: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).square_()
    return squares
