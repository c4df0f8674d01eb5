"""Finding the buffers that training leaves alone, so that they travel once and not each round."""

import dis
import itertools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

import torch
from torch import Tensor, nn

from fedpareto.core.layout import tensors_of
from fedpareto.core.seeds import torch_seeded

from .copying import copy_of
from .modes import kept_in_eval, set_mode

LEAST_NUMBERS = 4096
"""A smaller buffer costs too little to be worth the guess."""


def constant_buffers(model: nn.Module, shape: tuple[int, ...]) -> set[str]:
    """Name the statistics of resting norm layers, and the large buffers that nothing writes to.

    The server has no real rows, so it goes by the modules' code and by a call on made-up ones.
    """
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase)]
    resting = {id(b) for m in kept_in_eval(model) if m in norms for b in m.buffers()}
    others = set(map(id, model.buffers())) - {id(b) for m in norms for b in m.buffers()}
    tensors = tensors_of(model)
    doubtful = {name for name, t in tensors.items() if id(t) in others and _is_worth_it(t)}
    if doubtful:
        written = {name for kind in set(map(type, model.modules())) for name in _written_by(kind)}
        doubtful = {name for name in doubtful if name.rpartition(".")[2] not in written}
    if doubtful:
        after = tensors_of(_after_a_call(model, shape))
        doubtful = {name for name in doubtful if is_unchanged(tensors[name], after[name])}
    return doubtful | {name for name, tensor in tensors.items() if id(tensor) in resting}


def is_unchanged(before: Tensor, after: Tensor) -> bool:
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    first, second = (t.contiguous().view(-1).view(torch.uint8) for t in (before, after))
    return first.equal(second.to(first.device))


def _is_worth_it(buffer: Tensor) -> bool:
    """An attention mask of any size is, since a reply must hold only finite numbers."""
    if buffer.layout != torch.strided or buffer.is_quantized:
        return False
    return buffer.numel() >= LEAST_NUMBERS or not (buffer.itemsize == 1 or buffer.isfinite().all())


def _written_by(kind: type) -> Iterator[str]:
    """Yield the attributes that a module's methods may write to, once it is built."""
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, method in vars(base).items():
            while hasattr(method, "__wrapped__"):
                method = method.__wrapped__
            if hasattr(method, "__code__") and not name.lstrip("_").startswith(("init", "reset")):
                yield from _written_in(method.__code__)


def _written_in(code: CodeType) -> Iterator[str]:
    """Take `self.a = …`, `self.a[…] = …`, `self.a.data = …` and `self.a.add_(…)` for writes."""
    steps = list(dis.get_instructions(code))
    for _, group in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        line = list(group)
        read = [step.argval for step in line if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        stored = [step.argval for step in line if step.opname == "STORE_ATTR"]
        by_index = any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in line)
        in_place = [at for at, name in enumerate(read) if name.endswith("_")]
        yield from stored
        yield from read if by_index or "data" in stored else read[: max(in_place, default=0)]


def _after_a_call(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    twin = copy_of(model, share_frozen=True)
    set_mode(twin, kept_in_eval(twin), training=True)
    with torch_seeded("constants"):
        for dtype in (torch.float32, torch.int64, torch.float64):
            with suppress(Exception):  # a model of other inputs is judged by its code alone
                twin((2 * torch.rand(2, *shape)).to(dtype))
                break
    return twin
