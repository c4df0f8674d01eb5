"""The parts of a task that follow from the experiment alone.

The server builds them in, and a site builds them again to see that the server did.
"""

from collections.abc import Iterator
from pathlib import Path

from fedpareto.core.imports import resolve
from fedpareto.core.objective import Objective
from fedpareto.core.settings.sections import Settings, Shared
from fedpareto.core.spelling import normalized_name
from fedpareto.core.task import MOST_CATEGORIES_IN_ALL, Feature, ObjectiveSpec, Schema
from fedpareto.data.tables.ramps import QUANTILES, even_knots
from fedpareto.objectives.losses import as_objective
from fedpareto.objectives.survival import edges_of_range


def declared_feature(job: Shared, name: str) -> Feature | None:
    """Return the feature, if its range or its categories are declared."""
    if categories := job.data.categories_of(name):
        return Feature(name=name, categories=categories)
    if ends := job.data.range_of(name):
        middle, reach = _middle_and_reach(*ends)
        return Feature(name=name, fill=middle, offset=middle, scale=reach)
    return None


def declared_objective(job: Shared, name: str) -> ObjectiveSpec | None:
    """Return a table's objective, if its label's range or classes are declared."""
    table = job.objectives[name]
    column = table.column or name
    if table.kind in ("binary", "multiclass") and (classes := job.data.categories_of(column)):
        return ObjectiveSpec.classifier(name, classes, binary=table.kind == "binary")
    ends = job.data.range_of(column)
    if ends and table.kind == "survival":
        return ObjectiveSpec.survival(name, edges_of_range(*ends), table.times)
    if ends and table.kind == "regression":
        mean, scale = _middle_and_reach(*ends)
        return ObjectiveSpec(name=name, kind="regression", outputs=1, mean=mean, scale=scale)
    return None


def own_objective(experiment: Settings, name: str) -> ObjectiveSpec:
    """Import the user's own objective, and describe it."""
    key, reference = f"objectives.{name}", experiment.objectives[name].factory
    return spec_of(name, as_objective(key, resolve(key, reference, Path(experiment.base_dir))))


def spec_of(name: str, own: Objective) -> ObjectiveSpec:
    return ObjectiveSpec(
        name=name,
        kind="custom",
        outputs=own.outputs,
        lower_is_better=list(own.lower_is_better),
        metrics=list(own.metrics),
    )


def with_threshold(job: Shared, spec: ObjectiveSpec) -> ObjectiveSpec:
    table = job.objectives.get(spec.name)
    chosen = table.threshold if table else None
    balanced = chosen == "balanced"
    threshold = chosen if isinstance(chosen, float) else 0.5
    return spec.model_copy(update={"threshold": threshold, "balanced": balanced})


def departures(job: Shared, schema: Schema, *, thresholds: bool = True) -> Iterator[str]:
    """Name each part of a schema that the job does not imply. No row is needed to tell."""
    for spec in schema.objectives if thresholds else ():
        if spec != with_threshold(job, spec):
            yield f"the threshold of {spec.name}"
    if not job.data.is_table:
        if schema.features is not None:
            yield "the columns"
        return
    features = schema.features or []
    kinds = [(name, table.kind or "custom") for name, table in job.objectives.items()]
    if [feature.name for feature in features] != job.data.features:
        yield "the columns"
    elif sorted((spec.name, spec.kind) for spec in schema.objectives) != sorted(kinds):
        yield "the objectives"
    elif schema.input_shape != (sum(feature.width for feature in features),):
        yield "the number of inputs"
    else:
        yield from (f"the feature {f.name}" for f in features if not _is_implied_feature(job, f))
        for spec in schema.objectives:
            if spec.kind != "custom" and not _is_implied_objective(job, spec):
                yield f"the objective {spec.name}"


def _is_implied_feature(job: Shared, feature: Feature) -> bool:
    """Without ε, the sites' counts say whether a number needs a flag for its gaps."""
    due = declared_feature(job, feature.name)
    if due is None:
        categorical = normalized_name(feature.name) in map(normalized_name, job.data.categorical)
        small = len(feature.knots) <= len(QUANTILES) and feature.width <= MOST_CATEGORIES_IN_ALL
        return small and categorical == (feature.categories is not None)
    ends = job.data.range_of(feature.name)
    if ends and due.categories is None and job.model.is_tabular and (feature.cut or job.noisy):
        flag = job.noisy or feature.flag
        due = due.model_copy(update={"cut": True, "flag": flag, "knots": even_knots(*ends)})
    return feature == due


def _is_implied_objective(job: Shared, spec: ObjectiveSpec) -> bool:
    """Without ε, the sites' counts give the classes' shares."""
    due = declared_objective(job, spec.name)
    if due is None:
        return _fits_its_kind(spec)
    if spec.shares and (job.noisy or len(spec.shares) != len(spec.classes)):
        return False
    elsewhere = {"shares", "threshold", "balanced"}
    return spec.model_dump(exclude=elsewhere) == due.model_dump(exclude=elsewhere)


def _fits_its_kind(spec: ObjectiveSpec) -> bool:
    classes = len(set(map(normalized_name, spec.classes)))
    if classes != len(spec.classes) or classes > MOST_CATEGORIES_IN_ALL:
        return False
    due = {"binary": (1, 2), "multiclass": (classes, classes), "regression": (1, 0)}
    return (spec.outputs, classes) == due.get(spec.kind, (spec.outputs, 0))


def _middle_and_reach(low: float, high: float) -> tuple[float, float]:
    """A declared range is scaled to [−1, 1]."""
    return (low + high) / 2, (high - low) / 2
