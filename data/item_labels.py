"""The labels of the built-in objectives, in the items of the user's own datasets."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on, listing
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Shared
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_named, label_kind_of
from fedpareto.objectives.kinds.label import spec_for

from .declared import with_threshold
from .policy import DataPolicy
from .rows import FromDataset, Rows

log = logging.getLogger(__name__)

NO_AND_YES = ["0", "1"]
IGNORED_CLASS = -100
"""torch's own mark for a missing class."""


class ItemLabels:
    """Finds each label by its name or its place in an item, and encodes it as a table's is."""

    def __init__(self, job: Shared) -> None:
        self._job = job
        self._isolates_rows = DataPolicy.of(job).isolates_rows
        self.names = [name for name, table in job.objectives.items() if table.kind]
        self.specs = [with_threshold(job, self._spec(name)) for name in self.names]

    def read(self, store: FromDataset, client: str) -> Tensor:
        """Return the labels as (rows, objectives), with NaN for a missing one."""
        count = len(store.dataset)
        values = np.full((count, len(self.names)), np.nan)
        index = torch.arange(count)
        # Other items may not fit into one batch, and one may fail where the others do not.
        for rows in index.split(max(count, 1) if store.stackable else 1) if count else ():
            try:
                with blamed_on(f"Reading the labels of {client}", DataError):
                    values[rows.numpy()] = self._values(store.take(rows), len(rows))
            except DataError as error:
                self._fail(error)
        columns = [self._encoded(spec, values[:, at], client) for at, spec in enumerate(self.specs)]
        return torch.from_numpy(np.column_stack(columns)).float()

    def warnings(self, train: Rows) -> list[str]:
        return [
            f"none of its items has a label named {self._key(name)}."
            for name in self.names
            if not len(train.labelled([name]))
        ]

    def _spec(self, name: str) -> ObjectiveSpec:
        table = self._job.objectives[name]
        assert table.kind is not None
        kind = label_kind_named(table.kind)
        data = self._job.data
        if kind.has_classes:
            data = data.model_copy(update={"categories": {self._key(name): self._classes(name)}})
        return kind.declared(name, table, data) or spec_for(name, table, outputs=1)

    def _key(self, name: str) -> str:
        return self._job.objectives[name].column or name

    def _classes(self, name: str) -> list[str]:
        return self._job.data.categories_of(self._key(name)) or NO_AND_YES

    def _values(self, batch: Any, rows: int) -> Floats:
        columns = []
        for name in self.names:
            label = self._find(batch, name)
            if label is None:
                label = torch.full((rows,), torch.nan)
            if not isinstance(label, Tensor | np.ndarray) or len(label.reshape(-1)) != rows:
                raise DataError(f"Each item's label for {name} must be one number.")
            columns.append(torch.as_tensor(label).detach().cpu().double().reshape(rows).numpy())
        return np.column_stack(columns)

    def _find(self, batch: Any, name: str) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self._key(name))
        parts = batch[1:] if isinstance(batch, tuple | list) else ()
        if parts and isinstance(parts[-1], Mapping):
            return parts[-1].get(self._key(name))
        if len(parts) == len(self._job.objectives):
            return parts[list(self._job.objectives).index(name)]
        if len(parts) == len(self.names) == 1:
            return parts[0]
        raise DataError(
            f"An item has {len(parts)} parts after its input, so it is not clear which is the "
            f"label of {name}. Name the labels, as in (x, {{{self._key(name)!r}: y}})."
        )

    def _encoded(self, spec: ObjectiveSpec, values: Floats, client: str) -> Floats:
        labels = np.where(np.isfinite(values), values, np.nan)
        missing = np.isnan(values)
        due = "a finite number"
        if spec.classes:
            codes = _codes(self._classes(spec.name))
            labels = np.full(len(values), np.nan)
            for own, code in codes.items():
                labels[values == code] = spec.classes.index(own)
            missing |= values == IGNORED_CLASS
            due = f"one of {listing(f'{code:g}' for code in codes.values())} (data.categories)"
        odd = np.flatnonzero(np.isnan(labels) & ~missing)
        if len(odd):
            where = f"The label for {spec.name} in item {odd[0]} of {client}"
            self._fail(DataError(f"{where} is {values[odd[0]]:g}, and should be {due}."))
        return label_kind_of(spec).encode(labels, None)

    def _fail(self, error: DataError) -> None:
        if not self._isolates_rows:
            raise error
        log.error("%s It counts as missing, and the server is not told.", error)


def _codes(classes: list[str]) -> dict[str, float]:
    """A class that is named by a number is that number in an item. Any other is its place."""
    try:
        return {name: float(name) for name in classes}
    except ValueError:
        return {name: place for place, name in enumerate(classes)}
