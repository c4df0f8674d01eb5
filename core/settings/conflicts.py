"""Settings that are each valid, and cannot hold together."""

from collections.abc import Iterator, Sequence

from fedpareto.core.errors import listing, suggest

from .analysis import analysis_conflicts
from .declared import dataset_conflicts, declaration_conflicts
from .folds import fold_conflicts, scoring_conflicts
from .parts import strategy_of
from .private import privacy_conflicts
from .sections import BY_OBJECTIVE, Settings
from .variation import variation_conflicts

MOST_CLIENTS_AS_OBJECTIVES = 1000


def conflicts(experiment: Settings, objectives: Sequence[str] | None = None) -> Iterator[str]:
    """Yield a sentence for each conflict. Some show only once the data's objectives are known."""
    if experiment.data.is_per_client:
        yield from _per_client(experiment, objectives)
        objectives = objectives and experiment.client_names
    yield from _clients(experiment)
    yield from _objectives(experiment)
    yield from _judging(experiment)
    yield from fold_conflicts(experiment)
    yield from scoring_conflicts(experiment)
    yield from analysis_conflicts(experiment)
    yield from privacy_conflicts(experiment)
    yield from variation_conflicts(experiment)
    if experiment.data.is_table:
        yield from _table(experiment)
        yield from declaration_conflicts(experiment)
    if experiment.data.source == "python":
        yield from dataset_conflicts(experiment)
    if objectives:
        yield from _unjoined(experiment, objectives)
    for part in strategy_of(experiment).with_members():
        yield from part.conflicts(objectives)


def _unjoined(experiment: Settings, objectives: Sequence[str]) -> Iterator[str]:
    named = {
        f"strategy.{key}": getattr(experiment.strategy, key)
        for key, field in type(experiment.strategy).model_fields.items()
        if BY_OBJECTIVE in field.metadata
    }
    if isinstance(assignment := experiment.data.assignment, dict):
        named |= {f"data.assignment.{client}": held for client, held in assignment.items()}
    for key, names in named.items():
        for name in (name for name in names if name not in objectives):
            yield f"{key} names {name!r}, which is no objective.{suggest(name, objectives)}"


def _per_client(experiment: Settings, objectives: Sequence[str] | None) -> Iterator[str]:
    key = 'data.assignment = "per-client"'
    count = experiment.client_count or 0
    if count > MOST_CLIENTS_AS_OBJECTIVES:
        yield f"{key} takes at most {MOST_CLIENTS_AS_OBJECTIVES:,} clients, and not {count:,}."
    if count and experiment.client_names is None:
        yield f"{key} names the objectives after the clients, so list them in data.clients."
    if objectives and len(objectives) > 1:
        yield f"{key} needs one objective, and this experiment has {listing(objectives)}."


def _clients(experiment: Settings) -> Iterator[str]:
    names, count = experiment.client_names, experiment.client_count
    if experiment.data.clients == [] or (names and len(set(names)) < len(names)):
        yield "data.clients must list each client once."
    if count and (experiment.clients_per_round or 0) > count:
        yield f"clients_per_round is {experiment.clients_per_round}, with only {count} clients."
    asked = experiment.clients_per_round or count
    if asked and (experiment.min_clients or 0) > asked:
        yield f"min_clients is {experiment.min_clients}, but a round asks only {asked} clients."
    named = {
        f"objectives.{key}.clients": table.clients for key, table in experiment.objectives.items()
    }
    if isinstance(assignment := experiment.data.assignment, dict):
        named["data.assignment"] = list(assignment)
    known = set(names or ())
    for key, clients in named.items():
        for client in clients or ():
            if names and client not in known:
                yield f"{key} names {client!r}, which is no client.{suggest(client, names)}"


def _objectives(experiment: Settings) -> Iterator[str]:
    data = experiment.data
    if data.source in ("table", "python") and not experiment.objectives:
        yield f"Source {data.source} needs [objectives], with at least one objective."
    if data.source == "python" and data.factory is None:
        yield 'Source python needs data.factory = "module:function".'
    for name, objective in experiment.objectives.items():
        if objective.kind and not data.is_table and data.source != "python":
            yield (
                f"objectives.{name} has a kind, which only tables and your own datasets take; "
                f'with source {data.source}, name an Objective as "module:name".'
            )
    synthetic = data.source in ("fonseca-fleming", "point-estimation")
    if experiment.model.factory is None and synthetic != (experiment.model.name == "point"):
        yield f"Model {experiment.model.name} does not fit source {data.source}."


def _judging(experiment: Settings) -> Iterator[str]:
    data, personal = experiment.data, strategy_of(experiment).personal
    model = experiment.model
    if (model.is_tabular or model.is_additive) and not (data.is_table and data.standardize):
        yield f"Model {model.name} needs a table as its source, with data.standardize on."
    if personal and personal.kind == "refit" and not model.is_additive:
        yield 'personal.kind = "refit" needs model.name = "additive". Use "offsets" or "ditto".'
    if personal and personal.kind == "offsets":
        if experiment.model.factory is not None or experiment.model.name == "point":
            yield 'personal.kind = "offsets" shifts the heads of a built-in model; use "ditto".'
        if data.source == "python":
            yield 'personal.kind = "offsets" does not work on your own datasets; use "ditto".'
    if "single" in experiment.baselines and strategy_of(experiment).plan().returns == "nothing":
        yield 'The baseline "single" is held against a global model, and this strategy has none.'
    if "single" in experiment.baselines and strategy_of(experiment).plan().line_search:
        yield 'The baseline "single" has no line search. In place of "mgda", use "fmgda".'
    if "single" in experiment.baselines and model.is_additive:
        yield 'Model additive learns each label by itself, so it needs no baseline "single".'
    if experiment.site_baselines and (
        data.source in ("python", "celeba") or experiment.model.name == "point"
    ):
        yield (
            'The baselines "constant" and "alone" need rows of numbers with labels, which source '
            f"{data.source} lacks."
        )
    if experiment.subgroups and not data.is_table:
        yield f"subgroups names columns of a table, which source {data.source} lacks."
    chooses = experiment.keep == "best" or experiment.patience
    if chooses and not data.validation_fraction and data.source != "python":
        yield 'keep = "best" and patience go by validation rows. Set data.validation_fraction.'
    if data.is_table and data.test_fraction + data.validation_fraction >= 1:
        yield "data.test_fraction and data.validation_fraction leave no rows for training."


def _table(experiment: Settings) -> Iterator[str]:
    data = experiment.data
    if data.files and data.path:
        yield "Give either [data.files], or data.path with data.split_by, and not both."
    if data.path and not data.split_by:
        yield "data.path needs data.split_by, the column that says which client a row belongs to."
