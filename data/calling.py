"""How a batch becomes the arguments of a model's `forward`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedpareto.core.errors import listing
from fedpareto.core.torch_private import tree_map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]


def inputs_of(batch: Any) -> Any:
    """Return the part of a batch that goes into the model."""
    if isinstance(batch, Mapping):
        return batch.get("x", batch)
    is_row = isinstance(batch, tuple | list) and not isinstance(batch, nn.utils.rnn.PackedSequence)
    return batch[0] if is_row else batch


def without_gradients(model: Callable[..., Any], call: Call) -> Any:
    """Call a model under `no_grad`, unless its `forward` itself differentiates."""
    try:
        return model(*call[0], **call[1])
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        return tree_map_only(Tensor, Tensor.detach, model(*call[0], **call[1]))


class Advice(NamedTuple):
    """What to tell the user about the form of a batch: always, or only if the call fails."""

    warning: str = ""
    mend: str = ""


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

    def advice(self, batch: Any) -> Advice:
        args, kwargs = self.for_batch(batch)
        unused = [name for name in self._names[len(args) :] if name not in kwargs]
        nested = (
            'Make the input a dict of the arguments by name, as in ({"x": x, "mask": mask}, y).'
        )
        if isinstance(batch, Mapping):
            if args and args[0] is batch:
                return Advice(
                    mend=f"forward takes {listing(self._names)}, and the batch has "
                    f'{listing(map(str, batch))}. Name the input "x".'
                )
            unused = [name for name in unused if name in batch]
        elif unused and type(inputs_of(batch)) in (tuple, list) and len(args) == 1:
            return Advice(mend=nested)
        elif type(batch) not in (tuple, list) or len(batch) < len(args) + 2 or not args:
            return Advice()
        if not unused:
            return Advice()
        return Advice(
            f"forward's {listing(unused, 3)} gets nothing from the batch. If it should: {nested}"
        )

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
