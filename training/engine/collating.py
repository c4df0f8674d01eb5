"""A round's batches from the users' own datasets, read once for all of a client's lanes.

The batches of many clients then lie in one store of plain tensors, which a stack reads quickly.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.seeds import restoring_generators, seed_generators
from fedpareto.core.torch_private import tree_flatten, tree_unflatten
from fedpareto.data.rows import FromDataset, Rows

from .lanes import Lane
from .runtime import ModelRuntime

MOST_FOR_A_CLIENT = 16 * 2**20
"""Batches that take more bytes in a round are read step by step, as they are needed."""
MOST_AT_ONCE = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Collated(FromDataset):
    """Batches, one after another. `dataset` lists their tensors, which nest as in `structure`."""

    structure: Any = field(kw_only=True)

    @property
    def stackable(self) -> bool:
        return True

    @property
    def form(self) -> object:
        return id(self)  # it holds all the batches of its form

    def _collate(self, index: Tensor) -> Any:
        tensors = [tensor.index_select(0, index) for tensor in self.dataset]
        return tree_unflatten(tensors, self.structure)


@dataclass(frozen=True, eq=False)
class Reading:
    """One client's batches: the rows of the `store` by step, and their tensors in some `parts`."""

    store: FromDataset
    index: Tensor
    parts: list[list[Tensor]]
    structure: Any

    @property
    def form(self) -> Hashable:
        return self.structure, _form_of(self.parts[0]), tuple(self.store.names)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.parts for tensor in part)


def with_collated_rows(runtime: ModelRuntime, lanes: Sequence[Lane]) -> Iterator[list[Lane]]:
    """Yield the lanes in their order, in groups whose batches fit into memory together.

    Lanes that were given the same batches share their items, and so any augmentation of them.
    """
    stores = {lane.rows.store for lane in lanes}
    if len(stores) == 1 and stores.pop().stackable:
        yield list(lanes)
        return
    done = 0
    while done < len(lanes):
        with restoring_generators():
            group = _next_group(runtime, lanes[done:])
        done += len(group)
        yield group


def _next_group(runtime: ModelRuntime, lanes: Sequence[Lane]) -> list[Lane]:
    group: list[Lane] = []
    readings: dict[int, Reading | None] = {}
    size = 0
    for lane in lanes:
        if size > MOST_AT_ONCE and lane.client != group[-1].client:
            break
        if id(lane.batches) not in readings:
            reading = _read(runtime, lane)
            readings[id(lane.batches)] = reading
            size += reading.nbytes if reading else 0
        group.append(lane)
    return _on_joined_stores(runtime, group, readings)


def _on_joined_stores(
    runtime: ModelRuntime, lanes: list[Lane], readings: dict[int, Reading | None]
) -> list[Lane]:
    """`readings` goes by the identity of a lane's batches."""
    by_form: dict[Hashable, dict[int, Reading]] = {}
    for key, reading in readings.items():
        if reading:
            by_form.setdefault(reading.form, {})[key] = reading
    moved: dict[int, dict[str, Any]] = {}
    for alike in by_form.values():
        store = _joined(runtime, list(alike.values()))
        start = 0
        for key, reading in alike.items():
            places = np.arange(reading.index.numel())
            rows = Rows(store, start + places)
            moved[key] = {"rows": rows, "batches": places.reshape(reading.index.shape)}
            start += len(places)
    return [replace(lane, **moved.get(id(lane.batches), {})) for lane in lanes]


def _joined(runtime: ModelRuntime, readings: list[Reading]) -> Collated:
    first = readings[0]
    parts = [part for reading in readings for part in reading.parts]
    labels = first.store.y
    if first.store.names:
        labels = torch.cat([reading.store.y[reading.index.flatten()] for reading in readings])
    store = Collated(
        [torch.cat(tensors) for tensors in zip(*parts, strict=True)],
        y=labels,
        names=first.store.names,
        structure=first.structure,
    )
    runtime.size_like(first.store, [store])
    return store


def _read(runtime: ModelRuntime, lane: Lane) -> Reading | None:
    """Read a lane's batches, unless they are too large, or more than tensors of one form."""
    store = lane.rows.store
    if not isinstance(store, FromDataset):
        return None
    width = lane.batches.shape[1]
    if lane.recipe.full_batch and width > runtime.gradient_rows(store):
        return None
    index = torch.from_numpy(lane.rows.index[lane.batches])
    if store.stackable:
        return _in_calls(store, index)
    # Even a full batch is read anew for each step, since its items may differ each time.
    seed_generators(*lane.client_seed, "items")
    with blamed_on(lane.step_name, DataError):
        return _in_calls(store, index.expand(lane.recipe.steps, width))


def _in_calls(store: FromDataset, index: Tensor) -> Reading | None:
    """The first batch shows the size. Unless own code sees whole batches, one call reads on."""
    steps, width = index.shape
    calls = list(index)
    if steps > 2 and width > 1 and store.collate is None and not store.fetches_batches:
        calls = [index[0], index[1:].flatten()]
    parts = []
    forms = []
    for rows in calls:
        tensors, structure = tree_flatten(store.take(rows))
        if not tensors or not all(_has_rows(tensor, len(rows)) for tensor in tensors):
            return None
        forms.append((structure, _form_of(tensors)))
        row_bytes = sum(tensor.nbytes for tensor in tensors) // len(rows)
        if forms[-1] != forms[0] or row_bytes * index.numel() > MOST_FOR_A_CLIENT:
            return None
        if store.collate:  # it may fill the same tensors again
            tensors = [tensor.clone() for tensor in tensors]
        parts.append(tensors)
    return Reading(store, index, parts, structure)


def _has_rows(leaf: Any, count: int) -> bool:
    if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_nested:
        return False
    return leaf.shape[:1] == (count,) and leaf.is_cpu and not leaf.requires_grad


def _form_of(tensors: Sequence[Tensor]) -> Hashable:
    return tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors)
