"""All that touches private names of torch, so that a new release can break only this module."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "COMPILED",
    "DispatchMode",
    "accumulation_hooks",
    "argument_names",
    "as_mapped",
    "changes_its_input",
    "copy_all",
    "gradient_hooks",
    "graph_mark",
    "graph_tensors",
    "has_forward_hooks",
    "inner_name",
    "is_batch_norm",
    "is_checkpointed",
    "is_convolution",
    "is_extra_state",
    "is_mapped",
    "keeps_statistics",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "unsaved_buffers",
    "with_lanes_first",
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


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor has an axis of lanes from the outermost `vmap`, and no other transform."""
    return _functorch.is_batchedtensor(tensor) and _functorch.maybe_get_level(tensor) == 1


def with_lanes_first(mapped: Tensor) -> Tensor:
    """Return the plain tensor behind one that `is_mapped`."""
    plain: Tensor = _functorch.get_unwrapped(mapped)
    axis = _functorch.maybe_get_bdim(mapped)
    return plain.movedim(axis, 0) if axis else plain


def as_mapped(by_lane: Tensor) -> Tensor:
    """Undo `with_lanes_first`."""
    return _functorch._add_batch_dim(by_lane, 0, 1)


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
