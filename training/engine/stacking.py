"""One forward pass for a stack of models. Inputs and outputs have a leading axis of lanes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedpareto.training.models import MultiHead


def with_parameters(module: nn.Module, values: dict[str, Tensor]) -> Callable[..., Any]:
    """Return the module's forward pass on other parameters, which need only one name each.

    `functional_call`'s own tying leaves them behind in a layer that the model holds twice.
    """
    named = dict(module.named_parameters(remove_duplicate=False))
    by_tensor = {id(named[name]): value for name, value in values.items()}
    places = {
        name: by_tensor[id(tensor)]
        for path, part in module.named_modules()
        for name, tensor in part.named_parameters(path, recurse=False, remove_duplicate=False)
        if id(tensor) in by_tensor
    }
    return lambda *args, **kwargs: functional_call(module, places, args, kwargs, tie_weights=False)


def stacked_forward(module: nn.Module, parameters: dict[str, Tensor]) -> Callable[..., Any]:
    """Return forward(x, mask, *rest) of the models whose stacked parameters are given."""
    if isinstance(module, MultiHead) and module.is_dense:
        silu = any(isinstance(layer, nn.SiLU) for layer in module.trunk.children())
        activation = nn.functional.silu if silu else torch.relu_
        return partial(_dense, list(parameters.values()), module.objectives, activation)

    def forward(x: Tensor, mask: Tensor | None, *rest: Any) -> Any:
        def one_lane(weights: dict[str, Tensor], rows: Tensor, more: dict[str, Tensor]) -> Any:
            return with_parameters(module, weights)(rows, *rest, **more)

        return torch.vmap(one_lane)(parameters, x, {} if mask is None else {"mask": mask})

    return forward


def _dense(
    tensors: Sequence[Tensor],
    objectives: list[str],
    activation: Callable[[Tensor], Tensor],
    x: Tensor,
    mask: Tensor | None,
    only: Sequence[str] = (),
) -> dict[str, Tensor]:
    """The built-in dense models under autograd, as own losses need, at half of vmap's cost.

    Rows run along the last axis, so that a weight's gradient comes in the weight's own order.
    """
    layers = list(zip(tensors[::2], tensors[1::2], strict=True))
    depth = len(layers) - len(objectives)
    heads = dict(zip(objectives, layers[depth:], strict=True))
    columns = x.flatten(2).mT
    for weight, bias in layers[:depth]:
        columns = activation(torch.baddbmm(bias.unsqueeze(2), weight, columns))
    if mask is not None:
        columns = columns * mask.mT
    return {
        name: torch.baddbmm(heads[name][1].unsqueeze(2), heads[name][0], columns).mT
        for name in only or objectives
    }
