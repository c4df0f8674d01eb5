"""The tables of strategies, rules, aggregators, attacks and data sources.

A line gives the name that an experiment file uses, and where its code is. Nothing is imported
until it is needed. CONTRIBUTING.md shows how to add a line.
"""

import functools
import pkgutil
from typing import Any, NamedTuple

STRATEGIES = {
    "fsmgda": "strategies.fmgda:FSMGDA",
    "fmgda": "strategies.fmgda:FMGDA",
    "mgda": "strategies.mgda:MGDA",
    "smgda": "strategies.mgda:SMGDA",
    "ditto": "strategies.ditto:Ditto",
    "fedavg": "strategies.ditto:FedAvg",
    "local": "strategies.ditto:Local",
    "term": "strategies.fair:Term",
    "qffl": "strategies.fair:QFedAvg",
    "fedmgda+": "strategies.fair:FedMGDAPlus",
}
RULES = {
    "min-norm": "strategies.rules.minnorm:MinNormRule",
    "linear": "strategies.rules.scalarising:Linear",
    "chebyshev": "strategies.rules.chebyshev:Chebyshev",
    "wc-mgda": "strategies.rules.chebyshev:WCMGDA",
    "epsilon-constraint": "strategies.rules.constrained:EpsilonConstraint",
    "lexicographic": "strategies.rules.constrained:Lexicographic",
    "global-criterion": "strategies.rules.scalarising:GlobalCriterion",
    "utility": "strategies.rules.scalarising:Utility",
}
AGGREGATORS = {
    "mean": "strategies.aggregators.mean:Mean",
    "median": "strategies.aggregators.robust:Median",
    "trimmed-mean": "strategies.aggregators.robust:TrimmedMean",
    "clip": "strategies.aggregators.robust:Clip",
    "krum": "strategies.aggregators.robust:Krum",
    "multi-krum": "strategies.aggregators.robust:MultiKrum",
    "k-norm": "strategies.aggregators.robust:KNorm",
    "k-loss": "strategies.aggregators.robust:KLoss",
}
ATTACKS = {
    "labels": "client.attacks:LabelAttack",
    "noise": "client.attacks:NoiseAttack",
    "replacement": "client.attacks:ReplacementAttack",
}
TABLES = {"strategy": STRATEGIES, "rule": RULES, "aggregator": AGGREGATORS, "attack": ATTACKS}
USERS_OWN = {
    "rule": "strategies.rules.own:OwnRule",
    "aggregator": "strategies.aggregators.own:OwnAggregator",
    "attack": "client.attacks:OwnAttack",
}
"""The parts that stand in for a user's function."""


class Source(NamedTuple):
    """A data source's code, and the keys of [data] that it reads. Its file may need torch."""

    code: str
    reads: str = ""


DEALT = "partition sizes classes_per_client alpha min_rows"
TABULAR = "features categorical standardize test_fraction split fold_punctuation ranges categories"
SOURCES = {
    "multi-digits": Source("data.sources.digits:multi_digits", DEALT),
    "digit-grid": Source("data.sources.digits:digit_grid", DEALT),
    "mnist": Source("data.sources.mnist:mnist", f"{DEALT} test_fraction"),
    "multi-mnist": Source("data.sources.mnist:multi_mnist", DEALT),
    "fashion-mnist": Source("data.sources.mnist:fashion_mnist", DEALT),
    "river-flow": Source("data.sources.river_flow:river_flow", DEALT),
    "heart-disease": Source("data.sources.heart_disease:HeartDisease", TABULAR),
    "celeba": Source("data.sources.celeba:celeba", f"{DEALT} test_fraction path"),
    "leaf": Source("data.sources.leaf:Leaf", "path test_fraction"),
    "table": Source(
        "data.sources.table:OwnTables",
        f"{TABULAR} path files split_by group decimal missing encoding sheet optional",
    ),
    "python": Source("data.sources.datasets:OwnDatasets", "factory collate split"),
    "fonseca-fleming": Source("data.sources.synthetic:FonsecaFleming"),
    "point-estimation": Source(
        "data.sources.synthetic:PointEstimation", "samples dimensions sigma tau tau_corrupt"
    ),
}


def load(code: str) -> Any:
    return pkgutil.resolve_name(f"fedpareto.{code}")


@functools.cache
def fields_of(*kinds: str) -> dict[str, Any]:
    """Gather the settings of every part of these kinds. Parts that share a key must agree on it."""
    fields: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for kind in kinds:
        for code in filter(None, [*TABLES[kind].values(), USERS_OWN.get(kind)]):
            for key, field in load(code).model_fields.items():
                if field.is_required() or key in ("name", "kind", "fraction"):
                    raise TypeError(
                        f"The key {key} of {code} needs a default, and a name that is free."
                    )
                if repr(fields.setdefault(key, field)) != repr(field):
                    raise TypeError(f"{code} and {owners[key]} give the key {key} two meanings.")
                owners.setdefault(key, code)
    return fields
