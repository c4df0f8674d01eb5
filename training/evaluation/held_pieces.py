"""Joining a split's pieces, so that the user's loss sees all its rows at once."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fedpareto.training.engine.row_means import TensorMeter

HELD_BYTES = 2**28
"""The most that is held of one split's outputs and batches."""
WORK_BYTES = 2**30
"""The largest tensor that a loss may make of them, as one that compares all pairs of rows does."""


class _NotHeld:
    """Stands for what is too large, or cannot be joined. A function that needs it fails."""

    def __bool__(self) -> bool:
        raise TypeError("This part of the split is not held.")


NOT_HELD = _NotHeld()


@dataclass(frozen=True)
class _ForAll:
    """A part that has no entry for each row. It stands if every piece has the same."""

    value: Any


@dataclass(frozen=True)
class _ByRow:
    value: Tensor | list[str]


class HeldPieces:
    """Keeps those parts of each piece's output and batch that fit into memory for all `rows`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._pieces: list[Any] = []

    def add(self, size: int, output: Any, batch: Any) -> None:
        room = HELD_BYTES * size / self._rows

        def hold(parts: Sequence[Any]) -> Any:
            nonlocal room
            [part] = parts
            if _are_texts(part):
                return _ByRow(list(part)) if len(part) == size else _ForAll(part)
            if not isinstance(part, Tensor):
                return _ForAll(part) if isinstance(part, str | int | float | None) else NOT_HELD
            if part.layout != torch.strided or part.is_nested or part.nbytes > room:
                return NOT_HELD
            room -= part.nbytes
            own = part.detach().clone()  # the model may reuse its memory
            return _ByRow(own) if part.shape[:1] == (size,) else _ForAll(own)

        self._pieces.append(_zipped(hold, [(output, batch)]))

    def value_of(self, function: Callable[[Any, Any], Any]) -> float | None:
        """Call a loss or a metric on the whole split. None if it needs what cannot be held."""
        count = 1
        try:
            while 2 * count < len(self._pieces):  # see what it needs before it takes too much
                count *= 2
                joined = _zipped(_join, self._pieces[:count])
                with TensorMeter() as meter:
                    function(*joined)
                if 4 * meter.most_bytes > WORK_BYTES:
                    return None
            return float(function(*_zipped(_join, self._pieces)))
        except Exception:  # it has run on each piece, so the fault is with the joining
            return None


def _join(parts: Sequence[Any]) -> Any:
    if all(isinstance(part, _ByRow) for part in parts):
        values = [part.value for part in parts]
        if isinstance(values[0], list):
            return [text for value in values for text in value]
        is_even = len({value.shape[1:] for value in values}) == 1
        return torch.cat(values) if is_even else NOT_HELD
    if any(part is NOT_HELD or not isinstance(part, _ForAll | _ByRow) for part in parts):
        return NOT_HELD
    first = parts[0].value
    return first if all(_are_equal(first, part.value) for part in parts) else NOT_HELD


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and first.equal(second)
    return bool(first == second)


def _are_texts(part: Any) -> bool:
    return isinstance(part, list | tuple) and bool(part) and all(isinstance(t, str) for t in part)


def _zipped(combine: Callable[[Sequence[Any]], Any], nests: Sequence[Any]) -> Any:
    """Combine the like parts of some nests, which may hold any mapping and dataclasses."""
    first = nests[0]
    if isinstance(first, _ByRow | _ForAll) or _are_texts(first):
        return combine(nests)
    if any(type(nest) is not type(first) for nest in nests):
        return NOT_HELD
    if isinstance(first, tuple | list):
        if len(set(map(len, nests))) > 1:
            return NOT_HELD
        parts = [_zipped(combine, own) for own in zip(*nests, strict=True)]
        return getattr(first, "_make", list if isinstance(first, list) else tuple)(parts)
    if isinstance(first, dict):
        twin = copy.copy(first)
        for key in first:
            twin[key] = _zipped(combine, [nest.get(key) for nest in nests])
        return twin
    if isinstance(first, Mapping):
        return {key: _zipped(combine, [nest[key] for nest in nests]) for key in first}
    if is_dataclass(first) and not isinstance(first, type):
        record = copy.copy(first)
        for field in fields(first):
            values = [getattr(nest, field.name, None) for nest in nests]
            object.__setattr__(record, field.name, _zipped(combine, values))
        return record
    return combine(nests)
