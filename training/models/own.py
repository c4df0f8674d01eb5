"""Making the user's module ready for a run: no wrapper around it, and every shape known."""

import itertools

import torch
from torch import nn

from fedpareto.core.errors import UserError
from fedpareto.core.torch_private import COMPILED

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile` or `DataParallel`, with its plain names."""
    if isinstance(model, _PARALLEL):
        return unwrapped(model.module)
    children = dict(model.named_children())
    if COMPILED in children:
        return unwrapped(children[COMPILED])
    for path, _ in reversed(list(model.named_modules(remove_duplicate=False))):
        if path.endswith(f".{COMPILED}"):
            model.set_submodule(path.removesuffix(f".{COMPILED}"), model.get_submodule(path))
    return model


def materialize(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Give lazy layers their shapes by a call on zeros. The server has no real rows."""
    if any(tensor.is_meta for tensor in model.parameters()):
        raise UserError("The model is on the meta device. Give it values, as `to_empty` does.")
    if not _lazy(model):
        return
    modes = {module: module.training for module in model.modules()}
    failure = ""
    for dtype in (torch.float32, torch.int64, torch.float64):
        if _lazy(model):
            try:
                with torch.no_grad():
                    model.eval()(torch.zeros(2, *shape, dtype=dtype))
            except Exception as error:
                failure = failure or f" ({type(error).__name__}: {error})"
    for module, training in modes.items():
        module.training = training
    name = _lazy(model)
    if name:
        raise UserError(
            f"The model's {name} is lazy, and a call on zeros of shape {(2, *shape)} did not "
            f"settle its shape{failure}. Call the model once on a batch before you hand it over."
        )


def _lazy(model: nn.Module) -> str | None:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None)
