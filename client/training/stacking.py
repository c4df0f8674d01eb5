"""One forward pass for a stack of models. Inputs and outputs have a leading axis of lanes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedpareto.core.models import MultiHead


def stacked_forward(
    module: nn.Module, parameters: dict[str, Tensor], *, tied: bool
) -> Callable[..., Any]:
    """Return the forward function of the models whose stacked parameters are given."""
    if isinstance(module, MultiHead) and module.is_dense:
        return partial(_dense, list(parameters.values()), module.objectives)

    def forward(x: Tensor, *rest: Any) -> Any:
        def one_lane(weights: dict[str, Tensor], rows: Tensor) -> Any:
            return functional_call(module, weights, (rows, *rest), tie_weights=tied)

        return torch.vmap(one_lane)(parameters, x)

    return forward


def _dense(
    tensors: Sequence[Tensor], objectives: list[str], x: Tensor, only: Sequence[str] = ()
) -> dict[str, Tensor]:
    """The built-in linear and mlp models, at about half of vmap's cost.

    Rows run along the last axis, so that a weight's gradient comes in the weight's own order.
    """
    layers = list(zip(tensors[::2], tensors[1::2], strict=True))
    depth = len(layers) - len(objectives)
    heads = dict(zip(objectives, layers[depth:], strict=True))
    columns = x.flatten(2).mT
    for weight, bias in layers[:depth]:
        columns = torch.baddbmm(bias.unsqueeze(2), weight, columns).relu_()
    return {
        name: torch.baddbmm(heads[name][1].unsqueeze(2), heads[name][0], columns).mT
        for name in only or objectives
    }
