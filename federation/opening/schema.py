"""From the clients' descriptions of their data to one schema."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.messages import Counts, Description
from fedpareto.core.settings import Experiment
from fedpareto.core.spelling import matching, normalized_name, rank, times_of_events
from fedpareto.core.task import (
    MOST_CATEGORIES_IN_ALL,
    ColumnSummary,
    Feature,
    ObjectiveSpec,
    Schema,
)
from fedpareto.data.declared import declared_feature, declared_objective, own_objective
from fedpareto.data.tables.disagreement import rival_codes, rival_units
from fedpareto.data.tables.ramps import even_knots, knots_of
from fedpareto.objectives.survival import edges_of_events

Summaries = Mapping[str, ColumnSummary]
"""One column's summaries, by client."""


def agree(
    experiment: Experiment, descriptions: Mapping[str, Description]
) -> tuple[Schema, list[str]]:
    """Return the schema, and warnings of what looks wrong in it."""
    ordered, warnings = dict(sorted(descriptions.items())), list[str]()
    tabular = experiment.data.is_table
    schema = _from_columns(experiment, ordered, warnings) if tabular else _common(ordered)
    specs = dict(schema.specs)
    for name, table in experiment.objectives.items():
        if table.factory is not None:
            specs[name] = own_objective(experiment, name)
    return Schema(
        input_shape=schema.input_shape, objectives=[*specs.values()], features=schema.features
    ), warnings


def odd_one_out(experiment: Experiment, descriptions: Mapping[str, Description]) -> str | None:
    """Return the one client without which two or more others agree, if there is just one."""
    found = []
    for name in descriptions if len(descriptions) > 2 else ():
        with suppress(UserError):
            agree(
                experiment, {other: told for other, told in descriptions.items() if other != name}
            )
            found.append(name)
    return found[0] if len(found) == 1 else None


def with_ramps(experiment: Experiment, schema: Schema, counts: Sequence[Counts]) -> Schema:
    """Add the tabular model's inputs and the classes' shares, from the clients' counts.

    Differential privacy leaves no counts, so any number may be missing.
    """
    features, objectives = [], []
    for feature in schema.features or ():
        if feature.categories is None and feature.used:
            parts = [
                told.histograms[feature.name] for told in counts if feature.name in told.histograms
            ]
            knots = knots_of(np.sum(parts, 0)) if parts else []
            if ends := experiment.data.range_of(feature.name):
                knots = even_knots(*ends)
            flag = experiment.noisy or any(feature.name in told.gaps for told in counts)
            feature = feature.model_copy(update={"cut": True, "flag": flag, "knots": knots})
        features.append(feature)
    for spec in schema.objectives:
        if parts := [told.classes[spec.name] for told in counts if spec.name in told.classes]:
            rows = np.sum(parts, 0) + 0.5
            spec = spec.model_copy(update={"shares": (rows / rows.sum()).tolist()})
        objectives.append(spec)
    width = sum(feature.width for feature in features)
    return Schema(input_shape=(width,), objectives=objectives, features=features)


def _common(descriptions: Mapping[str, Description]) -> Schema:
    """Take what most clients describe. Any other finds out when it joins."""
    votes = Counter(told.known.model_dump_json() for told in descriptions.values() if told.known)
    if not votes:
        raise UserError("No client described its data.")
    return Schema.model_validate_json(votes.most_common(1)[0][0])


def _from_columns(
    experiment: Experiment, descriptions: Mapping[str, Description], warnings: list[str]
) -> Schema:
    def summaries(column: str) -> Summaries:
        return {
            name: told.columns[column]
            for name, told in descriptions.items()
            if column in told.columns
        }

    categorical = matching(experiment.data.categorical, experiment.data.features)
    features = [
        _feature(experiment, name, name in categorical, summaries(name), warnings)
        for name in experiment.data.features
    ]
    objectives = []
    for name, table in experiment.objectives.items():
        if table.event:
            told = summaries(times_of_events(table.column or name, table.event))
            objectives.append(_survival(experiment, name, told, warnings))
        elif table.kind:
            told = summaries(table.column or name)
            objectives.append(_objective(experiment, name, told, warnings))
    width = sum(feature.width for feature in features)
    if not width:
        raise UserError("No column of data.features has values that a client may share.")
    return Schema(input_shape=(width,), objectives=objectives, features=features)


