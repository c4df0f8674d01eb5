"""The ranges and categories that an experiment declares, where it could have measured them."""

import itertools
from collections.abc import Iterator

from fedpareto.core.errors import listing, suggest
from fedpareto.core.spelling import class_key, matching, normalized_name, tidy

from .sections import EVERY_COLUMN, Shared


def columns_by_kind(job: Shared) -> tuple[list[str], list[str]]:
    """Return a table's features and labels: the columns of numbers, and those of categories."""
    categorical = matching(job.data.categorical, job.data.features)
    numbers = [name for name in job.data.features if name not in categorical]
    words = [name for name in job.data.features if name in categorical]
    for name, table in job.objectives.items():
        if table.label_kind:
            columns = words if table.label_kind.has_classes else numbers
            columns.append(table.column or name)
    return numbers, words + list(job.event_columns.values())


def declaration_conflicts(job: Shared) -> Iterator[str]:
    yield from _names(job)
    yield from _declared(job)
    yield from _undeclared(job)
    yield from _events(job)


def dataset_conflicts(job: Shared) -> Iterator[str]:
    """Nothing is measured in the user's own datasets, so a label's spec must be declared."""
    yield from _declared(job)
    for name, table in job.objectives.items():
        kind = table.label_kind
        label = table.column or name
        if kind is None or (job.data.declares(label) and not table.event):
            continue
        if table.event:
            yield (
                f"objectives.{name} is {table.kind}, which needs a table. On your own datasets, "
                "give an Objective."
            )
        elif kind.has_classes and kind.most_classes != 2:
            yield f"objectives.{name} needs its classes. List them in data.categories.{label}."
        elif job.noisy and not kind.has_classes:
            yield (
                f"With privacy.epsilon, the scores of {name} need its label's [lowest, highest]. "
                f"Give them in data.ranges.{label}."
            )


def _names(job: Shared) -> Iterator[str]:
    """Names that differ by case may be two columns. Only the file can tell."""
    data = job.data
    features, keys = set(map(tidy, data.features)), set(map(normalized_name, data.features))
    if not features or len(features) < len(data.features):
        yield "data.features must list the input columns, each once."
    for key in ("categorical", "optional", "known_in_advance"):
        for name in getattr(data, key):
            if normalized_name(name) not in keys:
                yield f"data.{key} names {name!r}, which is not in data.features."
    for name, objective in job.objectives.items():
        if objective.kind and tidy(objective.column or name) in features:
            yield f"The label of objectives.{name} is also in data.features; take it out there."
    columns = [*itertools.chain(*columns_by_kind(job)), *job.grouping_columns]
    columns += filter(None, [data.group, data.split_by, *job.start_columns.values()])
    for name in data.missing_by_column.keys() - {EVERY_COLUMN}:
        if not matching([name], columns):
            yield f"data.missing names {name!r}, which is no column in use.{suggest(name, columns)}"
    if len(set(map(normalized_name, job.subgroups))) < len(job.subgroups):
        yield "subgroups must list each column once."
    for name in matching(job.subgroups, list(filter(None, [data.group]))):
        yield f"subgroups cannot hold {name}, which names each person (data.group)."


def _declared(job: Shared) -> Iterator[str]:
    data, (numbers, words) = job.data, columns_by_kind(job)
    by = job.grouping_columns if job.analysis else []
    for key, declared, columns, kind in (
        ("ranges", data.ranges, numbers, "numbers"),
        ("categories", data.categories, [*words, *by], "categories"),
    ):
        known = set(map(normalized_name, columns))
        for name in declared:
            if normalized_name(name) not in known:
                hint = suggest(name, columns) if columns else ""
                yield f"data.{key} names {name!r}, which is no feature or label of {kind}.{hint}"
        if len(matching(declared, columns)) < sum(
            normalized_name(name) in known for name in declared
        ):
            yield f"data.{key} names a column twice."
    for name, values in data.categories.items():
        if len(set(map(class_key, values)) - {""}) < len(values):
            yield f"data.categories.{name} must list each value once, and no empty one."
    for name, table in job.objectives.items():
        classes = data.categories_of(table.column or name)
        most = table.label_kind.most_classes if table.label_kind else None
        if classes and not 2 <= len(classes) <= (most or len(classes)):
            due = "two" if most == 2 else "at least two"
            count = len(classes)
            yield f"objectives.{name} needs {due} classes, and data.categories lists {count}."
        if classes and table.positive is not None and not matching([table.positive], classes):
            yield (
                f"objectives.{name}.positive is {table.positive!r}, and data.categories lists "
                f"{listing(classes)}."
            )


def _undeclared(job: Shared) -> Iterator[str]:
    data = job.data
    numbers, words = columns_by_kind(job)
    measured = words[: len(words) - len(job.event_columns)]  # events have fixed spellings
    if job.private and (missing := [name for name in measured if not data.declares(name)]):
        yield (
            f"With secure_sum or epsilon, no category is read from the rows. List those of "
            f"{listing(missing)} in [data.categories]."
        )
    missing = [name for name in numbers if not data.declares(name)]
    if job.noisy and missing and not job.model.is_additive:
        yield (
            f"With privacy.epsilon, no mean is read from the rows. Give {listing(missing)} a "
            'plausible [lowest, highest] in [data.ranges], or set model.name = "additive".'
        )


def _events(job: Shared) -> Iterator[str]:
    data = job.data
    for name, table in job.objectives.items():
        if table.kind and job.start_columns.get(table.column or name) != table.start:
            yield f"objectives.{name} shares its column with another, so both need the same start."
    for name, event in job.event_columns.items():
        time = job.objectives[name].column or name
        if tidy(time) == tidy(event):
            yield f"objectives.{name} needs column, for the time, to be another than event."
        start = job.objectives[name].start
        if start and tidy(start) in (tidy(time), tidy(event)):
            yield f"objectives.{name} needs start to be another column than the other two."
        if tidy(event) in map(tidy, data.features):
            yield f"The event of objectives.{name} is also in data.features; take it out there."
        if len(data.categories_of(event) or "..") != 2:
            yield f"data.categories.{event} must list two values: censoring, and then the event."
        if (ends := data.range_of(time)) and not 0 <= ends[0] < ends[1] * (1 - 1e-9):
            yield f"data.ranges.{time} is a range of times, so it must rise from 0 or more."
