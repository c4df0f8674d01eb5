"""A table's labels: which columns each is made of, and its value in each row."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Shared
from fedpareto.objectives.arrays import Flags
from fedpareto.objectives.kinds import label_kind_of

from .events import times_and_events, uneven_follow_up
from .table import Table

ENOUGH_TO_MEET = 20
APART = (
    "is never in one row with a label, as in an export with repeating instruments. Bring each "
    "person's values into the row with the label, or leave the column out."
)


def label_columns(job: Shared) -> dict[str, str]:
    """Map each objective that has labels to their column."""
    return {name: table.column or name for name, table in job.objectives.items() if table.kind}


def outcome_columns(job: Shared) -> list[str]:
    """Return every column that a label is made of."""
    return [*label_columns(job).values(), *job.event_columns.values()]


def has_label(table: Table, job: Shared, name: str) -> Flags:
    """Flag the rows that have a value in each of an objective's columns."""
    column = label_columns(job)[name]
    return table.known(column) & table.known(job.event_columns.get(name, column))


def follow_up_of(
    table: Table, job: Shared, name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    event = job.event_columns[name]
    return times_and_events(table, label_columns(job)[name], event, job.data.categories_of(event))


def require_even_follow_up(table: Table, job: Shared) -> list[str]:
    """Refuse rows that would be left out by their outcome. Where that may not be, warn of them."""
    warnings = []
    for name, event in job.event_columns.items():
        time = label_columns(job)[name]
        if time in table.numbers and event in table.words:
            codes = table.words[event].codes
            fault = uneven_follow_up(table.known(time), codes, time=time, event=event)
            if fault:
                warnings.append(table.reading.refuse_rows(f"{table.origin}: {fault}"))
    return warnings


def never_beside(features: Mapping[str, Flags], labels: Iterable[Flags]) -> list[str]:
    """Name the features whose values all stand in rows without a label. Each flags its values."""
    labelled = np.any(list(labels), 0)
    if np.count_nonzero(labelled) < ENOUGH_TO_MEET:
        return []
    return [
        name
        for name, known in features.items()
        if np.count_nonzero(known) >= ENOUGH_TO_MEET and not (known & labelled).any()
    ]


def labels_of(table: Table, job: Shared, spec: ObjectiveSpec) -> NDArray[np.float64]:
    """Return one label per row: NaN where it is missing, or has a value that its kind cannot."""
    kind = label_kind_of(spec)
    column = label_columns(job)[spec.name]
    if spec.name in job.event_columns:
        return kind.encode(*follow_up_of(table, job, spec.name))
    if column not in table:
        return np.full(len(table), np.nan)
    if not kind.has_classes:
        return kind.encode(table.numbers[column], None)
    places = table.words[column].recoded(spec.classes)
    return kind.encode(np.where(places >= 0, places, np.nan), None)
