"""Random numbers in a stack. Each lane gets those that it would draw if it trained alone."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpareto.core.seeds import derive
from fedpareto.core.torch_private import (
    DispatchMode,
    argument_names,
    changes_its_input,
    tree_map,
)

_GENERATOR_LOCK = threading.Lock()
"""Torch has one generator for all threads."""


class LaneDraws(DispatchMode):
    """Takes each random operation of a `vmap` lane by lane, from that lane's own stream.

    Under `vmap`, such an operation comes with a leading axis of lanes. Any other is refused.
    """

    def __init__(self, seeds: Sequence[tuple[int | str, ...]], device: torch.device) -> None:
        super().__init__()
        self._default = default_generator(device)
        self._generators = [
            torch.Generator(self._default.device).manual_seed(derive(*seed)) for seed in seeds
        ]

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Like `torch.vmap`, for a function that may draw."""

        def stacked(*arguments: Any) -> Any:
            with self, _DropoutInMemoryOrder():
                return torch.vmap(function, randomness="different")(*arguments)

        return stacked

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


class _DropoutInMemoryOrder(TorchFunctionMode):
    """On a CPU, dropout fills its mask in the order of its input's memory, but not under `vmap`.

    That matters for a transposed input, such as the output of an attention layer.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and not kwargs["inplace"]:
            [x] = args
            kept = 1 - kwargs["p"]
            differs_by_lane = debug_unwrap(x) is not x
            if 0 < kept < 1 and x.is_cpu and differs_by_lane:
                return x * torch.empty_like(x).bernoulli_(kept).div_(kept)
        return func(*args, **kwargs)


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that torch draws from on a device."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
