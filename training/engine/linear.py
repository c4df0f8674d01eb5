"""Linear layers in a stack of the user's model. Their weights' gradients are never worked out.

A step adds the product of a layer's slopes and inputs straight to the weight, as in a dense stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpareto.core.torch_private import as_batched, as_unbatched, vmap_level

from .outer import Gradients, Outer, added
from .stacking import LEVEL


@dataclass(frozen=True)
class LinearCall:
    """`weight` is a place among the parameters. `inputs` go by lane, row and feature."""

    weight: int
    inputs: Tensor
    outputs: GradientEdge


class LinearCalls(TorchFunctionMode):
    """Under `vmap`, takes over each call of `linear` on one of these stacked parameters.

    Any other use of such a weight stays with autograd, and `gradients` adds the two.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters
        self._places = {id(parameter): at for at, parameter in enumerate(parameters)}
        self._calls: list[LinearCall] = []
        self._zero = parameters[0].new_zeros((), requires_grad=True)
        """Brings outputs into the graph that nothing else would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and self._may_take_over(*args):
            return self._linear(*args)
        return func(*args, **kwargs or {})

    def gradients(self, loss: Tensor) -> Gradients:
        """Differentiate a loss on the calls since the last time."""
        calls = self._calls
        self._calls = []
        targets: list[Any] = [*self._parameters, *(call.outputs for call in calls)]
        found = torch.autograd.grad(loss, targets, allow_unused=True)
        count = len(self._parameters)
        gradients: list[Tensor | Outer | None] = list(found[:count])
        for call, slopes in zip(calls, found[count:], strict=True):
            if slopes is not None:
                gradients[call.weight] = added(gradients[call.weight], Outer(slopes, call.inputs))
        return gradients

    def _may_take_over(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        if not torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ["cpu", "cuda"])):
            return False
        is_stacked = id(debug_unwrap(weight, recurse=False)) in self._places
        is_plain = weight.dim() == 2 and (bias is None or bias.dim() == 1) and x.numel() > 0
        return is_stacked and is_plain and vmap_level() == LEVEL

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        place = self._places[id(debug_unwrap(weight, recurse=False))]
        weights = self._parameters[place].detach()
        by_lane = as_unbatched(x, LEVEL, len(weights))
        inputs = by_lane.reshape(len(weights), -1, weights.shape[2])
        outputs = inputs.bmm(weights.mT)
        if bias is not None:
            outputs = outputs.add_(as_unbatched(bias, LEVEL, len(weights)).unsqueeze(1))
        if not outputs.requires_grad:
            outputs = outputs.add_(self._zero)
        # The inputs may be a view of a parameter, which takes its step before this weight does.
        kept = inputs.detach().clone() if self._is_a_parameter(inputs) else inputs.detach()
        self._calls.append(LinearCall(place, kept, get_gradient_edge(outputs)))
        if by_lane.dim() != 3:
            outputs = outputs.view(*by_lane.shape[:-1], -1)
        return as_batched(outputs, LEVEL)

    def _is_a_parameter(self, tensor: Tensor) -> bool:
        memory = tensor.untyped_storage().data_ptr()
        return any(memory == own.untyped_storage().data_ptr() for own in self._parameters)
