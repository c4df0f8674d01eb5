"""Which keys a given source, model, strategy and rule read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .sections import MULTI_GRADIENT

if TYPE_CHECKING:
    from .experiment import Experiment


def unused_keys(experiment: Experiment) -> dict[str, str]:
    """Map each key that has no effect on this experiment to the setting that makes it so."""
    data, model, strategy = experiment.data, experiment.model, experiment.strategy
    source, name, rule = data.source, strategy.name, strategy.rule
    unused: dict[str, str] = {}

    def only_if(used: bool, keys: str, cause: str) -> None:
        table, _, names = keys.rpartition(": ")
        for key in [] if used else names.split():
            unused.setdefault(f"{table}.{key}" if table else key, cause)

    cause = f"source {source}"
    tabular = data.is_table
    dealt = not tabular and source not in ("leaf", "python", "fonseca-fleming", "point-estimation")
    only_if(dealt, "data: partition sizes classes_per_client alpha min_rows", cause)
    only_if(source in ("table", "leaf", "celeba"), "data: path", cause)
    only_if(source == "table", "data: files split_by group decimal", cause)
    only_if(tabular, "data: features categorical standardize", cause)
    split = tabular or source == "leaf" or data.partition == "natural"
    only_if(split, "data: test_fraction", cause)
    only_if(source == "python", "data: factory", cause)
    only_if(source == "point-estimation", "data: samples dimensions sigma tau tau_corrupt", cause)
    cause = f"partition {data.partition}"
    only_if(data.partition == "classes", "data: classes_per_client", cause)
    only_if(data.partition == "dirichlet", "data: alpha", cause)
    only_if(data.partition != "natural", "data: sizes min_rows", cause)

    only_if(model.factory is None, "model: name hidden", "a model factory")
    only_if(model.name == "mlp", "model: hidden", f"model {model.name}")

    cause = f"strategy {name}"
    steering = "preference ideal limits order tolerance p utility min_weight"
    options = f"strategy: rule normalize heads sketch true_stationarity {steering}"
    only_if(name in MULTI_GRADIENT, options, cause)
    only_if(name in MULTI_GRADIENT, "stop_below", cause)
    only_if(name not in ("mgda", "smgda"), "local: steps", cause)
    only_if(
        name not in ("mgda", "fmgda") or experiment.ditto_lambdas != (), "local: batch_size", cause
    )
    only_if(name not in ("mgda", "local"), "strategy: lr", cause)
    only_if(name != "mgda", "strategy: schedule", cause)
    only_if(name not in ("local", "fedmgda+"), "strategy: average", cause)
    averages = name not in ("local", "term", "qffl", "fedmgda+")
    only_if(averages, "strategy: aggregator assumed_corrupt", cause)
    only_if(name != "local", "personal: lambda candidates", cause)
    only_if(name == "term", "strategy: tilt", cause)
    only_if(name == "qffl", "strategy: q", cause)
    only_if(name == "fedmgda+", "strategy: epsilon", cause)
    chooses = experiment.personal is not None and experiment.personal.lambda_ == "auto"
    only_if(chooses, "personal: candidates", "a fixed lambda")
    only_if(experiment.clients_per_round is not None, "sampling", "all clients in every round")

    cause = f"aggregator {strategy.aggregator}"
    only_if(strategy.aggregator != "mean", "strategy: assumed_corrupt", cause)
    only_if(strategy.aggregator == "mean", "strategy: average", cause)

    cause = f"rule {rule}" if isinstance(rule, str) else "your own rule"
    aims_at_ideal = rule in ("chebyshev", "wc-mgda", "global-criterion")
    only_if(
        aims_at_ideal or rule in ("linear", "epsilon-constraint"), "strategy: preference", cause
    )
    only_if(aims_at_ideal, "strategy: ideal", cause)
    only_if(experiment.weighs_by_length, "strategy: normalize", cause)
    only_if(rule == "min-norm", "strategy: min_weight", cause)
    only_if(rule == "epsilon-constraint", "strategy: limits", cause)
    only_if(rule == "lexicographic", "strategy: order tolerance", cause)
    only_if(rule == "global-criterion", "strategy: p", cause)
    only_if(rule == "utility", "strategy: utility", cause)
    return unused
