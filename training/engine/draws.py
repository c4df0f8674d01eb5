"""Random numbers in a stack. Each lane gets those that it would draw if it trained alone."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpareto.core.seeds import derive
from fedpareto.core.torch_private import (
    DispatchMode,
    argument_names,
    as_batched,
    as_unbatched,
    changes_its_input,
    outside_vmap,
    tree_map,
    vmap_level,
)

from .stacking import LEVEL, Vmap

_GENERATOR_LOCK = threading.Lock()
"""Torch has one generator for all threads."""


class Draws(IntEnum):
    """What a step draws. A stack is quicker if it has only `functional.dropout` to look out for."""

    NOTHING = 0
    DROPOUT = 1
    ANYTHING = 2


def vmap_for(draws: Draws, seeds: Sequence[tuple[int | str, ...]], device: torch.device) -> Vmap:
    """Return a `vmap` under which each lane draws from the stream of its seed.

    A draw that it cannot take lane by lane raises an error.
    """
    if draws == Draws.NOTHING:
        return torch.vmap
    default = default_generator(device)
    generators = [torch.Generator(default.device).manual_seed(derive(*seed)) for seed in seeds]
    dropout = _DropoutByLane(generators)
    others = _DrawsByLane(generators, default) if draws == Draws.ANYTHING else None
    randomness = "different" if others else "error"

    def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
        def stacked(*arguments: Any) -> Any:
            with others or nullcontext(), dropout:
                return torch.vmap(function, randomness=randomness)(*arguments)

        return stacked

    return vmap


class _DropoutByLane(TorchFunctionMode):
    """Dropout as torch does it on a CPU: it fills a mask in the order of its input's memory."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            [x] = args
            if x.is_cpu and vmap_level() == LEVEL:
                mask = self._mask(x, kept=1 - kwargs["p"])
                return x.mul_(mask) if kwargs["inplace"] else x * mask
        return func(*args, **kwargs or {})

    def _mask(self, x: Tensor, kept: float) -> Tensor:
        masks = torch.empty_like(as_unbatched(x, LEVEL, len(self._generators)))
        with outside_vmap():
            for mask, generator in zip(masks.unbind(), self._generators, strict=True):
                mask.bernoulli_(kept, generator=generator)
        return as_batched(masks.div_(kept), LEVEL)


class _DrawsByLane(DispatchMode):
    """Takes a random operation apart, which `vmap` has given a leading axis of lanes."""

    def __init__(self, generators: Sequence[torch.Generator], default: torch.Generator) -> None:
        super().__init__()
        self._generators = generators
        self._default = default

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        lanes = zip(self._arguments_by_lane(func, args, kwargs), self._generators, strict=True)
        results = []
        if "generator" in argument_names(func):
            others = {name: value for name, value in kwargs.items() if name != "generator"}
            for arguments, generator in lanes:
                results.append(func(*arguments, **others, generator=generator))
        else:
            for arguments, generator in lanes:
                with self._as_default(generator):
                    results.append(func(*arguments, **kwargs))
        if changes_its_input(func):
            return args[0]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return tree_map(lambda *parts: torch.stack(parts), *results)

    @contextmanager
    def _as_default(self, generator: torch.Generator) -> Iterator[None]:
        """Let an operation that takes no generator draw from this one."""
        with _GENERATOR_LOCK:
            callers_state = self._default.get_state()
            self._default.set_state(generator.get_state())
            try:
                yield
            finally:
                generator.set_state(self._default.get_state())
                self._default.set_state(callers_state)

    def _arguments_by_lane(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[tuple[Any, ...]]:
        """Cut an operation's tensors, and the size that it is asked for, into one for each lane."""
        count = len(self._generators)
        columns: list[Sequence[Any]] = []
        leading_axes = set()
        for name, value in zip(argument_names(func), args, strict=False):
            if isinstance(value, Tensor):
                leading_axes.add(tuple(value.shape[:1]))
                columns.append(value.unbind())
            elif name == "size":
                leading_axes.add(tuple(value[:1]))
                columns.append([value[1:]] * count)
            else:
                columns.append([value] * count)
        has_more = any(isinstance(value, Tensor | torch.Generator) for value in kwargs.values())
        if leading_axes != {(count,)} or has_more:
            raise NotImplementedError(f"A stack cannot draw {func} lane by lane.")
        return list(zip(*columns, strict=True))


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that torch draws from on a device."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
