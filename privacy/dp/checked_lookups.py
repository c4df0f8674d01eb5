"""The range of an embedding's indices, which `torch.vmap` does not always check."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class CheckedLookups(TorchFunctionMode):
    """Within it, an index beyond an embedding raises an error, as it does outside `torch.vmap`.

    Where each row has a table of its own, vmap joins the tables. An index beyond one row's table
    would then reach the next row's.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            _require_in_range(indices=args[0], weight=args[1])
        elif func is torch.embedding:
            given = dict(zip(("weight", "indices"), args, strict=False)) | kwargs
            _require_in_range(indices=given["indices"], weight=given["weight"])
        return func(*args, **kwargs)


def _require_in_range(*, indices: torch.Tensor, weight: torch.Tensor) -> None:
    """No branch can read a value under vmap, but `gather` checks each index."""
    entries = torch.zeros(len(weight), dtype=torch.bool, device=indices.device)
    entries.gather(0, indices.flatten().long())
