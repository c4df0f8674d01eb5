"""The user's own torch datasets, from `data.factory`."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Schema
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.torch_private import tree_leaves
from fedpareto.data.calling import inputs_of
from fedpareto.data.item_labels import ItemLabels
from fedpareto.data.overlap import AT_A_SITE, BY_CHANCE, overlaps
from fedpareto.data.rows import ClientData, FromDataset, Rows, whole

from .base import Access, FixedSchema

MOST_STREAMED_ITEMS, MOST_STREAMED_BYTES = 200_000, 2**31
"""An IterableDataset is read into memory once, and may never end."""


class OwnDatasets(FixedSchema):
    """`factory(name)` gives a client's train, (train, test), or (train, validation, test)."""

    def __init__(self, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        self._made: dict[str, ClientData] = {}
        self._labels = ItemLabels(job)

    def schema(self, name: str) -> Schema:
        """The input's shape is that of its first tensor, in the first item."""
        data = self._data(name)
        if not (rows := data.train or data.test):
            raise UserError(
                f"The dataset of {name} is empty. Give that client rows, or leave it out."
            )
        with (
            torch_seeded(self.job.seed, "describe"),
            blamed_on(f"Making a batch from the dataset of {name}", DataError),
        ):
            x = inputs_of(rows.store.take(torch.tensor([0])))
        if self.job.model.factory is None and not isinstance(x, Tensor):
            raise DataError(
                f"A built-in model needs items that are (x, ...) or {{'x': x, ...}} with a tensor "
                f"x, and the input of {name} is a {type(x).__name__}. Give your own model."
            )
        leaves = tree_leaves(dict(x) if isinstance(x, Mapping) else x)
        shapes = (leaf.shape[1:] for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel())
        return Schema(input_shape=next(shapes, ()), objectives=self._labels.specs)

    def load(self, name: str, schema: Schema) -> ClientData:
        return self._data(name)

    def _data(self, name: str) -> ClientData:
        if name not in self._made:
            assert self.access.factory is not None
            with (
                torch_seeded(self.job.seed, "data", name),
                blamed_on(f"data.factory({name!r})", DataError),
            ):
                made = self.access.factory(name)
                sets = made if _are_datasets(made) else (made, ())
                train, *validation, test = (self._rows(name, dataset) for dataset in sets)
                tolerated = AT_A_SITE if self.access.reader == "site" else BY_CHANCE
                sides = _dataset_of(train), _dataset_of(test)
                repeats = self.policy.isolates_rows and overlaps(*sides, tolerated)
            if repeats:
                raise DataError(
                    f"The test set of {name} holds rows of its training set. With privacy.epsilon "
                    "each has the whole ε, so give every row to one of them only."
                )
            warnings = self._labels.warnings(train) if train else ["its training set is empty."]
            self._made[name] = ClientData(train, test, warnings, next(iter(validation), None))
        return self._made[name]

    def _rows(self, name: str, dataset: Any) -> Rows:
        if isinstance(dataset, IterableDataset):
            dataset = _read(name, dataset)
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
            mend = " Give its `dataset`, and set local.batch_size and data.collate."
            raise DataError(
                f"The data of {name} is a {type(dataset).__name__}. It should be a torch Dataset, "
                "or (train, test) or (train, validation, test) of them."
                + mend
                * isinstance(dataset, DataLoader)
            )
        store = FromDataset(dataset, collate=self.job.data.collate)
        if self._labels.names:
            store = replace(store, y=self._labels.read(store, name), names=self._labels.names)
        return whole(store, len(dataset))


def _dataset_of(rows: Rows) -> Any:
    assert isinstance(rows.store, FromDataset)
    return rows.store.dataset


def _are_datasets(made: Any) -> bool:
    """Tell two or three data sets from one that is a list of so many items."""
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        return False
    if isinstance(first := made[0], tuple):
        return all(isinstance(item, tuple | Mapping) for item in first)
    return not isinstance(first, Mapping if len(made) == 2 else Mapping | Tensor | np.ndarray)


def _read(name: str, stream: IterableDataset[Any]) -> list[Any]:
    items, size = [], 0
    for item in stream:
        items.append(item)
        size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(item))
        if len(items) > MOST_STREAMED_ITEMS or size > MOST_STREAMED_BYTES:
            raise UserError(
                f"The IterableDataset of {name} goes on past {MOST_STREAMED_ITEMS:,} items or "
                f"{MOST_STREAMED_BYTES >> 30} GiB. Give a Dataset with __len__ and __getitem__, "
                "or a part of it, as list(itertools.islice(dataset, n))."
            )
    return items
