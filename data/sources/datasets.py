"""The user's own torch datasets, from `data.factory`."""

from collections.abc import Sized
from typing import Any

import torch

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.task import Schema

from ..rows import ClientData, FromDataset, Rows, inputs_of, whole
from .base import Access, FixedSchema


class OwnDatasets(FixedSchema):
    """`factory(name)` gives a client's train, (train, test), or (train, validation, test)."""

    def __init__(self, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        self._made: dict[str, ClientData] = {}

    def schema(self, name: str) -> Schema:
        store = self._data(name).train.store
        try:
            with torch_seeded(self.job.seed, "describe"):
                shape = inputs_of(store.take(torch.tensor([0]))).shape[1:]
        except (LookupError, AttributeError, TypeError) as error:
            raise DataError(
                f"The training set of {name} needs items that are (x, ...) or {{'x': x, ...}}, "
                f"where the tensor x is the model's input ({type(error).__name__}: {error})."
            ) from error
        return Schema(input_shape=shape, objectives=[])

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
            train, *validation, test = (_rows(name, dataset) for dataset in sets)
            self._made[name] = ClientData(train, test, validation=next(iter(validation), None))
        return self._made[name]


def _are_datasets(made: Any) -> bool:
    """Tell two or three data sets from one that is a list of three items."""
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        return False
    return len(made) == 2 or isinstance(made[0], torch.utils.data.Dataset | list)


def _rows(name: str, dataset: Any) -> Rows:
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise DataError(
            f"The data of {name} is a {type(dataset).__name__}. It should be a torch Dataset with "
            "a length, or (train, test) or (train, validation, test) of them."
        )
    return whole(FromDataset(dataset), len(dataset))
