"""One forward pass for a stack of models. Inputs and outputs have a leading axis of lanes."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedpareto.core.layout import Segment
from fedpareto.training.models import MultiHead

Vmap = Callable[[Callable[..., Any]], Callable[..., Any]]
LEVEL = 1
"""That of the `vmap` over lanes. A transform in the user's own code would be deeper."""

# A stack may use an operation that vmap takes lane by lane. The user can do nothing about that.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")


def with_parameters(module: nn.Module, values: dict[str, Tensor]) -> Callable[..., Any]:
    """Return the module's forward pass on other parameters, which need only one name each."""
    places = {place: values[name] for place, name in _places_of(module, values).items()}
    return lambda *args, **kwargs: functional_call(module, places, args, kwargs, tie_weights=False)


def _places_of(module: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Find each place that holds one of the named tensors, and give that tensor's name for it.

    `functional_call`'s own tying leaves tensors behind in a layer that the model holds twice.
    """
    named = dict(_named_tensors(module, "", recurse=True))
    by_tensor = {id(named[name]): name for name in names}
    return {
        place: by_tensor[id(tensor)]
        for path, part in module.named_modules()
        for place, tensor in _named_tensors(part, path, recurse=False)
        if id(tensor) in by_tensor
    }


def _named_tensors(module: nn.Module, path: str, *, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(path, recurse, remove_duplicate=False)
    yield from module.named_buffers(path, recurse, remove_duplicate=False)


def stacked_parameters(module: nn.Module, segment: Segment, vectors: Tensor) -> dict[str, Tensor]:
    """Turn the lanes' vectors into tensors to train, each in memory of its own.

    A linear layer's weight lies by columns, which is the order that its gradient comes in.
    """
    linear = {f"{path}.weight" for path, part in module.named_modules() if type(part) is nn.Linear}
    is_dense = isinstance(module, MultiHead) and module.is_dense
    parameters = {}
    for slot, view in zip(segment.slots, segment.views(vectors), strict=True):
        if slot.name in linear and not is_dense:
            parameters[slot.name] = view.mT.contiguous().mT.detach().requires_grad_()
        else:
            parameters[slot.name] = view.contiguous().detach().requires_grad_()
    return parameters


class StackedModel:
    """A model whose `parameters` and `buffers` have a leading axis of lanes.

    After a call, `buffers` holds what each lane's forward pass has made of its own.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        parameters: dict[str, Tensor],
        buffers: dict[str, Tensor],
        vmap: Vmap,
    ) -> None:
        self.buffers = buffers
        self._module = module
        self._parameters = parameters
        self._places = _places_of(module, [*parameters, *buffers])
        self._vmap = vmap

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if isinstance(module, MultiHead) and module.is_dense:
            return _dense(module, list(self._parameters.values()), *args, **kwargs)
        heads: tuple[Any, ...] = ()
        if isinstance(module, MultiHead):  # their names are the same for all lanes
            heads = args[1:]
            args = args[:1]

        def one_lane(tensors: dict[str, Tensor], named: dict[str, Any], *inputs: Any) -> Any:
            places = {place: tensors[name] for place, name in self._places.items()}
            output = functional_call(module, places, inputs + heads, named, tie_weights=False)
            # `places` now has the new tensor of a buffer that `forward` has assigned to.
            return output, {name: places[name] for name in self.buffers}

        output, buffers = self._vmap(one_lane)(self._parameters | self.buffers, kwargs, *args)
        self.buffers = {name: buffer.detach().contiguous() for name, buffer in buffers.items()}
        return output


def _dense(
    module: MultiHead,
    tensors: Sequence[Tensor],
    x: Tensor,
    only: Sequence[str] = (),
    mask: Tensor | None = None,
) -> dict[str, Tensor]:
    """The built-in dense models under autograd, as own losses need, at half of vmap's cost.

    Rows run along the last axis, so that a weight's gradient comes in the weight's own order.
    """
    silu = any(isinstance(layer, nn.SiLU) for layer in module.trunk.children())
    activation = nn.functional.silu if silu else torch.relu_
    objectives = module.objectives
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
