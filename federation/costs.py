"""How many bytes a run's vectors take."""

from fedpareto.privacy.protection import Protection
from fedpareto.training.updates.base import update_of

from .algorithm import PlaysRounds
from .state import RunSetup

SCORES_BYTES = 2**17
"""Room for one objective's scores at one point of a front, histograms included."""


def upload_bytes(algorithm: PlaysRounds, protection: Protection, setup: RunSetup, held: int) -> int:
    """What a client that holds this many objectives sends in a round, on average."""
    if not held:
        return 0
    parameters = setup.initial.parameters
    work = algorithm.local_work(1, setup)
    rows = held if work.by_objective else int(work.returns != "nothing")
    numbers = len(parameters) + rows * work.sketch if work.sketch else rows * len(parameters)
    plan = algorithm.plan()
    if plan.weigh_every:
        numbers += held * plan.sketch // plan.weigh_every
    return _reply_bytes(protection, setup, numbers) * (1 + protection.job.fold_count)


def largest_message(
    algorithm: PlaysRounds, protection: Protection, setup: RunSetup, held: int
) -> int:
    """The largest vectors that travel either way, if no client holds more objectives."""
    job = protection.job
    widest = algorithm.plan().sketch
    if algorithm.evaluation_work() is not None:
        widest = max(widest, len(setup.initial.parameters))
    sent = sum(vector.nbytes for vector in vars(setup.initial).values())
    if update_of(algorithm.plan()).broadcasts:
        sent += setup.initial.parameters.nbytes
    return max(
        (algorithm.plan().front_points + 4 * len(job.subgroups)) * held * SCORES_BYTES,
        upload_bytes(algorithm, protection, setup, held),
        _reply_bytes(protection, setup, held * widest),
        sent * (1 + job.fold_count),
    )


def _reply_bytes(protection: Protection, setup: RunSetup, numbers: int) -> int:
    """Count so many numbers like the parameters, and the buffers that go with them."""
    buffers = setup.initial.buffers
    updates = protection.bytes_of(numbers, setup.initial.parameters.itemsize)
    return updates + protection.bytes_of(len(buffers), buffers.itemsize)
