"""From the clients' descriptions of their data to one schema."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedpareto.core.errors import UserError, printable
from fedpareto.core.protocol.messages import Counts, Description
from fedpareto.core.schema import (
    MOST_CATEGORIES_IN_ALL,
    QUANTILE_COUNT,
    Feature,
    ObjectiveSpec,
    Schema,
)
from fedpareto.core.settings import Experiment
from fedpareto.core.spelling import matching, times_of_events
from fedpareto.data.declared import declared_feature, declared_objective, own_objective
from fedpareto.data.tables.pooling import PooledColumn
from fedpareto.data.tables.ramps import even_knots, knots_of, quantiles_of
from fedpareto.objectives.arrays import midpoints
from fedpareto.objectives.kinds import label_kind_named
from fedpareto.objectives.positive import positive_class


def agree(
    experiment: Experiment, descriptions: Mapping[str, Description]
) -> tuple[Schema, list[str]]:
    """Return the schema, and warnings of what looks wrong in it."""
    ordered = dict(sorted(descriptions.items()))
    warnings: list[str] = []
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


def unstated_positives(experiment: Experiment, schema: Schema) -> Iterator[str]:
    """Warn of each binary label whose positive class neither the file nor its name settles."""
    for name, table in experiment.objectives.items():
        takes_one = table.label_kind is not None and "positive" in table.label_kind.settings
        is_stated = table.positive or experiment.data.categories_of(table.column or name)
        classes = schema.specs[name].classes
        if takes_one and not is_stated and positive_class(classes) != classes[1]:
            yield printable(
                f"Nothing says which class of {name} is the one to find. Sensitivity and PPV are "
                f"those of {classes[1]!r}. To settle it, give that objective positive = CLASS."
            )


def with_ramps(experiment: Experiment, schema: Schema, counts: Sequence[Counts]) -> Schema:
    """Add the tabular model's inputs and the classes' shares, from the clients' counts.

    Where no client has counted, any number may be missing.
    """
    features = []
    for feature in schema.features or ():
        if feature.categories is None and feature.used:
            parts = [
                told.histograms[feature.name] for told in counts if feature.name in told.histograms
            ]
            knots = knots_of(np.sum(parts, 0)) if parts else []
            if ends := experiment.data.range_of(feature.name):
                knots = even_knots(*ends)
            flag = not counts or any(feature.name in told.gaps for told in counts)
            feature = feature.model_copy(update={"cut": True, "flag": flag, "knots": knots})
        features.append(feature)
    return _counted(schema, features, counts)


def with_flags(schema: Schema) -> Schema:
    """Follow each number by a flag for a missing value, as the additive model does."""
    features = [
        feature.model_copy(update={"flag": feature.categories is None})
        for feature in schema.features or ()
    ]
    return _counted(schema, features, [])


def with_quantiles(schema: Schema, counts: Counts) -> Schema:
    """Add what the additive model needs. A number that nobody counted gets a straight line."""
    features = []
    for feature in schema.features or ():
        if feature.categories is None and not feature.quantiles:
            histogram = np.array(counts.histograms.get(feature.name, [0]))
            quantiles = (
                quantiles_of(histogram, midpoints(QUANTILE_COUNT)) if histogram.any() else [0.0]
            )
            feature = feature.model_copy(update={"quantiles": quantiles})
        features.append(feature)
    return _counted(schema, features, [counts])


def _counted(schema: Schema, features: list[Feature], counts: Sequence[Counts]) -> Schema:
    """Return the schema with these features, and with the classes' shares."""
    objectives = []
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
    categorical = matching(experiment.data.categorical, experiment.data.features)
    features = []
    for name in experiment.data.features:
        feature = declared_feature(experiment, name)
        if feature is None:
            column = _pooled(descriptions, name)
            feature = _feature(experiment, name, column, warnings, categorical=name in categorical)
        features.append(feature)
    labelled = [name for name, settings in experiment.objectives.items() if settings.kind]
    objectives = [_objective(experiment, name, descriptions, warnings) for name in labelled]
    width = sum(feature.width for feature in features)
    if not width:
        raise UserError(
            "No column of data.features has values that a client may share. "
            "`fedpareto check` at a site says what it withholds, and why."
        )
    return Schema(input_shape=(width,), objectives=objectives, features=features)


def _pooled(descriptions: Mapping[str, Description], column: str) -> PooledColumn:
    """Gather what the clients that have a column tell of it."""
    summaries = {
        client: told.columns[column]
        for client, told in descriptions.items()
        if column in told.columns
    }
    pooled = PooledColumn(
        categories_by_site={client: told.categories for client, told in summaries.items()},
        moments_by_site={c: told.moments for c, told in summaries.items() if told.moments},
    )
    if len(pooled.categories) > MOST_CATEGORIES_IN_ALL:
        raise UserError(
            f"A column has over {MOST_CATEGORIES_IN_ALL:,} categories at all sites together."
        )
    return pooled


def _feature(
    experiment: Experiment,
    name: str,
    column: PooledColumn,
    warnings: list[str],
    *,
    categorical: bool,
) -> Feature:
    data = experiment.data
    used = column.has_moments or bool(column.categories)
    if not used:
        warnings.append(
            f"Feature {name} is not used: no client has values of it that cover {data.min_count} "
            "rows (data.min_count) and do not look like identifiers. To use it all the same, give "
            f"it a line in [data.{'categories' if categorical else 'ranges'}]."
        )
    if categorical:
        warnings += column.rival_codes(f"Feature {name}")
        return Feature(name=name, categories=column.categories)
    warnings += column.rival_units(f"Feature {name}")
    mean, spread = column.mean_and_spread()
    if not data.standardize:
        return Feature(name=name, used=used, fill=mean)
    return Feature(name=name, used=used, fill=mean, offset=mean, scale=spread or 1.0)


def _objective(
    experiment: Experiment, name: str, descriptions: Mapping[str, Description], warnings: list[str]
) -> ObjectiveSpec:
    settings = experiment.objectives[name]
    assert settings.kind is not None
    kind = label_kind_named(settings.kind)
    label = settings.column or name
    holders = {c: told for c, told in descriptions.items() if c in (settings.clients or [c])}
    if settings.event:
        column = _pooled(holders, times_of_events(label, settings.event))
        needed = f"both columns {label!r} and {settings.event!r}"
        title = f"The time to an event of {name}"
    else:
        column = _pooled(holders, label)
        needed = f"a column {label!r}"
        title = f"Objective {name}"
    # Where everything is declared, the clients may keep even their columns' names to themselves.
    columns_are_named = any(told.columns for told in descriptions.values())
    declared = declared_objective(experiment, name)
    if not column.categories_by_site and (columns_are_named or not declared):
        raise UserError(
            f"Nobody holds the objective {name}: no client's table has {needed}. Check the "
            "spelling in [objectives]."
        )
    if declared:
        return declared
    spec = kind.agreed(name, settings, experiment.data, column)
    warnings += column.rival_codes(title) if kind.has_classes else column.rival_units(title)
    return spec
