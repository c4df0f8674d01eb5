"""A round's batches from the user's own dataset, read once for all of a client's lanes.

As plain tensors they can share a stack with other clients' batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.torch_private import tree_flatten, tree_unflatten
from fedpareto.data.rows import FromDataset, whole

from .lanes import Lane
from .runtime import ModelRuntime

MOST_FOR_A_CLIENT = 16 * 2**20
"""Batches that take more bytes in a round are read step by step, and are not stacked."""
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
        return self.structure, _form_of(self.dataset)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.dataset)

    def _collate(self, index: Tensor) -> Any:
        tensors = [tensor.index_select(0, index) for tensor in self.dataset]
        return tree_unflatten(tensors, self.structure)


def with_collated_rows(runtime: ModelRuntime, lanes: Sequence[Lane]) -> Iterator[list[Lane]]:
    """Yield the lanes in their order, in groups whose collated batches fit into memory together.

    Lanes that were given the same batches share their items, and so any augmentation of them.
    """
    group: list[Lane] = []
    stores: dict[tuple[int, int], Collated | None] = {}
    size = 0
    for lane in lanes:
        key = id(lane.batches), lane.recipe.steps
        if key not in stores:
            if size > MOST_AT_ONCE and lane.client != group[-1].client:
                yield group
                group, stores, size = [], {}, 0
            store = _collate(runtime, lane)
            stores[key] = store
            size += store.nbytes if store else 0
        group.append(_reading_from(stores[key], lane))
    yield group


def _reading_from(store: Collated | None, lane: Lane) -> Lane:
    if store is None:
        return lane
    rows = whole(store, len(store.dataset[0]))
    return replace(lane, rows=rows, batches=rows.index.reshape(lane.recipe.steps, -1))


def _collate(runtime: ModelRuntime, lane: Lane) -> Collated | None:
    """Read a lane's batches, unless they are too large, or more than tensors of one form."""
    store = lane.rows.store
    steps, width = lane.recipe.steps, lane.batches.shape[1]
    if store.stackable or not isinstance(store, FromDataset):
        return None
    if lane.recipe.full_batch and width > runtime.gradient_rows(store):
        return None
    index = torch.from_numpy(lane.rows.index[np.resize(lane.batches, (steps, width))])
    batches = []
    forms = []
    with blamed_on(lane.step_name, DataError), torch_seeded(*lane.client_seed, "items"):
        for rows in index:
            tensors, structure = tree_flatten(store.take(rows))
            if not tensors or not all(_has_rows(tensor, width) for tensor in tensors):
                return None
            forms.append((structure, _form_of(tensors)))
            size = steps * sum(tensor.nbytes for tensor in tensors)
            if forms[-1] != forms[0] or size > MOST_FOR_A_CLIENT:
                return None
            batches.append([tensor.clone() for tensor in tensors])  # a collate may reuse its own
    collated = Collated(
        [torch.cat(parts) for parts in zip(*batches, strict=True)],
        y=store.y[index.flatten()] if store.names else store.y,
        names=store.names,
        structure=structure,
    )
    runtime.size_like(store, [collated])
    return collated


def _has_rows(leaf: Any, count: int) -> bool:
    if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_nested:
        return False
    return leaf.shape[:1] == (count,) and leaf.is_cpu and not leaf.requires_grad


def _form_of(tensors: Sequence[Tensor]) -> object:
    return tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors)
