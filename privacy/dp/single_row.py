"""How torch's functions behave while the user's code works on a single row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .class_weights import ClassWeights

_FILLS = (torch.index_fill, Tensor.index_fill, Tensor.index_fill_)


class SingleRow(ClassWeights):
    """Within it, class weights have their effect, and an index stays inside its row.

    `torch.vmap` does not see to the latter. For an embedding or `index_fill` it joins the rows'
    tensors, so an index that is negative or too large would reach another row's.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            _require_in_range(args[0], len(args[1]))
        elif func is torch.embedding:
            given = dict(zip(("weight", "indices"), args, strict=False)) | kwargs
            _require_in_range(given["indices"], len(given["weight"]))
        elif func in _FILLS:
            return _fill(func, *args, **kwargs)
        elif func is functional.cross_entropy and _is_plain_entropy(*args, **kwargs):
            return _cross_entropy(*args, ignore_index=kwargs["ignore_index"])
        return super().__torch_function__(func, types, args, kwargs)


def _require_in_range(indices: Tensor, size: int) -> None:
    """No branch can read a value under vmap, but `gather` checks each index."""
    entries = torch.zeros(size, dtype=torch.bool, device=indices.device)
    entries.gather(0, indices.flatten().long())


def _fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    size = torch.atleast_1d(input).shape[dim]
    from_start = torch.where(index < 0, index + size, index)
    _require_in_range(from_start, size)
    return func(input, dim, from_start, value)


def _is_plain_entropy(logits: Tensor, label: Tensor, **options: Any) -> bool:
    """Whether a call of `cross_entropy` has one class as its label, and no options to speak of."""
    unset = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    is_plain = unset and options["reduction"] == "mean" and not options["label_smoothing"]
    is_one_row = logits.shape[:-1] == label.shape == (1,)
    return is_plain and is_one_row and label.dtype == torch.int64 and logits.itemsize >= 4


def _cross_entropy(logits: Tensor, label: Tensor, *, ignore_index: int) -> Tensor:
    """Give what torch's own does, which vmap is slow to take apart. Without a label, it is NaN."""
    is_ignored = label == ignore_index
    picked = logits[0].log_softmax(0).gather(0, label.masked_fill(is_ignored, 0))
    return -picked.masked_fill(is_ignored, torch.nan)[0]
