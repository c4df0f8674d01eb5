"""Holding many sites' descriptions in little memory, until the task is agreed."""

import sys
from collections.abc import Iterator, Mapping

import numpy as np

from fedpareto.core.protocol.messages import Description
from fedpareto.core.schema import ColumnSummary, Moments


def packed(description: Description) -> Description:
    """Return the same description, with its numbers in one array."""
    return description.model_copy(update={"columns": _Columns(description.columns)})


class _Columns(Mapping[str, ColumnSummary]):
    __slots__ = ("_categories", "_moments", "_places")

    def __init__(self, columns: Mapping[str, ColumnSummary]) -> None:
        self._places = {sys.intern(name): at for at, name in enumerate(columns)}
        self._categories = {name: c.categories for name, c in columns.items() if c.categories}
        moments = (column.moments for column in columns.values())
        self._moments = np.array(
            [(m.count, m.mean, m.squares) if m else (0, 0, 0) for m in moments]
        )

    def __getitem__(self, name: str) -> ColumnSummary:
        count, mean, squares = self._moments[self._places[name]].tolist()
        moments = Moments(count=int(count), mean=mean, squares=squares) if count else None
        return ColumnSummary(moments=moments, categories=self._categories.get(name, []))

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
