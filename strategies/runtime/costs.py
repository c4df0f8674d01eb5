"""How many bytes a run's vectors take."""

from fedpareto.core.settings import Experiment
from fedpareto.core.settings.sections import MULTI_GRADIENT

from .setup import RunSetup


def upload_bytes(experiment: Experiment, setup: RunSetup, held: int) -> int:
    """What a client that holds this many objectives sends in one round."""
    parameters, strategy = setup.initial.parameters, experiment.strategy
    numbers = len(parameters) * (strategy.name != "local")
    if strategy.name in MULTI_GRADIENT:
        numbers = numbers + held * strategy.sketch if strategy.sketch else held * numbers
    return numbers * parameters.itemsize + setup.initial.buffers.nbytes if held else 0


def largest_message(experiment: Experiment, setup: RunSetup, held: int) -> int:
    """The largest vectors that travel either way, if no client holds more objectives."""
    initial = setup.initial
    gradients = held * initial.parameters.nbytes * experiment.strategy.true_stationarity
    whole_model = sum(vector.nbytes for vector in vars(initial).values())
    return max(
        upload_bytes(experiment, setup, held), gradients + initial.buffers.nbytes, whole_model
    )
