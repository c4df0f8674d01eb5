"""Every request of the server's and every reply of a client's. This is the wire protocol."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from ..record import Record
from ..scores import Score
from ..task import ColumnSummary, Schema, Size, Task
from .work import LocalWork, TaskSpecific

PROTOCOL = 1

Which = Literal["global", "personal"]
Split = Literal["train", "test"]
Scores = dict[Which, dict[str, dict[Split, Score]]]
Vector = Annotated[Tensor, Field(exclude=True)]
"""A tensor that travels as raw bytes beside the message's JSON."""


class Request(Record):
    run: str


class Reply(Record):
    pass


class Describe(Request):
    """Opens a run: what does the client's data look like?"""

    settings: dict[str, Any]


class Description(Reply):
    """A table is described by its columns, and any other source by its schema."""

    name: str
    known: Schema | None = None
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)


class Join(Request):
    """Hands over the task, the initial model, and the objectives that the client may hold."""

    settings: dict[str, Any]
    task: Task
    assigned: list[str]
    corrupt: bool
    parameters: Vector
    buffers: Vector
    frozen: Vector


class Joined(Reply):
    """The client's row of the matrix A, with the parameters that each of its losses reaches."""

    name: str
    rows: Size
    labelled: dict[str, Annotated[Size, Field(ge=1)]]
    reach: dict[str, list[int]]
    warnings: Annotated[list[str], Field(max_length=100)] = Field(default_factory=list)


class AboutModel(Request):
    """A request that carries the global model.

    `accepted` is the last round whose reply the server used from this client, and so names the
    personal model to go on from.
    """

    round: int
    accepted: int
    parameters: Vector
    buffers: Vector


class Train(AboutModel, LocalWork):
    """Do this work from this model, as one of so many `participants`."""

    participants: int = 1


class Update(Reply):
    """One row of `updates` for each objective in `losses`, or one row for a difference."""

    losses: dict[str, float]
    updates: Vector
    buffers: Vector
    chosen_lambda: float | None = None
    warnings: Annotated[list[str], Field(max_length=100)] = Field(default_factory=list)


class Combine(Request):
    """Return one combination of the updates that were sketched in this round.

    The coefficients are `shared` on most parameters, and `own` on the task-specific ones.
    """

    round: int
    shared: list[float]
    own: list[float]
    task_specific: TaskSpecific


class Combination(Reply):
    update: Vector


class Probe(AboutModel):
    """Return each objective's training loss at this model."""


class Losses(Reply):
    losses: dict[str, float]


class Evaluate(AboutModel):
    """Score the global model and the personal one."""


class Evaluation(Reply):
    """Scores by model, objective and split."""

    scores: Scores


class Finish(AboutModel):
    """Closes a run: keep this model."""


class Finished(Reply):
    pass


REPLY_TO: dict[type[Request], type[Reply]] = {
    Describe: Description,
    Join: Joined,
    Train: Update,
    Combine: Combination,
    Probe: Losses,
    Evaluate: Evaluation,
    Finish: Finished,
}
