"""From the clients' descriptions of their data to one schema."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedpareto.core.errors import UserError, listing
from fedpareto.core.imports import resolve
from fedpareto.core.labels import identity, rank
from fedpareto.core.losses import as_objective
from fedpareto.core.protocol.messages import Description
from fedpareto.core.settings import Experiment
from fedpareto.core.task import ColumnSummary, Feature, ObjectiveSpec, Schema

log = logging.getLogger(__name__)

Summaries = Mapping[str, ColumnSummary]
"""One column's summaries, by client."""


def agree(experiment: Experiment, descriptions: Mapping[str, Description]) -> Schema:
    ordered = dict(sorted(descriptions.items()))
    tabular = experiment.data.is_table
    schema = _from_columns(experiment, ordered) if tabular else _common(ordered)
    specs = dict(schema.specs)
    for name, own in experiment.objectives.items():
        if own.factory is not None:
            key = f"objectives.{name}"
            found = as_objective(key, resolve(key, own.factory, Path(experiment.base_dir)))
            lower = list(found.lower_is_better)
            specs[name] = ObjectiveSpec(
                name=name, kind="custom", outputs=found.outputs, lower_is_better=lower
            )
    objectives = list(specs.values())
    return Schema(input_shape=schema.input_shape, objectives=objectives, features=schema.features)


def _common(descriptions: Mapping[str, Description]) -> Schema:
    """Take what most clients describe. Any other finds out when it joins."""
    votes = Counter(own.known.model_dump_json() for own in descriptions.values() if own.known)
    if not votes:
        raise UserError("No client described its data.")
    return Schema.model_validate_json(votes.most_common(1)[0][0])


def _from_columns(experiment: Experiment, descriptions: Mapping[str, Description]) -> Schema:
    def summaries(column: str) -> Summaries:
        return {
            name: own.columns[column] for name, own in descriptions.items() if column in own.columns
        }

    features = [_feature(experiment, name, summaries(name)) for name in experiment.data.features]
    objectives = [
        _objective(experiment, name, summaries(own.column or name))
        for name, own in experiment.objectives.items()
        if own.kind
    ]
    width = sum(feature.width for feature in features)
    if not width:
        raise UserError("No column of data.features has values that a client may share.")
    return Schema(input_shape=(width,), objectives=objectives, features=features)


def _feature(experiment: Experiment, name: str, summaries: Summaries) -> Feature:
    data = experiment.data
    used = any(own.moments or own.categories for own in summaries.values())
    if not used:
        log.warning(
            "Feature %s is not used: no client has values of it that cover %d rows "
            "(data.min_count) and do not look like identifiers.",
            *(name, data.min_count),
        )
    if identity(name) in map(identity, data.categorical):
        _warn_of_rival_codes(f"Feature {name}", summaries)
        return Feature(name=name, categories=_classes(summaries))
    mean, spread = _mean_and_spread(summaries)
    if not data.standardize:
        return Feature(name=name, used=used, fill=mean)
    return Feature(name=name, used=used, fill=mean, offset=mean, scale=spread or 1.0)


def _objective(experiment: Experiment, name: str, summaries: Summaries) -> ObjectiveSpec:
    settings, least = experiment.objectives[name], experiment.data.min_count
    summaries = {c: own for c, own in summaries.items() if c in (settings.clients or summaries)}
    if not summaries:
        raise UserError(
            f"Nobody holds the objective {name}: no client's table has a column "
            f"{settings.column or name!r}. Check its spelling in [objectives]."
        )
    if settings.kind == "regression":
        mean, spread = _mean_and_spread(summaries) if experiment.data.standardize else (0.0, 1.0)
        return ObjectiveSpec(
            name=name, kind="regression", outputs=1, mean=mean, scale=spread or 1.0
        )
    classes = _classes(summaries)
    if len(classes) < 2:
        raise UserError(
            f"Nobody holds the objective {name}: it needs two classes that each cover {least} "
            f"training rows at some client (data.min_count), and has {listing(classes) or 'none'}. "
            'If its labels are measurements, make it "regression".'
        )
    if settings.kind == "binary" and len(classes) > 2:
        found = "; ".join(f"{c} has {listing(own.categories)}" for c, own in summaries.items())
        raise UserError(
            f"objectives.{name} is binary, but has {len(classes)} classes ({found}). Spell its "
            'labels alike everywhere, or make it "multiclass".'
        )
    _warn_of_rival_codes(f"Objective {name}", summaries)
    return ObjectiveSpec.classifier(name, classes, binary=settings.kind == "binary")


def _warn_of_rival_codes(column: str, summaries: Summaries) -> None:
    """Two sites with no value in common, as with M and F against 1 and 2, may mean the same."""
    coded = {client: own.categories for client, own in summaries.items() if own.categories[1:]}
    codes = {frozenset(map(identity, values)): client for client, values in coded.items()}
    largest = max(codes, key=len, default=frozenset())
    if rivals := [client for values, client in codes.items() if values.isdisjoint(largest)]:
        both = "; ".join(f"{c} has {listing(coded[c])}" for c in (codes[largest], rivals[0]))
        log.warning(
            "%s has no value in common between two sites (%s), so each value counts as its own. "
            "If they mean the same, spell them alike.",
            *(column, both),
        )


def _classes(summaries: Summaries) -> list[str]:
    spellings: dict[str, str] = {}
    for own in summaries.values():
        for category in own.categories:
            spellings.setdefault(identity(category), category)
    return sorted(spellings.values(), key=rank)


def _mean_and_spread(summaries: Summaries) -> Sequence[float]:
    """Pool the sites' moments. A spread that is only rounding error counts as none."""
    parts = [own.moments for own in summaries.values() if own.moments]
    count = sum(part.count for part in parts) or 1
    mean = sum(part.count * part.mean for part in parts) / count
    squares = sum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
    spread = math.sqrt(squares / count)
    return mean, spread if spread > 1e-12 * abs(mean) else 0.0
