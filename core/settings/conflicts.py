"""Settings that are each valid, and cannot hold together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..errors import suggest
from .sections import MULTI_GRADIENT

if TYPE_CHECKING:
    from .experiment import Experiment

MIN_SKETCH = 16


def conflicts(experiment: Experiment) -> Iterator[str]:
    """Yield a sentence for each conflict that shows without any data."""
    yield from _clients(experiment)
    yield from _objectives(experiment)
    if experiment.data.is_table:
        yield from _table(experiment)
    if experiment.strategy.name in MULTI_GRADIENT:
        yield from _steering(experiment)


def conflicts_with(experiment: Experiment, objectives: Sequence[str]) -> Iterator[str]:
    """Yield a sentence for each setting that does not fit the objectives of the data."""
    strategy, assignment = experiment.strategy, experiment.data.assignment
    named = {
        f"strategy.{key}": list(getattr(strategy, key))
        for key in ("preference", "ideal", "limits", "order")
    }
    if isinstance(assignment, dict):
        named |= {f"data.assignment.{client}": held for client, held in assignment.items()}
    for key, names in named.items():
        for name in names:
            if name not in objectives:
                yield f"{key} names {name!r}, which is no objective.{suggest(name, objectives)}"
    if strategy.preference and (absent := set(objectives) - set(strategy.preference)):
        yield f"strategy.preference has no number for {min(absent)!r}; give each objective one."
    if strategy.min_weight * len(objectives) > 1:
        yield (
            f"strategy.min_weight can be at most 1/{len(objectives)}, since the weights of the "
            f"{len(objectives)} objectives sum to 1."
        )
    if strategy.rule == "epsilon-constraint" and set(objectives) <= set(strategy.limits):
        yield "strategy.limits must leave out at least one objective: the one to minimise."


def _clients(experiment: Experiment) -> Iterator[str]:
    names, count = experiment.client_names, experiment.client_count
    if experiment.data.clients == [] or (names and len(set(names)) < len(names)):
        yield "data.clients must list each client once."
    if count and (experiment.clients_per_round or 0) > count:
        yield f"clients_per_round is {experiment.clients_per_round}, with only {count} clients."
    asked = experiment.clients_per_round or count
    if asked and (experiment.min_clients or 0) > asked:
        yield f"min_clients is {experiment.min_clients}, but a round asks only {asked} clients."
    named = {f"objectives.{key}.clients": own.clients for key, own in experiment.objectives.items()}
    if isinstance(assignment := experiment.data.assignment, dict):
        named["data.assignment"] = list(assignment)
    known = set(names or ())
    for key, clients in named.items():
        for client in clients or ():
            if names and client not in known:
                yield f"{key} names {client!r}, which is no client.{suggest(client, names)}"


def _objectives(experiment: Experiment) -> Iterator[str]:
    data = experiment.data
    if data.source in ("table", "python") and not experiment.objectives:
        yield f"Source {data.source} needs [objectives], with at least one objective."
    if data.source == "python" and data.factory is None:
        yield 'Source python needs data.factory = "module:function".'
    for name, objective in experiment.objectives.items():
        if objective.kind and not data.is_table:
            yield (
                f"objectives.{name} has a kind, which only tables take; with source "
                f'{data.source}, name an Objective as "module:name".'
            )
    synthetic = data.source in ("fonseca-fleming", "point-estimation")
    if experiment.model.factory is None and synthetic != (experiment.model.name == "point"):
        yield f"Model {experiment.model.name} does not fit source {data.source}."


def _table(experiment: Experiment) -> Iterator[str]:
    data = experiment.data
    features = [feature.strip().casefold() for feature in data.features]
    if not features or len(set(features)) < len(features):
        yield "data.features must list the input columns, each once."
    for name in data.categorical:
        if name.strip().casefold() not in features:
            yield f"data.categorical names {name!r}, which is not in data.features."
    for name, objective in experiment.objectives.items():
        if objective.kind and (objective.column or name).strip().casefold() in features:
            yield f"The label of objectives.{name} is also in data.features; take it out there."
    if data.files and data.path:
        yield "Give either [data.files], or data.path with data.split_by, and not both."
    if data.path and not data.split_by:
        yield "data.path needs data.split_by, the column that says which client a row belongs to."


def _steering(experiment: Experiment) -> Iterator[str]:
    strategy = experiment.strategy
    if strategy.sketch and strategy.aggregator != "mean":
        yield (
            f"strategy.aggregator {strategy.aggregator} needs whole updates, so it cannot be "
            "used with strategy.sketch; set sketch = 0."
        )
    if 0 < strategy.sketch < MIN_SKETCH:
        yield f"strategy.sketch must be 0, or at least {MIN_SKETCH}."
    if strategy.preference and not any(strategy.preference.values()):
        yield "strategy.preference needs at least one number above 0."
    if len(set(strategy.order)) < len(strategy.order):
        yield "strategy.order must list each objective once."
    for rule, key in (("epsilon-constraint", "limits"), ("utility", "utility")):
        if strategy.rule == rule and not getattr(strategy, key):
            yield f"Rule {rule} needs strategy.{key}."
