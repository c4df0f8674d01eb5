"""Which keys an agreed experiment may leave to the server."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from fedpareto.core.errors import suggest

from .explain import keys_of
from .sections import Settings, Shared

VARIABLE = (
    *("rounds", "evaluate_every", "baselines", "device", "objectives.*.threshold"),
    *("local.lr", "local.steps", "local.weight_decay", "local.stack"),
    *("local.momentum", "local.clip", "local.eval_batch_size"),
    *("model.name", "model.hidden", "model.dropout", "data.assignment"),
    *("strategy", "strategy.*", "personal", "personal.*", "attack", "attack.*"),
    *(key for key in Settings.model_fields if key not in Shared.model_fields),
)
"""A key is fixed until it is listed here. None of these decides which rows or columns are read."""


def variation_conflicts(experiment: Settings) -> Iterator[str]:
    """Yield a sentence for each key of `may_vary` that is unknown, or must stay as agreed."""
    known = [".".join(path) for path in keys_of(Settings)] if experiment.may_vary else []
    # Only where each client brings its own rows do the others not decide which rows it gets.
    variable = VARIABLE + ("data.clients",) * (experiment.data.source in ("table", "python"))
    for key in experiment.may_vary:
        if not any(fnmatchcase(key, pattern) for pattern in known):
            yield f"may_vary names {key!r}, which is no key.{suggest(key, known)}"
        elif not any(fnmatchcase(key, pattern) for pattern in variable):
            yield (
                f"may_vary cannot hold {key}: a server that could change it could learn about "
                "single rows. Agree on a file for each of its values."
            )


def free_on_resume(job: Shared) -> list[str]:
    """List the keys that may change while a site is bound to a private job.

    Under differential privacy the rounds are binding, since σ was fixed for their number.
    """
    free = ["device", "evaluate_every", "baselines", "subgroups", "local.stack"]
    free.append("data.known_in_advance")
    return free if job.noisy else [*free, "rounds"]
