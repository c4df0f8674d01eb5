"""All that touches private names of torch, so that a new release can break only this module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "COMPILED",
    "DispatchMode",
    "accumulation_hooks",
    "argument_names",
    "as_batched",
    "as_unbatched",
    "changes_its_input",
    "copy_all",
    "gradient_hooks",
    "graph_mark",
    "graph_tensors",
    "has_backward_hooks",
    "has_forward_hooks",
    "inner_name",
    "is_batch_norm",
    "is_checkpointed",
    "is_convolution",
    "is_extra_state",
    "keeps_statistics",
    "outside_vmap",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "unsaved_buffers",
    "vmap_level",
    "write_count",
]

COMPILED = "_orig_mod"
"""The child in which `torch.compile` keeps the module that it wraps."""


class DispatchMode(TorchDispatchMode):
    """Sees each of torch's basic operations, after `vmap` has given it the axis of lanes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds


def argument_names(operation: Any) -> list[str]:
    """Name the arguments of an operation that a `DispatchMode` sees."""
    return [argument.name for argument in operation._schema.arguments]


def changes_its_input(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def inner_name(name: str) -> str:
    """Return the name that a wrapped module's tensor has in the module inside."""
    return name.replace(f"{COMPILED}.", "").removeprefix("module.")


def is_extra_state(name: str) -> bool:
    """Whether a key of a state_dict holds what `get_extra_state` returned."""
    return name.endswith("_extra_state")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def write_count(tensor: Tensor) -> int:
    """Count the writes in place to a tensor and its views. Writes through `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def keeps_statistics(module: nn.Module) -> bool:
    """Whether a layer is a BatchNorm or an InstanceNorm, which can have running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after this module's part of the backward pass."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after this module's own `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return this module's own buffers that were registered with `persistent=False`."""
    names = getattr(module, "_non_persistent_buffers_set", ())
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name in names}


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """List what was given to `tensor.register_hook`, in order."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """List what was given to `tensor.register_post_accumulate_grad_hook`, in order."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def graph_tensors(result: Tensor) -> Iterator[Tensor]:
    """Yield the leaves of a result's graph, and the tensors that it keeps for the backward pass."""
    for node in _nodes(result, since=0):
        if hasattr(node, "variable"):
            yield node.variable
        for saved in _saved_by(node):
            if isinstance(saved.data, Tensor):
                yield saved.data


def graph_mark() -> int:
    """Mark this moment in the graphs that this thread builds, for `is_checkpointed`."""
    return torch._C._autograd._get_sequence_nr()


def is_checkpointed(result: Tensor, since: int) -> bool:
    """Whether the backward pass may compute again some of what led to a result since a mark."""
    for node in _nodes(result, since):
        if node.name() == "CheckpointFunctionBackward":
            return True
        if any(saved.unpack_hook is not None for saved in _saved_by(node)):
            return True
    return False


def _nodes(result: Tensor, since: int) -> Iterator[Any]:
    waiting: list[Any] = [result.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() >= since:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node


def _saved_by(node: Any) -> Iterator[Any]:
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name)
        yield from saved if isinstance(saved, tuple) else [saved]


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def vmap_level() -> int:
    """Tell how deep this call is in `torch.vmap` and the other transforms of `torch.func`."""
    return torch._C._functorch.maybe_current_level() or 0


@contextmanager
def outside_vmap() -> Iterator[None]:
    """Run a block on plain tensors, unseen by a running `torch.vmap` and by any mode."""
    with (
        temporarily_clear_interpreter_stack(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        yield


def as_batched(tensor: Tensor, level: int) -> Tensor:
    """Hand a tensor to the running `torch.vmap` of a level, which maps over its first axis."""
    return torch._C._functorch._add_batch_dim(tensor, 0, level)


def as_unbatched(tensor: Tensor, level: int, size: int) -> Tensor:
    """Take a tensor out of the running `torch.vmap` of a level, with a first axis of `size`."""
    return torch._C._functorch._remove_batch_dim(tensor, level, size, 0)
