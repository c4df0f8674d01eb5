"""Public data sets that are held whole and dealt to the clients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import ObjectiveSpec, Schema
from fedpareto.core.seeds import generator
from fedpareto.data.partitions import partition, split
from fedpareto.data.rows import ClientData, Index, Labelled, Rows

from .base import Access, FixedSchema, Source


@dataclass(frozen=True)
class Pool:
    """A whole data set, training rows first.

    `classes` gives each row the class by which skewed partitions deal it. `owners` gives each
    training row its natural owner, where there is one.
    """

    store: Labelled
    objectives: list[ObjectiveSpec]
    train_rows: int
    classes: Index
    owners: Callable[[], Index] | None = None


Loader = Callable[[Access], Pool]


def pooled(loader: Loader) -> Callable[[ClientJob, Access], Source]:
    """Turn a function that loads a whole data set into a source."""
    return partial(_Pooled, loader)


class _Pooled(FixedSchema):
    def __init__(self, loader: Loader, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        self._pool = loader(access)
        store = self._pool.store
        sample = store.decode(store.x[:1]) if store.decode else store.x
        self._schema = Schema(input_shape=sample.shape[1:], objectives=self._pool.objectives)

    def schema(self, name: str) -> Schema:
        _ = self._dealt[0][self.place_of(name)]  # an impossible partition fails before joining
        return self._schema

    def load(self, name: str, schema: Schema) -> ClientData:
        train, test = (Rows(self._pool.store, side[self.place_of(name)]) for side in self._dealt)
        return ClientData(train, test)

    @cached_property
    def _dealt(self) -> tuple[list[Index], list[Index]]:
        pool, data, clients = self._pool, self.job.data, len(self._places)
        rng = generator(self.job.seed, "partition")
        if data.partition == "natural":
            return self._by_owner(clients, rng)
        train_classes, test_classes = np.split(pool.classes, [pool.train_rows])
        train, test = partition(data, train_classes, test_classes, clients, rng)
        return train, [rows + pool.train_rows for rows in test]

    def _by_owner(self, clients: int, rng: np.random.Generator) -> tuple[list[Index], list[Index]]:
        """Split inside each owner, since the official test rows belong to other people."""
        data = self.job.data
        if self._pool.owners is None:
            raise UserError(f'Source {data.source} has no natural partition; use "iid".')
        owners = self._pool.owners()
        if clients > len(everyone := np.unique(owners)):
            raise UserError(f"data.clients can be at most {len(everyone)}: one for each owner.")
        train, test = [], []
        for owner in rng.permutation(everyone)[:clients]:
            rows = np.flatnonzero(owners == owner)
            kept, held_out = split(len(rows), data.test_fraction, rng)
            train.append(rows[kept])
            test.append(rows[held_out])
        return train, test