def _feature(
    experiment: Experiment, name: str, categorical: bool, summaries: Summaries, warnings: list[str]
) -> Feature:
    data = experiment.data
    if declared := declared_feature(experiment, name):
        return declared
    used = any(told.moments or told.categories for told in summaries.values())
    if not used:
        warnings.append(
            f"Feature {name} is not used: no client has values of it that cover {data.min_count} "
            "rows (data.min_count) and do not look like identifiers."
        )
    if categorical:
        warnings += _rival_codes(f"Feature {name}", summaries)
        return Feature(name=name, categories=_classes(summaries))
    warnings += _rival_units(f"Feature {name}", summaries)
    mean, spread = _mean_and_spread(summaries)
    if not data.standardize:
        return Feature(name=name, used=used, fill=mean)
    return Feature(name=name, used=used, fill=mean, offset=mean, scale=spread or 1.0)


def _objective(
    experiment: Experiment, name: str, summaries: Summaries, warnings: list[str]
) -> ObjectiveSpec:
    settings, least = experiment.objectives[name], experiment.data.min_count
    summaries = {c: told for c, told in summaries.items() if c in (settings.clients or summaries)}
    column = settings.column or name
    if not summaries and not experiment.noisy:
        raise UserError(
            f"Nobody holds the objective {name}: no client's table has a column "
            f"{column!r}. Check its spelling in [objectives]."
        )
    if declared := declared_objective(experiment, name):
        return declared
    if settings.kind == "regression":
        warnings += _rival_units(f"Objective {name}", summaries)
        mean, spread = _mean_and_spread(summaries) if experiment.data.standardize else (0.0, 1.0)
        return ObjectiveSpec(
            name=name, kind="regression", outputs=1, mean=mean, scale=spread or 1.0
        )
    classes = _classes(summaries)
    if len(classes) < 2:
        raise UserError(
            f"Nobody holds the objective {name}: it needs two classes that each cover {least} "
            f"training rows at some client (data.min_count), and has {listing(classes) or 'none'}. "
            "If its classes are rare, list them in [data.categories]. If its labels are "
            'measurements, make it "regression".'
        )
    if settings.kind == "binary" and len(classes) > 2:
        found = "; ".join(f"{c} has {listing(told.categories)}" for c, told in summaries.items())
        raise UserError(
            f"objectives.{name} is binary, but has {len(classes)} classes ({found}). Spell its "
            'labels alike everywhere, or make it "multiclass".'
        )
    warnings += _rival_codes(f"Objective {name}", summaries)
    return ObjectiveSpec.classifier(name, classes, binary=settings.kind == "binary")


def _survival(
    experiment: Experiment, name: str, summaries: Summaries, warnings: list[str]
) -> ObjectiveSpec:
    settings, data = experiment.objectives[name], experiment.data
    summaries = {c: told for c, told in summaries.items() if c in (settings.clients or summaries)}
    time = settings.column or name
    if not summaries and not experiment.private:
        raise UserError(
            f"Nobody holds the objective {name}: no client's table has both columns {time!r} and "
            f"{settings.event!r}. Check their spelling in [objectives]."
        )
    if declared := declared_objective(experiment, name):
        return declared
    if not any(told.moments for told in summaries.values()):
        raise UserError(
            f"The times of {name} cannot be divided into intervals: too few clients have "
            f"{data.min_count} events among their training rows (data.min_count). Give {time} its "
            "[shortest, longest] in [data.ranges]."
        )
    warnings += _rival_units(f"The time to an event of {name}", summaries)
    edges = edges_of_events(*_mean_and_spread(summaries))
    return ObjectiveSpec.survival(name, edges, settings.times)


def _rival_codes(column: str, summaries: Summaries) -> Iterator[str]:
    return rival_codes(column, {client: told.categories for client, told in summaries.items()})


def _rival_units(column: str, summaries: Summaries) -> Iterator[str]:
    return rival_units(column, {c: told.moments for c, told in summaries.items() if told.moments})


def _classes(summaries: Summaries) -> list[str]:
    spellings: dict[str, str] = {}
    for told in summaries.values():
        for category in told.categories:
            spellings.setdefault(normalized_name(category), category)
    if len(spellings) > MOST_CATEGORIES_IN_ALL:
        raise UserError(
            f"A column has over {MOST_CATEGORIES_IN_ALL:,} categories at all sites together."
        )
    return sorted(spellings.values(), key=rank)


def _mean_and_spread(summaries: Summaries) -> Sequence[float]:
    """Pool the sites' moments. A spread that is only rounding error counts as none."""
    parts = [told.moments for told in summaries.values() if told.moments]
    count = sum(part.count for part in parts) or 1
    mean = sum(part.count * part.mean for part in parts) / count
    squares = sum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
    spread = math.sqrt(squares / count)
    return mean, spread if spread > 1e-12 * abs(mean) else 0.0
