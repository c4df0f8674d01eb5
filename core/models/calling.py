"""How a batch becomes the arguments of a model's `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

Call = tuple[tuple[Any, ...], dict[str, Any]]


def inputs_of(batch: Any) -> Any:
    """Return the part of a batch that goes into the model."""
    if isinstance(batch, Mapping):
        return batch.get("x", batch)
    is_row = isinstance(batch, tuple | list) and not isinstance(batch, nn.utils.rnn.PackedSequence)
    return batch[0] if is_row else batch


class Caller:
    """Fits inputs to one model's signature and types.

    While it `casts`, a float input of a type that the model lacks gets the model's type.
    """

    def __init__(self, model: nn.Module, *, casts: bool) -> None:
        self.casts = casts
        self._names, self._required, self._takes_any = _signature(model)
        floats = [p.dtype for p in model.parameters() if p.is_floating_point()]
        trained = [p.dtype for p in model.parameters() if p.requires_grad and p.dtype in floats]
        self._kept = {*floats, *(b.dtype for b in model.buffers() if b.itemsize < 4)}
        wide = [dtype for dtype in trained + floats if dtype.itemsize >= 4]
        self._cast = next(iter(wide or floats), None)

    def for_batch(self, batch: Any) -> Call:
        """A mapping is passed as keywords, unless it has the one input under "x"."""
        if isinstance(batch, Mapping):
            several = len(self._required) > 1 and all(name in batch for name in self._required)
            if "x" not in batch or several:
                return self._keywords(batch)
        elif type(batch) in (tuple, list) and isinstance(batch[0], Tensor):
            parts = tuple(batch[: len(self._required)])
            if len(parts) == len(self._required) > 1:
                return parts, {}
        return self.for_input(inputs_of(batch))

    def for_input(self, x: Any) -> Call:
        """A nest is one argument, unless `forward` asks for its parts."""
        if isinstance(x, Tensor):
            foreign = self.casts and x.is_floating_point() and x.dtype not in self._kept
            return (x.to(self._cast) if foreign and self._cast else x,), {}
        if isinstance(x, Mapping):
            named = [key for key in x if key in self._names]
            if (len(named) == len(x) and named != ["x"]) or len(named) > 1:
                return self._keywords(x)
        elif type(x) in (tuple, list) and 1 < len(self._required) <= len(x):
            return tuple(x), {}
        return (x,), {}

    def _keywords(self, batch: Mapping[str, Any]) -> Call:
        """Leave out the keys, such as labels, that `forward` does not take."""
        taken = {key: batch[key] for key in batch if self._takes_any or key in self._names}
        return ((), taken) if taken else ((batch,), {})


def _signature(model: nn.Module) -> tuple[list[str], list[str], bool]:
    """Return the names that `forward` takes, those that it needs, and whether it takes others."""
    if isinstance(model.forward, torch.ScriptMethod):
        arguments = model.forward.schema.arguments[1:]
        needed = [a.name for a in arguments if not a.has_default_value()]
        return [a.name for a in arguments], needed, False
    found = inspect.signature(model.forward).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [p.name for p in named if p.default is p.empty]
    return [p.name for p in named], needed, any(p.kind == p.VAR_KEYWORD for p in found)
