"""Choosing the buffers that travel once and not in each round.

The choice only saves traffic. A buffer that is not chosen is averaged, which is always right, and
a client checks the chosen ones each time it has trained.
"""

from functools import partial

import torch
from torch import Tensor, nn

from fedpareto.core.layout import tensors_of
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.torch_private import keeps_statistics, write_count

from .copying import copy_of
from .modes import kept_in_eval, set_mode
from .writes import WriteWatch, frozen_parameters, frozen_was_written

LEAST_NUMBERS = 4096
"""A smaller buffer costs little to average."""
TRIAL_CALLS = 10
"""Enough to see a queue or a codebook that is written only every few steps."""


def constant_buffers(model: nn.Module, shape: tuple[int, ...], *, trial: bool = True) -> set[str]:
    """Name the buffers that count as frozen, for a model whose rows have this shape.

    They are the statistics of norm layers in `eval()`, and the large or infinite buffers that
    calls on made-up rows do not write to. The server has no real rows. Without a `trial`, or if
    the model takes no such rows, only the infinite ones of those count.
    """
    norms = list(filter(keeps_statistics, model.modules()))
    resting = [module for module in kept_in_eval(model) if module in norms]
    at_rest = {id(buffer) for module in resting for buffer in module.buffers()}
    statistics = {id(buffer) for module in norms for buffer in module.buffers()}
    others = set(map(id, model.buffers())) - statistics

    tensors = tensors_of(model)
    constants = {name for name, tensor in tensors.items() if id(tensor) in at_rest}
    candidates = {name: t for name, t in tensors.items() if id(t) in others and _is_costly(t)}
    if not candidates:
        return constants
    unwritten = _unwritten(model, shape, candidates) if trial else None
    if unwritten is None:
        unwritten = {name for name, tensor in candidates.items() if not _is_finite(tensor)}
    return constants | unwritten


def is_unchanged(before: Tensor, after: Tensor) -> bool:
    """Compare two tensors bit by bit, so that NaN equals itself."""
    if before.shape != after.shape or before.dtype != after.dtype:
        return False
    return _bytes_of(before).equal(_bytes_of(after).to(before.device))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _is_costly(buffer: Tensor) -> bool:
    """An attention mask of any size is, since a reply must hold only finite numbers."""
    if buffer.layout != torch.strided or buffer.is_quantized:
        return False
    return buffer.numel() >= LEAST_NUMBERS or not _is_finite(buffer)


def _is_finite(buffer: Tensor) -> bool:
    return buffer.itemsize == 1 or bool(buffer.isfinite().all())


def _unwritten(
    model: nn.Module, shape: tuple[int, ...], buffers: dict[str, Tensor]
) -> set[str] | None:
    """Name the buffers that the trial leaves alone. None if the model takes no such rows."""
    twin = copy_of(model, share_frozen=True)
    set_mode(twin, kept_in_eval(twin), training=True)
    before = tensors_of(twin)
    writes = {name: write_count(before[name]) for name in buffers}
    watch = WriteWatch(partial(frozen_parameters, twin))
    with torch_seeded("constants"):
        dtypes = (torch.float32, torch.int64, torch.float64)
        has_run = any(_takes_rows(twin, shape, dtype) for dtype in dtypes)
    written = watch.first_changed()
    if written:
        raise frozen_was_written(written)
    if not has_run:
        return None
    after = tensors_of(twin)
    return {
        name
        for name, buffer in buffers.items()
        if write_count(before[name]) == writes[name] and is_unchanged(buffer, after[name])
    }


def _takes_rows(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    try:
        for _ in range(TRIAL_CALLS):
            model((2 * torch.rand(2, *shape)).to(dtype))
    except Exception:  # each model refuses rows of another form in its own way
        return False
    return True
