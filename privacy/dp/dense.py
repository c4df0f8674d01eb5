"""Per-row gradients of the built-in dense models, as factors, from one plain pass over all rows.

These models and their losses are our own, and mix no rows. So they need no `torch.vmap`.
"""

import torch
from torch import Tensor, nn

from fedpareto.objectives.losses import ROW_LOSSES
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.models import MultiHead

from .made_up import ROWS
from .per_row import Batch, PerRow, Weights
from .row_gradients import Explicit, Gradients, OuterProducts, numbers_in


def is_dense(runtime: ModelRuntime) -> bool:
    model = runtime.replica.module
    built_in = all(spec.kind in ROW_LOSSES for spec in runtime.task.objectives)
    return (
        isinstance(model, MultiHead) and model.is_dense and built_in and not runtime.has_users_code
    )


class DensePerRow(PerRow):
    def try_stacking(self, made_up: Batch, weights: Weights) -> int:
        return max(numbers_in(self._stacked_gradients(made_up, weights)) // ROWS, 1)

    def _stacked_gradients(self, batch: Batch, weights: Weights) -> Gradients:
        model = self.runtime.replica.module
        assert isinstance(model, MultiHead)
        # By the place of each layer's weight among the parameters. Its bias comes next.
        inputs: dict[int, Tensor] = {}
        outputs: dict[int, Tensor] = {}
        features = self.runtime.call(batch.items, [])[0][0]
        for part in model.trunk.children():
            output = part(features)
            if isinstance(part, nn.Linear):
                at = 2 * len(inputs)
                inputs[at] = features
                outputs[at] = output
            features = output
        mask = self.dropout_mask(len(features))
        if mask is not None:
            features = features * mask

        depth = len(inputs)
        losses = []
        for name, weight in weights.items():
            head = model.objectives.index(name)
            at = 2 * (depth + head)
            inputs[at] = features
            outputs[at] = model.heads[head](features)
            losses.append(weight * self.losses(name, {name: outputs[at]}, batch))
        found = torch.autograd.grad(torch.stack(losses).sum(), list(outputs.values()))

        gradients: Gradients = {}
        for at, output_gradient in zip(outputs, found, strict=True):
            gradients[at] = OuterProducts(inputs[at].detach()[:, None], output_gradient[:, None])
            gradients[at + 1] = Explicit(output_gradient)
        return gradients
