"""How many bytes a run's vectors take."""

from fedpareto.strategies.base import Algorithm

from .state import RunSetup

MASKED_BYTES = 8


def upload_bytes(algorithm: Algorithm, setup: RunSetup, held: int) -> int:
    """What a client that holds this many objectives sends in a round, on average."""
    parameters, work = setup.initial.parameters, algorithm.local_work(1, setup)
    rows = held if work.by_objective else int(work.returns != "nothing")
    numbers = len(parameters) + rows * work.sketch if work.sketch else rows * len(parameters)
    if (plan := algorithm.plan()).weigh_every:
        numbers += held * plan.sketch // plan.weigh_every
    if algorithm.experiment.masked:
        return (numbers + len(setup.initial.buffers)) * MASKED_BYTES * bool(held)
    return numbers * parameters.itemsize + setup.initial.buffers.nbytes if held else 0


def largest_message(algorithm: Algorithm, setup: RunSetup, held: int) -> int:
    """The largest vectors that travel either way, if no client holds more objectives."""
    initial = setup.initial
    gradients = held * initial.parameters.nbytes * (algorithm.evaluation_work() is not None)
    sketches = held * algorithm.plan().sketch * initial.parameters.itemsize
    measured = (max(gradients, sketches) + initial.buffers.nbytes) * (
        1 + algorithm.experiment.masked
    )
    whole_model = sum(vector.nbytes for vector in vars(initial).values())
    return max(upload_bytes(algorithm, setup, held), measured, whole_model)
