"""The histograms of a private opening: which columns they have, and a site's counts.

In each release, a person adds one count to each column. A column's cells are its missing values,
and then its classes, or else its zeros and its bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import matching
from fedpareto.data.rows import Index
from fedpareto.objectives.arrays import Floats

from .columns import Table
from .labels import follow_up_of, label_columns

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
    for name, column in sorted(label_columns(job).items()):  # the job's digest has no order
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


def count_cells(
    table: Table, job: Shared, edges: Sequence[Sequence[float]], *, rows: Index, weights: Floats
) -> Floats:
    """Return the cells of all columns, one after another. Each of the `rows` has its weight."""
    by_column = edges_by_column(job, edges)
    counts = []
    for column, size in cells_by_column(job, edges).items():
        values = _values(table, job, column)[rows]
        if column.classes:
            cells = 1 + np.nan_to_num(values).astype(int)
        else:
            cells = np.where(values == 0, 1, 2 + by_column[column].searchsorted(values, "right"))
        counts.append(np.bincount(np.where(np.isnan(values), 0, cells), weights, size))
    return np.concatenate(counts).astype(float)


def _values(table: Table, job: Shared, counted: Counted) -> Floats:
    """Return each row's number, or the place of its class, or NaN."""
    if counted.is_label and counted.name in job.event_columns:
        times, events = follow_up_of(table, job, counted.name)
        if counted.classes:
            return np.where(np.isnan(times), np.nan, events)
        return np.where(events == 1, times, np.nan)
    column = label_columns(job)[counted.name] if counted.is_label else counted.name
    if column not in table:
        return np.full(len(table), np.nan)
    categories = job.data.categories_of(column)
    if categories:
        places = table.words[column].recoded(categories)
        return np.where(places >= 0, places, np.nan)
    numbers = table.numbers[column]
    return np.where(np.isnan(numbers), np.nan, 0) if counted.classes else numbers
