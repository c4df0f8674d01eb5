"""The keys that have no effect, going by what the chosen source and parts say that they read."""

from fedpareto.core import registry

from .parts import strategy_of
from .sections import Settings


def unused_keys(experiment: Settings) -> dict[str, str]:
    """Map each key that has no effect on this experiment to the setting that makes it so."""
    data, model, strategy = experiment.data, experiment.model, strategy_of(experiment)
    unused: dict[str, str] = {}

    def only_if(used: bool, keys: str, cause: str) -> None:
        for key in [] if used else keys.split():
            unused.setdefault(key, cause)

    reads = registry.SOURCES[data.source].reads.split()
    for key in " ".join(source.reads for source in registry.SOURCES.values()).split():
        only_if(key in reads, f"data.{key}", f"source {data.source}")
    cause, natural = f"partition {data.partition}", data.partition == "natural"
    only_if(data.partition == "classes", "data.classes_per_client", cause)
    only_if(data.partition == "dirichlet", "data.alpha", cause)
    only_if(not natural, "data.sizes data.min_rows", cause)
    only_if(natural or "partition" not in reads, "data.test_fraction", cause)

    only_if(model.factory is None, "model.name model.hidden model.dropout", "a model factory")
    only_if(model.name in ("mlp", "tabular"), "model.hidden", f"model {model.name}")
    only_if(
        model.name not in ("linear", "additive", "point"), "model.dropout", f"model {model.name}"
    )

    only_if(model.factory is not None, "model.frozen", f"model {model.name}")
    only_if(experiment.local.optimizer == "sgd", "local.momentum", "an optimizer other than sgd")

    only_if(experiment.masked, "privacy.min_sites privacy.absent privacy.peers", "no secure_sum")
    noise = "privacy.delta privacy.rate privacy.clip privacy.rows"
    noise += " privacy.noise_from_seed privacy.public_start"
    only_if(not experiment.noisy, "privacy.trusted_server", "privacy.epsilon")
    only_if(experiment.noisy, noise, "no privacy.epsilon")
    only_if(not experiment.noisy, "local.round_rows", "privacy.epsilon")

    mixes = strategy.plan().returns == "mixture"
    only_if(not experiment.noisy, "strategy.sketch", "privacy.epsilon")
    only_if(not experiment.noisy or bool(strategy.personal), "local.batch_size", "privacy.epsilon")
    only_if(not mixes or strategy.plan().weigh_every > 0, "strategy.weigh_every", "fixed weights")

    parts, members = strategy.with_members(), strategy.members()
    for part in parts:
        only_if(False, part.ignores, part.label)
    read = {key for part in parts for key in type(part).model_fields}
    only_if("options" in read, "strategy.options", "a built-in rule and aggregator")
    for kind in experiment.strategy.kinds:
        for key in registry.fields_of(kind):
            only_if(key in read, f"strategy.{key}", members.get(kind, strategy).label)
    only_if(mixes, "strategy.weigh_every", "no weights_first")
    if experiment.personal:
        personal = experiment.personal
        only_if(personal.is_trained, "personal.lambda personal.candidates", personal.kind)
    chooses = experiment.personal is not None and experiment.personal.lambda_ == "auto"
    only_if(chooses, "personal.candidates", "a fixed lambda")
    only_if(experiment.clients_per_round is not None, "sampling", "all clients in every round")
    return unused
