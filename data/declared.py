"""The parts of a task that follow from the experiment alone.

The server builds them in, and a site builds them again to see that the server did.
"""

from collections.abc import Iterator
from pathlib import Path

from fedpareto.core.imports import resolve
from fedpareto.core.objective import Objective
from fedpareto.core.schema import (
    MOST_CATEGORIES_IN_ALL,
    QUANTILE_COUNT,
    Feature,
    ObjectiveSpec,
    Schema,
    middle_and_reach,
)
from fedpareto.core.settings.sections import Settings, Shared
from fedpareto.core.spelling import class_key, matching, normalized_name
from fedpareto.data.tables.ramps import QUANTILES, even_knots
from fedpareto.objectives.arrays import normal_quantiles
from fedpareto.objectives.kinds import has_labels, kind_of, label_kind_named
from fedpareto.objectives.losses import as_objective
from fedpareto.objectives.registry import OWN

from .policy import DataPolicy

SPREADS_IN_REACH = 2.5


def declared_feature(job: Shared, name: str) -> Feature | None:
    """Return the feature, if its range or its categories are declared."""
    if categories := job.data.categories_of(name):
        return Feature(name=name, categories=categories)
    if ends := job.data.range_of(name):
        middle, reach = middle_and_reach(*ends)
        if job.model.is_additive:  # it takes the values to be normal, within the range
            return Feature(
                name=name,
                fill=middle,
                offset=middle,
                scale=reach / SPREADS_IN_REACH,
                flag=True,
                quantiles=normal_quantiles(QUANTILE_COUNT).round(3).tolist(),
            )
        return Feature(name=name, fill=middle, offset=middle, scale=reach)
    return None


def declared_objective(job: Shared, name: str) -> ObjectiveSpec | None:
    """Return a table's objective, if its label's range or classes are declared."""
    table = job.objectives[name]
    if table.kind is None:
        return None
    return label_kind_named(table.kind).declared(name, table, job.data)


def own_objective(experiment: Settings, name: str) -> ObjectiveSpec:
    """Import the user's own objective, and describe it."""
    key, reference = f"objectives.{name}", experiment.objectives[name].factory
    return spec_of(name, as_objective(key, resolve(key, reference, Path(experiment.base_dir))))


def spec_of(name: str, own: Objective) -> ObjectiveSpec:
    return ObjectiveSpec(
        name=name,
        kind=OWN,
        outputs=own.outputs,
        lower_is_better=list(own.lower_is_better),
        metrics=list(own.metrics),
    )


def with_threshold(job: Shared, spec: ObjectiveSpec) -> ObjectiveSpec:
    table = job.objectives.get(spec.name)
    chosen = table.threshold if table else None
    balanced = chosen == "balanced"
    threshold = chosen if isinstance(chosen, float) else 0.5
    if balanced and job.only_scores:  # the run that trained the model has found it
        balanced = False
        threshold = spec.threshold
    if balanced and not DataPolicy.of(job).tells_exact_figures:
        # No evaluation could find it. For a calibrated model, it is the share of yes.
        balanced = False
        threshold = min(max(spec.shares[-1], 0.01), 0.99) if spec.shares else 0.5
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
    kinds = [(name, table.kind or OWN) for name, table in job.objectives.items()]
    if [feature.name for feature in features] != job.data.features:
        yield "the columns"
    elif sorted((spec.name, spec.kind) for spec in schema.objectives) != sorted(kinds):
        yield "the objectives"
    elif schema.input_shape != (sum(feature.width for feature in features),):
        yield "the number of inputs"
    else:
        yield from (f"the feature {f.name}" for f in features if not _is_implied_feature(job, f))
        for spec in schema.objectives:
            if has_labels(spec) and not _is_implied_objective(job, spec):
                yield f"the objective {spec.name}"


def _is_implied_feature(job: Shared, feature: Feature) -> bool:
    """The sites' counts, if there are any, say whether a number needs a flag for its gaps."""
    due = declared_feature(job, feature.name)
    if job.model.is_additive:
        if not _fits_the_additive_model(feature):
            return False
        due = due and due.model_copy(update={"shares": feature.shares})
    if due is None:
        categorical = normalized_name(feature.name) in map(normalized_name, job.data.categorical)
        small = len(feature.knots) <= len(QUANTILES) and feature.width <= MOST_CATEGORIES_IN_ALL
        return small and categorical == (feature.categories is not None)
    ends = job.data.range_of(feature.name)
    uncounted = not DataPolicy.of(job).tells_exact_figures
    if ends and due.categories is None and job.model.is_tabular and (feature.cut or uncounted):
        flag = uncounted or feature.flag
        due = due.model_copy(update={"cut": True, "flag": flag, "knots": even_knots(*ends)})
    return feature == due


def _fits_the_additive_model(feature: Feature) -> bool:
    if feature.categories is not None:
        return len(feature.shares) in (0, len(feature.categories))
    has_its_inputs = feature.flag and not feature.cut and not feature.knots
    return has_its_inputs and len(feature.shares) <= 2


def _is_implied_objective(job: Shared, spec: ObjectiveSpec) -> bool:
    """The sites' counts, if there are any, give the classes' shares."""
    due = declared_objective(job, spec.name)
    if due is None:
        positive = job.objectives[spec.name].positive
        return _fits_its_kind(spec) and (
            not positive or bool(matching([positive], spec.classes[1:]))
        )
    counted = DataPolicy.of(job).tells_exact_figures or job.model.is_additive
    classes = 2 if spec.name in job.event_columns else len(spec.classes)
    if spec.shares and not (counted and len(spec.shares) == classes):
        return False
    elsewhere = {"shares", "threshold", "balanced"}
    if job.model.is_additive:
        elsewhere.add("rows")
    return spec.model_dump(exclude=elsewhere) == due.model_dump(exclude=elsewhere)


def _fits_its_kind(spec: ObjectiveSpec) -> bool:
    classes = len(set(map(class_key, spec.classes)))
    if classes != len(spec.classes) or classes > MOST_CATEGORIES_IN_ALL:
        return False
    return kind_of(spec).has_its_shape()
