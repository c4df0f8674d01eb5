"""Settings that cannot hold with cross-validation, or in a run that only scores."""

from collections.abc import Iterator

from .parts import strategy_of
from .sections import Settings
from .values import MOST_FOLDS

_HOLD_OUT = "Set data.folds = 0 and data.test_fraction = 0.3."


def fold_conflicts(experiment: Settings) -> Iterator[str]:
    data = experiment.data
    if not data.folds or experiment.only_scores:
        return
    if not data.is_table:
        yield f"data.folds divides a table's rows, and source {data.source} has its own test rows."
        return
    if experiment.noisy:
        yield f"With privacy.epsilon, each fold's model would add to the noise. {_HOLD_OUT}"
    elif experiment.masked:
        yield (
            "With privacy.secure_sum a site answers each round only once, and the folds' sums "
            f"would give parts of it away. {_HOLD_OUT}"
        )
    if strategy_of(experiment).plan().front_points:
        yield f"A front from one run is scored on held-out rows, and not by folds. {_HOLD_OUT}"
    if "single" in experiment.baselines and not data.test_fraction:
        yield f'The baseline "single" is scored on held-out rows, and not by folds. {_HOLD_OUT}'
    if data.folds == "sites":
        yield from _by_site(experiment)


def _by_site(experiment: Settings) -> Iterator[str]:
    key = 'data.folds = "sites"'
    count = experiment.client_count
    if count and experiment.client_names is None:
        yield f"{key} leaves each site out by its name, so list the names in data.clients."
    if count and not 2 <= count <= MOST_FOLDS:
        yield f"{key} needs 2 to {MOST_FOLDS} sites, and not {count:,}. Give a number of folds."
    if experiment.data.is_per_client:
        yield f'{key} would leave an objective out, since data.assignment is "per-client".'
    if not strategy_of(experiment).trains_global_model:
        yield f"{key} tests a global model, and this strategy has none."


def scoring_conflicts(experiment: Settings) -> Iterator[str]:
    if not experiment.only_scores:
        return
    if not experiment.start_from:
        yield "rounds = 0 trains nothing, so it needs start_from: the run whose model is scored."
    strategy = strategy_of(experiment)
    unfit = {
        strategy.label: not strategy.trains_global_model,
        "strategy.front_points": strategy.plan().front_points,
        'the baseline "single"': "single" in experiment.baselines,
        "[attack]": experiment.attack and experiment.attack.fraction,
    }
    for key in (key for key, used in unfit.items() if used):
        yield f"rounds = 0 only scores a global model, so it cannot have {key}."
