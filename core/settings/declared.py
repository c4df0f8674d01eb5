"""The ranges and categories that an experiment declares, where it could have measured them."""

from collections.abc import Iterator

from ..errors import listing, suggest
from ..labels import identity
from .sections import Shared


def columns_by_kind(job: Shared) -> tuple[list[str], list[str]]:
    """Return a table's features and labels: the columns of numbers, and those of categories."""
    categorical = set(map(identity, job.data.categorical))
    numbers = [name for name in job.data.features if identity(name) not in categorical]
    words = [name for name in job.data.features if identity(name) in categorical]
    for name, table in job.objectives.items():
        if table.kind:
            classes = table.kind in ("binary", "multiclass")
            (words if classes else numbers).append(table.column or name)
    return numbers, words


def declaration_conflicts(job: Shared) -> Iterator[str]:
    data, (numbers, words) = job.data, columns_by_kind(job)
    for key, declared, columns, kind in (
        ("ranges", data.ranges, numbers, "numbers"),
        ("categories", data.categories, words, "categories"),
    ):
        for name in declared:
            if identity(name) not in map(identity, columns):
                hint = suggest(name, columns) if columns else ""
                yield f"data.{key} names {name!r}, which is no feature or label of {kind}.{hint}"
        if len(set(map(identity, declared))) < len(declared):
            yield f"data.{key} names a column twice."
    for name, values in data.categories.items():
        if len(set(map(identity, values)) - {""}) < len(values):
            yield f"data.categories.{name} must list each value once, and no empty one."
    for name, table in job.objectives.items():
        count = len(data.categories_of(table.column or name) or "..")
        if count < 2 or (table.kind == "binary" and count > 2):
            least = "two" if table.kind == "binary" else "at least two"
            yield f"objectives.{name} needs {least} classes, and data.categories lists {count}."
    if job.private and (missing := [name for name in words if not data.declares(name)]):
        yield (
            f"A private run reads no category from the rows. List those of {listing(missing)} "
            "in [data.categories]."
        )
    if job.noisy and (missing := [name for name in numbers if not data.declares(name)]):
        yield (
            f"With privacy.epsilon, no mean is read from the rows. Give {listing(missing)} a "
            "plausible [lowest, highest] in [data.ranges]."
        )
