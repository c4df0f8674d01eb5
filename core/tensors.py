"""Tensors, for modules that must import without torch."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any


def returned_vector(found: Any, like: Tensor) -> Tensor:
    """Take what the user's function returned as a vector like this one, or raise ValueError."""
    import torch

    if not hasattr(found, "shape") or math.prod(found.shape) != len(like):
        shape = (
            f"shape {tuple(found.shape)}"
            if hasattr(found, "shape")
            else f"a {type(found).__name__}"
        )
        raise ValueError(f"it returned {shape}, where a tensor of shape ({len(like)},) is due")
    return torch.as_tensor(found).detach().reshape(-1).to(like.dtype)
