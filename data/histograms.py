"""The layout of a private opening's histograms. `tables/binning.py` counts a site's rows in it.

In each release, a person adds one count to each column. A column's cells are its missing values,
and then its classes, or else its zeros and its bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import matching
from fedpareto.objectives.arrays import Floats

PHASES = ("powers", "coarse_bins", "fine_bins")
_POSITIVE = 2.0 ** np.arange(-20, 45)
POWERS = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])
"""The edges of the first histogram."""
BINS = 12
"""Each later histogram has so many bins for a column, or one if its scale is unknown."""


@dataclass(frozen=True)
class Counted:
    """One column of the histograms: a feature, or a part of an objective's label.

    It has so many `classes`, or is a number if it has none. A label whose range is declared has
    one class, which only counts its rows. A time to an event has the times of the events, and the
    two classes of censoring and event.
    """

    name: str
    is_label: bool
    classes: int = 0


def counted_columns(job: Shared) -> list[Counted]:
    """List the columns. A number with a declared range needs no histogram."""
    data = job.data
    categorical = matching(data.categorical, data.features)
    columns = [
        Counted(name, is_label=False, classes=len(data.categories_of(name) or ()))
        for name in data.features
        if name in categorical or not data.range_of(name)
    ]
    for name in sorted(job.objectives):  # the job's digest does not fix their order
        column = job.objectives[name].column or name
        classes = len(data.categories_of(column) or ())
        if not data.declares(column):
            columns.append(Counted(name, is_label=True))
        if name in job.event_columns:
            columns.append(Counted(name, is_label=True, classes=2))
        elif data.declares(column):
            columns.append(Counted(name, is_label=True, classes=classes or 1))
    return columns


def edges_by_column(job: Shared, edges: Sequence[Sequence[float]]) -> dict[Counted, Floats]:
    """Give each number its edges from a request. Without any, those are the powers of two."""
    numbers = [column for column in counted_columns(job) if not column.classes]
    if not edges:
        return dict.fromkeys(numbers, POWERS)
    return dict(zip(numbers, map(np.array, edges), strict=True))


def cells_by_column(job: Shared, edges: Sequence[Sequence[float]]) -> dict[Counted, int]:
    by_column = edges_by_column(job, edges)
    return {
        column: 1 + (column.classes or 2 + len(by_column[column]))
        for column in counted_columns(job)
    }
