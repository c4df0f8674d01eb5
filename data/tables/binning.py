"""A site's counts for the histograms of a private opening."""

from collections.abc import Sequence

import numpy as np

from fedpareto.core.settings.sections import Shared
from fedpareto.data.histograms import Counted, cells_by_column, edges_by_column
from fedpareto.data.rows import Index
from fedpareto.objectives.arrays import Floats

from .labels import follow_up_of, label_columns
from .table import Table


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
