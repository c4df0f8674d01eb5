"""The functions that a model holds and that refer back to it, such as a hook that uses `self`.

`deepcopy` does not copy a function, so in a copy of the model it would act on the original. The
copy therefore runs it in the original, whose parts have the copy's attributes until it returns.
"""

import copy
import functools
import gc
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import (
    BuiltinFunctionType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedpareto.core.errors import UserError
from fedpareto.core.torch_private import graph_mark, is_checkpointed, tree_leaves

Memo = dict[int, Any]
"""As in `copy.deepcopy`: each object's copy, by the id of the original."""

ORIGINALS_LOCK = threading.RLock()
"""Held while an original has a copy's attributes, and by whoever must not see it so."""

_NO_PARTS = (str, bytes, int, float, NoneType, type, ModuleType, FrameType, GeneratorType)
_CONTAINERS = (Tensor, np.ndarray, dict, list, set, deque)


class Redirected:
    """A function that acts on the copies of the `originals` that it refers to."""

    def __init__(self, function: Callable[..., Any], originals: list[Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.originals = originals
        self.copies = originals

    def point_at_copies(self, memo: Memo) -> None:
        self.copies = [memo.get(id(original), original) for original in self.originals]

    def __deepcopy__(self, memo: Memo) -> "Redirected":
        twin = Redirected(self.function, self.originals)
        memo[id(self)] = twin
        twin.copies = [copy.deepcopy(part, memo) for part in self.copies]
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for original, twin in zip(self.originals, self.copies, strict=True):
            if original is twin and isinstance(original, nn.Module):
                raise self._refusal(f"holds a {type(original).__name__} that has no copy")
        mark = graph_mark()
        with ORIGINALS_LOCK, self._with_the_copies_attributes():
            self._require_same_containers()
            result = self.function(*args, **kwargs)
            self._require_same_containers()
        self._require_no_second_run(result, mark)
        return result

    def _require_no_second_run(self, result: Any, mark: int) -> None:
        """Checkpointing computes again in the backward pass, when the original is itself again."""
        if any(isinstance(original, nn.Module) for original in self.originals):
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and is_checkpointed(tensor, since=mark):
                    raise self._refusal("uses checkpointing")

    @contextmanager
    def _with_the_copies_attributes(self) -> Iterator[None]:
        pairs = [(original, twin) for original, twin in self._pairs() if _has_attributes(original)]
        own_attributes = [vars(original) for original, _ in pairs]
        try:
            for original, twin in pairs:
                object.__setattr__(original, "__dict__", vars(twin))
            yield
        finally:
            for (original, _), attributes in zip(pairs, own_attributes, strict=True):
                object.__setattr__(original, "__dict__", attributes)

    def _require_same_containers(self) -> None:
        """A tensor or a list cannot stand for its copy, unless both hold the same."""
        for original, twin in self._pairs():
            if not _has_attributes(original) and not _holds_the_same(original, twin):
                raise self._refusal(f"holds a {type(original).__name__} of it that changes")

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        for original, twin in zip(self.originals, self.copies, strict=True):
            if original is not twin:
                yield original, twin

    def _refusal(self, cause: str) -> UserError:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        return UserError(
            f"Clients train copies of the model. Its function {name} refers to the original, and "
            f"{cause}. Make it a method of a module, and reach each part through self."
        )


def redirections(model: nn.Module, hooks: Collection[Callable[..., Any]]) -> dict[int, Redirected]:
    """Wrap each of a model's functions, and each of the `hooks`, that refers to a part of it.

    Returns:
        The wrappers by the id of their function, to be put into the memo of `deepcopy`.
    """
    held = list(_walk([model], stop_at=lambda part: isinstance(part, FunctionType)))
    parts = {id(part) for part in held if not _only_refers(part)}

    def parts_behind(function: object) -> list[Any]:
        found = _walk([function], stop_at=lambda part: id(part) in parts)
        return [part for part in found if id(part) in parts]

    functions: list[Any] = [part for part in held if isinstance(part, FunctionType)]
    # `deepcopy` binds a method to the copy, which is enough unless it is also a closure.
    functions += [m for m in held if isinstance(m, MethodType) and parts_behind(m.__func__)]
    functions += [hook for hook in hooks if id(hook) not in parts]
    found = {}
    for function in functions:
        originals = parts_behind(function)
        if originals:
            found[id(function)] = Redirected(function, originals)
    return found


def _walk(roots: Iterable[object], stop_at: Callable[[object], bool]) -> Iterator[Any]:
    """Yield all that can be reached from the roots, without looking inside where it must stop."""
    waiting = list(roots)
    seen = {}  # holds the objects too, so that no id is used twice
    while waiting:
        part = waiting.pop()
        if id(part) not in seen and not issubclass(type(part), _NO_PARTS):
            seen[id(part)] = part
            yield part
            if not stop_at(part):
                waiting += _referents(part)


def _referents(part: object) -> list[Any]:
    if isinstance(part, FunctionType):
        return [part.__closure__, part.__defaults__, part.__kwdefaults__]
    if isinstance(part, Redirected):
        return list(part.copies)
    if isinstance(part, Tensor):
        return []
    return gc.get_referents(part)


def _only_refers(part: object) -> bool:
    """Whether an object has no state of its own, and only leads to others."""
    callables = (FunctionType, MethodType, BuiltinFunctionType, functools.partial, Redirected)
    return isinstance(part, (*callables, CellType, tuple, frozenset))


def _has_attributes(part: object) -> bool:
    return hasattr(part, "__dict__") and not isinstance(part, _CONTAINERS)


def _holds_the_same(original: Any, twin: Any) -> bool:
    if original is twin:
        return True
    if type(original) is not type(twin):
        return False
    if isinstance(original, Tensor):
        return not twin.requires_grad and original.equal(twin.to(original.device))
    if isinstance(original, np.ndarray):
        return bool(original.tobytes() == twin.tobytes())
    if isinstance(original, dict):
        return _holds_the_same(list(original.items()), list(twin.items()))
    if isinstance(original, list | tuple | deque):
        return len(original) == len(twin) and all(map(_holds_the_same, original, twin))
    return bool(original == twin)
