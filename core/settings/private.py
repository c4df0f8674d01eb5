"""Settings that differential privacy or a secure sum cannot cover."""

from collections.abc import Iterator

from fedpareto.core.errors import listing, suggest

from .parts import strategy_of
from .sections import Privacy, Settings, Shared

MOST_RELEASES = 10**5
"""The most noisy steps in one run. Accounting for more would take too long."""


def privacy_conflicts(experiment: Settings) -> Iterator[str]:
    if (privacy := experiment.privacy) is None:
        return
    if not experiment.private and privacy.model_fields_set - {"secure_sum", "trusted_server"}:
        yield "[privacy] protects nothing without epsilon or secure_sum = true."
    if experiment.private and "single" in experiment.baselines:
        yield (
            'The baseline "single" trains one more model for each objective, and a private site '
            "answers each round only once. Leave it out."
        )
    if experiment.private and experiment.data.is_per_client:
        yield (
            'data.assignment = "per-client" weighs each site by its own exact update and loss, '
            "which privacy.epsilon and privacy.secure_sum hide. Leave one of them out."
        )
    if experiment.masked:
        yield from _masked(experiment, privacy)
    if experiment.noisy:
        yield from _noisy(experiment, privacy)
    if privacy.colluders is not None:
        yield from _shared(experiment, privacy, privacy.colluders)


def opening_conflicts(job: Shared, *, simulated: bool, real_sites: bool) -> Iterator[str]:
    """Yield why a run may not start here. A folder that holds such a run still opens."""
    if job.privacy is None:
        return
    if job.noisy and job.privacy.noise_from_seed and not simulated:
        yield (
            "With privacy.noise_from_seed the server can take the noise off again, so only the "
            "memory back end allows it. Remove that line."
        )
    if job.noisy and job.attack and job.attack.fraction and job.attack.kind == "labels":
        yield (
            'attack.kind = "labels" mixes the labels of different rows, which privacy.epsilon '
            "does not cover. Remove one of the two."
        )
    if real_sites and job.masked and job.privacy.absent and not job.noisy:
        yield (
            "With privacy.absent above 0, the difference of two sums can give an absent site's "
            "update away. Set privacy.absent = 0, or add privacy.epsilon."
        )
    if real_sites and job.shares_noise and not job.privacy.peers:
        yield (
            "With privacy.colluders a site relies on the others' noise, so privacy.peers must pin "
            "their keys. Have each site run `fedpareto enrol`, and add --experiment FILE to "
            "`fedpareto provision`."
        )


def _shared(experiment: Settings, privacy: Privacy, colluders: int) -> Iterator[str]:
    """Only a plain sum of the sites' clipped gradients may hold their parts of one noise."""
    if not (experiment.noisy and experiment.masked):
        yield "privacy.colluders shares the noise, so it needs epsilon and secure_sum = true."
    count = experiment.client_count
    if count and count - privacy.absent - colluders < 1:
        yield (
            f"privacy.colluders = {colluders} and privacy.absent = {privacy.absent} leave none of "
            f"the {count} sites to add the noise."
        )
    strategy = strategy_of(experiment)
    if strategy.plan().steps > 1:
        yield (
            "privacy.colluders needs local.steps = 1. A second step would depend on the site's "
            "own part of the noise, which is too small."
        )
    local = experiment.local
    unfit = {
        "local.optimizer": local.optimizer != "sgd",
        "local.momentum": local.momentum,
        "local.clip": local.clip,
        strategy.label: strategy.keeps_client_state,
        "[attack]": experiment.attack and experiment.attack.fraction,
    }
    for key in (key for key, used in unfit.items() if used):
        yield f"With privacy.colluders each site sends a plain sum, so {key} cannot be used."


def _masked(experiment: Settings, privacy: Privacy) -> Iterator[str]:
    strategy = strategy_of(experiment)
    if strategy.keeps_client_state and not experiment.noisy:
        yield (
            f"With {strategy.label} each site keeps a state, through which a server could single "
            "its update out of a sum. Add privacy.epsilon, or leave out privacy.secure_sum."
        )
    reader = strategy.reader_of_replies()
    if reader:
        yield (
            f"{reader.label.capitalize()} reads each site's reply, and privacy.secure_sum gives "
            "only their sum."
        )
    count, names = experiment.client_count, experiment.client_names
    if count and count - privacy.absent < privacy.min_sites:
        yield (
            f"A secure sum needs privacy.min_sites = {privacy.min_sites} sites, and of {count} "
            f"with privacy.absent = {privacy.absent}, it may have {count - privacy.absent}."
        )
    if count and (experiment.clients_per_round or count) < count - privacy.absent:
        yield "clients_per_round leaves out more sites than privacy.absent allows."
    if "data.clients" in experiment.may_vary:
        yield "With privacy.secure_sum, may_vary cannot hold data.clients: they hide each site."
    if privacy.peers and names and set(privacy.peers) != set(names):
        yield f"privacy.peers must pin each of {listing(names)}, and no other."


def _noisy(experiment: Settings, privacy: Privacy) -> Iterator[str]:
    data, names = experiment.data, experiment.client_names or ()
    if not privacy.rows:
        yield "privacy.epsilon needs privacy.rows: each site's rough size, as far as it is public."
    elif isinstance(privacy.rows, dict) and names:
        if lacking := [name for name in names if name not in privacy.rows]:
            yield f"privacy.rows gives no size for {listing(lacking)}."
        for name in sorted(privacy.rows.keys() - set(names)):
            yield f"privacy.rows names {name!r}, which is no client.{suggest(name, names)}"
    if data.is_table and data.split != "stable" and data.group is None:
        yield 'With privacy.epsilon, set data.split = "stable", so that no row moves others.'
    if data.source == "leaf":
        yield "Source leaf reads its classes from the rows, which privacy.epsilon does not allow."
    unfit = {
        "stop_below": experiment.stop_below,
        "patience": experiment.patience,
        'keep = "best"': experiment.keep == "best",
        "data.validation_fraction": data.validation_fraction,
        'threshold = "balanced"': not experiment.model.is_additive
        and any(table.threshold == "balanced" for table in experiment.objectives.values()),
    }
    for key in (key for key, used in unfit.items() if used):
        yield f"{key} goes by figures that privacy.epsilon withholds. Leave it out."
    strategy = strategy_of(experiment)
    for reader in strategy.readers_of_exact_figures():
        yield f"{reader} needs exact figures, which privacy.epsilon withholds."
    if strategy.plan().front_points and data.is_table and not data.test_fraction:
        yield "With privacy.epsilon, a front is scored on test rows. Raise data.test_fraction."
    steps = strategy.plan().releases(experiment.rounds)
    if steps > MOST_RELEASES:
        yield f"The run has {steps:,} noisy steps, and the limit is {MOST_RELEASES:,}."
