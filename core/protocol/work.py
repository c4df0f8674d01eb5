"""What an algorithm asks of its clients in a round."""

from typing import Annotated, Literal

from pydantic import Field

from ..record import Record
from ..schedules import Schedule

MOST_PROBES = 25
"""How many step sizes a line search may try in one round."""

Returns = Literal["gradients", "difference", "nothing"]
TaskSpecific = Annotated[list[bool], Field(alias="private")]


class LocalWork(Record):
    """A round's local training, and the form in which its result leaves the client.

    Attributes:
        returns: Each objective's summed gradients, the change of the model, or only the losses.
        exact_losses: Report the losses over all rows, and not those of the first batch.
        personal: Also take Ditto's steps on the personal model.
        batch_size: This client's, where it is above the job's.
        sketch: Keep the updates, and send this many numbers of each.
        task_specific: For a sketch, flags the parameter tensors that only one objective reaches.
    """

    returns: Returns
    steps: int
    lr: float
    full_batch: bool = False
    exact_losses: bool = False
    personal: bool = False
    batch_size: Annotated[int, Field(ge=0)] = 0
    sketch: int = 0
    task_specific: TaskSpecific = []


class WorkPlan(Record):
    """What a strategy will ask for over a whole run, so that a site can hold it to that."""

    returns: Returns
    steps: int
    full_batch: bool
    sketch: int
    schedule: Schedule
    line_search: bool
    true_stationarity: bool
