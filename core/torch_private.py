"""All that touches private names of torch, so that a new release can break only this module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "COMPILED",
    "copy_all",
    "inner_name",
    "is_batch_norm",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

COMPILED = "_orig_mod"
"""The child in which `torch.compile` keeps the module that it wraps."""


def inner_name(name: str) -> str:
    """Return the name that a wrapped module's tensor has in the module inside."""
    return name.replace(f"{COMPILED}.", "").removeprefix("module.")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)
