"""Settings that cannot hold in an analysis, which fits regressions on all rows."""

from collections.abc import Iterator

from fedpareto.core.spelling import matching

from .sections import Settings

FEWEST_NOISY_ROUNDS = 4
MOST_SITES_WITH_NOISE = 100


def analysis_conflicts(experiment: Settings) -> Iterator[str]:
    if experiment.analysis is None:
        return
    data = experiment.data
    if not data.is_table:
        yield f"[analysis] needs a table, and the source is {data.source}."
    unfit = {
        "[model]": not experiment.model.is_additive,
        "[personal]": experiment.personal,
        "baselines": experiment.baselines,
        "subgroups": experiment.subgroups,
        "start_from": experiment.start_from,
        "rounds = 0": experiment.only_scores,
        "test or validation rows": data.test_fraction or data.validation_fraction or data.folds,
        "data.assignment": data.assignment != "all",
    }
    for key in (key for key, used in unfit.items() if used):
        yield f"[analysis] fits regressions on all rows, so it cannot have {key}."
    if experiment.min_clients or (experiment.privacy and experiment.privacy.absent):
        yield "[analysis] needs every site in each round. Remove min_clients and privacy.absent."
    by = experiment.analysis.by
    if by and data.group and matching([by], [data.group]):
        yield f"analysis.by cannot be {by}, which names each person (data.group)."
    for name, table in experiment.objectives.items():
        if name in data.features:
            yield f"objectives.{name} has the name of a feature. Give it another."
        if table.label_kind is None or table.label_kind.effect_measure is None:
            yield (
                f"[analysis] has no effects for {name}. Give it the kind binary, regression or "
                "survival."
            )
    if experiment.noisy:
        yield from _with_noise(experiment)


def _with_noise(experiment: Settings) -> Iterator[str]:
    for name in experiment.event_columns:
        yield (
            f"With privacy.epsilon, {name} can have no hazard ratios: in Cox's model one patient "
            "changes every other's part, so noise cannot hide a patient. Use a binary label, such "
            "as death within a year, or an exact analysis (--no-private)."
        )
    if not 0 < len(experiment.client_names or ()) <= MOST_SITES_WITH_NOISE:
        yield (
            "With privacy.epsilon, [analysis] gives each site an intercept. List up to "
            f"{MOST_SITES_WITH_NOISE} names in data.clients."
        )
    if experiment.rounds < FEWEST_NOISY_ROUNDS:
        yield f"With privacy.epsilon, [analysis] needs at least {FEWEST_NOISY_ROUNDS} rounds."
