"""How many bytes a run's vectors take."""

from ..base import Algorithm
from ..state import RunSetup


def upload_bytes(algorithm: Algorithm, setup: RunSetup, held: int) -> int:
    """What a client that holds this many objectives sends in one round."""
    parameters, work = setup.initial.parameters, algorithm.local_work(1, setup)
    rows = {"gradients": held, "difference": 1, "nothing": 0}[work.returns]
    numbers = len(parameters) + rows * work.sketch if work.sketch else rows * len(parameters)
    return numbers * parameters.itemsize + setup.initial.buffers.nbytes if held else 0


def largest_message(algorithm: Algorithm, setup: RunSetup, held: int) -> int:
    """The largest vectors that travel either way, if no client holds more objectives."""
    initial = setup.initial
    gradients = held * initial.parameters.nbytes * (algorithm.evaluation_work() is not None)
    whole_model = sum(vector.nbytes for vector in vars(initial).values())
    return max(
        upload_bytes(algorithm, setup, held), gradients + initial.buffers.nbytes, whole_model
    )
