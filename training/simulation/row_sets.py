"""Many clients' rows in one store, and their batches as one array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedpareto.core.seeds import generator
from fedpareto.data.rows import FromDataset, Index, Labelled, Rows, Store
from fedpareto.training.engine.lanes import draw_batches
from fedpareto.training.splits import ClientSplits

MOST_COPIED_FOR_A_CLIENT, MOST_COPIED = 2**22, 2**30
"""Joining stores copies them, which pays only for many small ones."""
JoinedStores = tuple[Store, Index]
"""One store with the rows of several, and where each one's begin."""


@dataclass(frozen=True)
class Batches:
    """A round's batches for some sets of rows, as stretches of one array of `rows`.

    A set's batch of a step has `widths` rows, and lies `strides` after that of the step before.
    """

    rows: Index
    starts: Index
    widths: Index
    strides: Index
    steps: int

    def padded(self, chosen: Index) -> Index:
        """Return the chosen sets' rows by step and lane. A short batch repeats its last row."""
        widths, strides = self.widths[chosen], self.strides[chosen]
        steps = np.arange(self.steps if strides.any() else 1)
        columns = np.minimum(np.arange(widths.max()), widths[:, None] - 1)
        firsts = self.starts[chosen] + steps[:, None] * strides
        found: Index = self.rows[firsts[..., None] + columns]
        return found


class RowSets:
    """Every set of rows that some client trains or chooses on.

    `ids` has a row for each client: the set of each objective, or -1 where it is not held, and
    then its TRAIN and HELD_BACK sets. Objectives that have the same rows have the same set.
    """

    def __init__(
        self,
        clients: Sequence[ClientSplits],
        objectives: Sequence[str],
        joined: JoinedStores | None = None,
    ) -> None:
        ids: dict[Rows, int] = {}
        self.ids = np.full((len(clients), len(objectives) + 2), -1)
        for row, splits in zip(self.ids, clients, strict=True):
            sets = [*map(splits.by_objective.get, objectives), splits.train, splits.held_back]
            row[:] = [-1 if rows is None else ids.setdefault(rows, len(ids)) for rows in sets]
        stores = _stores_of(clients)
        self.joined = joined or _joined(stores)
        self.store, starts = self.joined
        firsts = dict(zip(stores, starts, strict=False))
        self._rows = np.concatenate([rows.index + firsts[rows.store] for rows in ids])
        self.counts = np.array(list(map(len, ids)))
        self._starts = self.counts.cumsum() - self.counts

    @staticmethod
    def can_hold(clients: Sequence[ClientSplits]) -> bool:
        stores = _stores_of(clients)
        if not all(store.stackable for store in stores) or len({s.form for s in stores}) > 1:
            return False
        size = sum(tensor.nbytes for store in stores[1:] for tensor in _tensors_of(store))
        size += sum(tensor.nbytes for tensor in _tensors_of(stores[0])) * bool(size)
        return size <= min(MOST_COPIED_FOR_A_CLIENT * len(clients), MOST_COPIED)

    def whole(self, sets: Index) -> Batches:
        return Batches(
            rows=self._rows,
            starts=self._starts[sets],
            widths=self.counts[sets],
            strides=np.zeros_like(sets),
            steps=1,
        )

    def draw(
        self, sets: Index, sizes: Index, *, steps: int, seed: tuple[int, int], owners: Sequence[str]
    ) -> Batches:
        """Draw what each set's owner would draw on its own. The sets must be in rising order."""
        counts, starts = self.counts[sets], self._starts[sets]
        widths = np.minimum(counts, sizes)
        lengths = np.where(counts > sizes, steps, 1) * widths
        firsts = lengths.cumsum() - lengths
        places = np.arange(lengths.sum()) - firsts.repeat(lengths)
        owner, rng = None, None
        table = np.array([np.arange(len(sets)), counts, sizes, firsts]).T
        for at, count, size, first in table[counts > sizes].tolist():
            if rng is None or owners[at] != owner:
                owner, rng = owners[at], generator(*seed, owners[at])
            places[first : first + steps * size] = draw_batches(count, steps, size, rng).ravel()
        rows = self._rows[places + starts.repeat(lengths)]
        strides = np.where(counts > sizes, widths, 0)
        return Batches(rows=rows, starts=firsts, widths=widths, strides=strides, steps=steps)


def _stores_of(clients: Sequence[ClientSplits]) -> list[Store]:
    return list(dict.fromkeys(splits.train.store for splits in clients))


def _tensors_of(store: Store) -> Sequence[Tensor]:
    return (store.x, store.y) if isinstance(store, Labelled) else store.dataset.tensors


def _joined(stores: list[Store]) -> JoinedStores:
    starts = np.cumsum([0, *(len(_tensors_of(store)[0]) for store in stores)])
    if not stores[1:]:
        return stores[0], starts
    if isinstance(stores[0], Labelled):
        x, y = map(torch.cat, zip(*map(_tensors_of, stores), strict=True))
        return replace(stores[0], x=x, y=y, people=None, folds=None), starts
    batches = (
        store.take(torch.arange(n)) for store, n in zip(stores, np.diff(starts), strict=True)
    )
    dataset = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    labels = torch.cat([store.y for store in stores])
    return FromDataset(dataset, y=labels, names=stores[0].names), starts
