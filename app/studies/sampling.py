"""Asking Optuna for a search's next settings.

Each proposal follows from the seed and the trials before it, and from no state of Optuna's. So a
search that was stopped goes on as an unbroken one would.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedpareto.core.seeds import derive
from fedpareto.core.settings.export import portable

from .space import Range
from .template import Choices

Space = Mapping[str, Range | Choices]
Trial = dict[str, Any]
"""An entry of search.json. Its `proposal` has the settings, with each choice as its text."""

SAMPLERS = ("gp", "nsga2")
RANDOM_TRIALS = 5
POPULATION = 8
MOST_OBJECTIVES_FOR_GP = 4
"""With more, working out a hypervolume's expected gain takes longer than most runs."""


def propose(space: Space, done: Sequence[Trial], *, sampler: str | None, seed: int) -> Trial:
    import optuna

    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    values = _values(done)
    objectives = values.shape[1]
    seed = derive(seed, "search", len(done)) % 2**32
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            study = optuna.create_study(
                directions=["minimize"] * objectives, sampler=_sampler(sampler, objectives, seed)
            )
            for trial, row in zip(done, values.tolist(), strict=True):
                study.add_trial(
                    optuna.trial.create_trial(
                        params=trial["proposal"],
                        distributions=distributions,
                        values=row,
                        system_attrs=trial["generation"],
                    )
                )
            study.ask(distributions)
    finally:
        optuna.logging.set_verbosity(verbosity)
    asked = study.trials[-1]
    return {
        "settings": {key: _shown(space[key], asked.params[key]) for key in space},
        "proposal": asked.params,
        "generation": {key: own for key, own in asked.system_attrs.items() if "generation" in key},
    }


def _sampler(name: str | None, objectives: int, seed: int) -> Any:
    from optuna import samplers

    if name == "nsga2" or (name is None and objectives > MOST_OBJECTIVES_FOR_GP):
        return samplers.NSGAIISampler(population_size=POPULATION, seed=seed)
    return samplers.GPSampler(n_startup_trials=RANDOM_TRIALS, seed=seed)


def _distribution(dimension: Range | Choices) -> Any:
    from optuna import distributions

    if not isinstance(dimension, Range):
        return distributions.CategoricalDistribution(list(dimension))
    low, high, log = dimension.low, dimension.high, dimension.is_logarithmic
    if dimension.is_whole:
        return distributions.IntDistribution(int(low), int(high), log=log)
    return distributions.FloatDistribution(low, high, log=log)


def _values(done: Sequence[Trial]) -> np.ndarray:
    """Give a row of losses for each trial. One that failed counts as the worst so far.

    The logarithm keeps which trial dominates which, and keeps one huge loss from flattening all.
    """
    found = np.array([list(trial["losses"].values()) for trial in done if trial["losses"]])
    if not len(found):
        return np.zeros((len(done), 1))
    if found.min() > 0:
        found = np.log(found)
    values = np.tile(found.max(0), (len(done), 1))
    values[[bool(trial["losses"]) for trial in done]] = found
    return values


def _shown(dimension: Range | Choices, proposed: Any) -> Any:
    """A choice that is an object stays under its name."""
    if isinstance(dimension, Range):
        return proposed
    value = dimension[proposed]
    return value if portable(value) == value else proposed
