"""Noticing that a model's code has written to its own tensors, in whatever way."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fedpareto.core.errors import UserError
from fedpareto.core.layout import as_real

_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteWatch:
    """Holds checksums of some named tensors, so that a large backbone needs no second copy.

    It goes by values, since torch does not count a write through `.data` or numpy. `tensors` is
    called anew each time, since one may have been replaced.
    """

    def __init__(self, tensors: Callable[[], Mapping[str, Tensor]]) -> None:
        self._tensors = tensors
        self._before = {name: _checksums(tensor) for name, tensor in tensors().items()}

    def first_changed(self) -> str | None:
        """Name a tensor that has other values than when the watch began."""
        now = self._tensors() if self._before else {}
        for name, before in self._before.items():
            if name not in now or not _checksums(now[name]).equal(before):
                return name
        return None


def frozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return those that must stay as they are.

    An embedding with `max_norm` is left out. It shortens a vector whenever it reads one, so its
    outputs are the same whether or not that write is kept.
    """
    renormed = {
        id(part.weight)
        for part in model.modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None
    }
    named = model.named_parameters()
    return {name: p for name, p in named if not p.requires_grad and id(p) not in renormed}


def frozen_was_written(name: str) -> UserError:
    return UserError(
        f"The model's code changes its frozen parameter {name}, which is neither averaged nor "
        "stored, so that change would be lost. Keep it in a buffer, with register_buffer."
    )


def _checksums(tensor: Tensor) -> Tensor:
    """Sum the numbers' bits along the rows and along the columns, which also shows a new order."""
    values = tensor.detach()
    if values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    if values.is_quantized or type(values) is not Tensor:
        values = values.dequantize()
    values = as_real(values)
    bits = values.view(_WHOLE_NUMBERS[values.itemsize]).squeeze()
    if bits.dim() < 2:
        return bits.flatten().clone()
    # In 64 bits, no sum of narrower numbers wraps around to its earlier value.
    grid = bits.flatten(1).long()
    if values.itemsize == 8:
        grid = grid + (grid >> 32)
    return torch.cat([grid.sum(0), grid.sum(1)])
