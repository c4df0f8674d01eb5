"""A client's rows, and the batches that are taken from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from fedpareto.core.errors import DataError, UserError

from .calling import inputs_of

if TYPE_CHECKING:
    from .tables.table import Table

Index = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Labelled:
    """Inputs with one column of labels per objective, NaN where a label is missing.

    Many clients may share one. `decode` turns stored inputs, such as file numbers, into real ones.
    `people` numbers each row's person, if one may have several, and `folds` its fold from 0.
    """

    x: Tensor
    y: Tensor
    names: Sequence[str]
    decode: Callable[[Tensor], Tensor] | None = None
    people: Index | None = None
    folds: Index | None = None

    @property
    def stackable(self) -> bool:
        return self.decode is None

    @property
    def form(self) -> object:
        """What the stores of one stack must have in common. A run's sources see to it here."""
        return None

    def take(self, index: Tensor) -> Any:
        labels = self.y.index_select(0, index).unbind(1)
        return self.inputs(index), dict(zip(self.names, labels, strict=True))

    def inputs(self, index: Tensor) -> Tensor:
        x = self.x.index_select(0, index)
        return self.decode(x) if self.decode else x


@dataclass(frozen=True, eq=False)
class FromDataset:
    """A torch dataset. With `partners`, each input is paired with another row's labels.

    `y` has the encoded labels of the built-in objectives in `names`, as in a `Labelled`.
    """

    dataset: Any
    partners: Tensor | None = None
    collate: Callable[[list[Any]], Any] | None = None
    y: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    names: Sequence[str] = ()

    @property
    def stackable(self) -> bool:
        """Only a plain TensorDataset is sure to draw no random numbers."""
        return type(self.dataset) is TensorDataset and self.collate is None

    @property
    def fetches_batches(self) -> bool:
        """A subclass of Subset inherits a __getitems__ that would skip its own __getitem__."""
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch is not None and not isinstance(self.dataset, Subset)

    @cached_property
    def form(self) -> object:
        """What the stores of one stack must have in common."""
        return tuple((tensor.shape[1:], tensor.dtype) for tensor in self.dataset.tensors)

    def take(self, index: Tensor) -> Any:
        batch = self._collate(index)
        if self.partners is None:
            return batch
        others = self._collate(self.partners[index])
        if isinstance(batch, tuple | list):
            return [batch[0], *others[1:]]
        if isinstance(batch, Mapping) and "x" in batch:
            return {**others, "x": batch["x"]}
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError(
                'The attack cannot tell the labels of these items. Put them under "labels", or '
                'the input under "x", or make each item (input, labels).'
            )
        return {**batch, "labels": others["labels"]}

    def inputs(self, index: Tensor) -> Tensor:
        x: Tensor = inputs_of(self._collate(index))
        return x

    def _collate(self, index: Tensor) -> Any:
        if self.stackable:
            return [tensor.index_select(0, index) for tensor in self.dataset.tensors]
        if self.fetches_batches:
            items = self.dataset.__getitems__(index.tolist())
        else:
            items = [self.dataset[row] for row in index.tolist()]
        if self.collate:
            return self.collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError, KeyError) as error:
            raise DataError(
                f"The dataset's items cannot be stacked into a batch ({error}). Set data.collate "
                "to a function that pads or joins them, as a DataLoader's collate_fn does."
            ) from error


Store = Labelled | FromDataset


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a store."""

    store: Store
    index: Index

    def __len__(self) -> int:
        return len(self.index)

    def subset(self, chosen: NDArray[Any]) -> "Rows":
        return replace(self, index=self.index[chosen])

    @cached_property
    def gaps(self) -> dict[str, NDArray[np.bool_]]:
        """Flag the rows that have a label, for each objective that lacks some."""
        if not self.store.names:
            return {}
        known = ~np.isnan(self.store.y.numpy()[self.index])
        columns = np.flatnonzero(~known.all(0)).tolist()
        return {self.store.names[column]: known[:, column] for column in columns}

    @property
    def people(self) -> Index:
        known = self.store.people if isinstance(self.store, Labelled) else None
        return self.index if known is None else known[self.index]

    def labels(self, objective: str) -> NDArray[Any]:
        """Return a built-in objective's labels for the whole store, to be indexed as it is."""
        column: NDArray[Any] = self.store.y.numpy()[:, self.store.names.index(objective)]
        return column

    def labelled(self, objectives: Sequence[str]) -> "Rows":
        """Keep the rows that have a label for at least one of the objectives."""
        if not all(name in self.gaps for name in objectives):
            return self
        return self.subset(np.any([self.gaps[name] for name in objectives], axis=0))


def whole(store: Store, count: int) -> Rows:
    return Rows(store, np.arange(count))


def labelled_store(x: NDArray[Any], labels: Mapping[str, NDArray[Any]]) -> Labelled:
    """Build a float32 store from arrays."""
    y = np.empty((len(x), len(labels)), np.float32)
    for column, values in enumerate(labels.values()):
        y[:, column] = values
    return Labelled(torch.as_tensor(x, dtype=torch.float32), torch.from_numpy(y), list(labels))


@dataclass(frozen=True)
class ClientData:
    """A client's rows. Without `validation` rows, any are taken from the training rows.

    A table also has each row's `fingerprints`, and the columns of its `subgroups`. An
    analysis keeps the whole `table`.
    """

    train: Rows
    test: Rows
    warnings: list[str] = field(default_factory=list)
    validation: Rows | None = None
    fingerprints: NDArray[np.uint32] | None = None
    subgroups: "Table | None" = None
    table: "Table | None" = None


def person_weights(people: Index) -> NDArray[np.float64]:
    """Weigh some rows, so that all those of one person count as much as one row."""
    _, places, counts = np.unique(people, return_inverse=True, return_counts=True)
    weights: NDArray[np.float64] = 1 / counts[places]
    return weights
