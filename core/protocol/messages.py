"""Every request of the server's and every reply of a client's. This is the wire protocol."""

from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat
from torch import Tensor

from fedpareto.core.record import Record
from fedpareto.core.task import ColumnSummary, Schema, Size, Task

from .scores import Gain, Prior, ResidualSums, Score
from .work import LocalWork, WorkPlan

Which = Literal["global", "personal", "constant", "alone"]
Split = Literal["train", "validation", "test"]
Phase = Literal["columns", "counts", "weigh", "train", "combine", "measure", "evaluate"]
Scores = dict[Which, dict[str, dict[Split, Score]]]
Thresholds = dict[Which, dict[str, Annotated[float, Field(gt=0, lt=1)]]]
Warnings = Annotated[list[str], Field(max_length=100)]
Vector = Annotated[Tensor, Field(exclude=True)]
"""A tensor that travels as raw bytes beside the message's JSON."""


class BadMessage(ValueError):
    """A message that does not follow the protocol."""


class Request(Record):
    run: str


class Reply(Record):
    pass


class Opening(Request):
    """A request that carries the job: its settings, and the plan of its work."""

    settings: dict[str, Any]
    work: WorkPlan


class Describe(Opening):
    """Opens a run: what does the client's data look like?"""


class Description(Reply):
    """A table is described by its columns, and any other source by its schema."""

    name: str
    known: Schema | None = None
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)


class Count(Opening):
    """The tabular model's second opening exchange: how are the values spread, at this scaling?"""

    agreed: Schema


class Counts(Reply):
    """A histogram for each number that has over two values, and each label's rows by class.

    `gaps` names the numbers that some training row lacks.
    """

    histograms: dict[str, list[Size]]
    gaps: list[str]
    classes: dict[str, list[Size]]


class Join(Opening):
    """Hands over the task, the initial model, and the objectives that the client may hold."""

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
    warnings: Warnings = []


class AboutModel(Request):
    """A request that carries the global model.

    `accepted` is the last round whose reply the server used from this client, and so names the
    personal model to go on from. `keep` names older rounds that the run may still go back to.
    """

    round: int
    accepted: int
    keep: Annotated[list[int], Field(max_length=4)] = Field(default_factory=list)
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
    warnings: Warnings = []


class Combine(Request):
    """Return one combination of the updates that were sketched in this round.

    The coefficients are `shared` on most parameters, and `own` on the task-specific ones.
    """

    round: int
    shared: list[float]
    own: list[float]
    task_specific: list[bool]


class Combination(Reply):
    update: Vector


class Probe(AboutModel):
    """Return each objective's training loss at this model."""


class Losses(Reply):
    losses: dict[str, float]


class SumResiduals(AboutModel):
    """At the end of a run: how far is this model off, on the whole, at this client?"""


class Residuals(Reply):
    sums: dict[str, ResidualSums]


class Closing(Record):
    """What the clients' residuals came to, by objective.

    `constants` are the outputs of the constant baseline, and `priors` shrink the offsets.
    """

    constants: dict[str, list[FiniteFloat]] = Field(default_factory=dict)
    priors: dict[str, Prior] = Field(default_factory=dict)


class Evaluate(AboutModel):
    """Score the global model and the personal one. A `closing` one adds offsets and baselines.

    With `thresholds`, right answers are counted at those, and no baseline is scored.
    """

    closing: Closing | None = None
    thresholds: Thresholds = Field(default_factory=dict)


class Evaluation(Reply):
    """Scores by model, objective and split, and by objective the gain over training alone."""

    scores: Scores
    gains: dict[str, Gain] = Field(default_factory=dict)


class Finish(AboutModel):
    """Closes a run: keep this model, with the thresholds that were found for each model."""

    closing: Closing | None = None
    thresholds: Thresholds = Field(default_factory=dict)


class Finished(Reply):
    warnings: Warnings = []


class NoisyUpdate(Reply):
    """Answers `Train` under differential privacy: a difference, or a sketch for each objective."""

    updates: Vector


class NoisyScores(Reply):
    """Answers the last `Evaluate` under differential privacy: a short vector for each objective."""

    sums: dict[str, list[FiniteFloat]]


class Card(Record):
    """A site's word that it has an answer to one request, signed with its certificate's key.

    `key` is its X25519 key for the run. `answer` is a random name of this very answer, so that no
    two share their masks. `blocks` gives the weight and the size of each part of it. Without TLS
    there is no certificate, and so no signature.
    """

    name: str
    key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    answer: Annotated[str, Field(pattern="^[0-9a-f]{0,64}$")]
    blocks: dict[str, tuple[Annotated[Size, Field(ge=1)], Size]]
    certificate: Annotated[str, Field(max_length=10_000)] = ""
    signature: Annotated[str, Field(pattern="^([0-9a-f]{2}){0,200}$")] = ""


class Ready(Reply):
    """Under a secure sum, this takes the place of any reply with numbers. The site keeps those.

    It has no card if its numbers are too large to be summed.
    """

    card: Card | None


class Collect(Request):
    """Send the answer that was kept for this round and phase, masked for these sites."""

    round: int
    phase: Phase
    cards: list[Card]
    by_rows: bool


class Tally(Opening):
    """Under a secure sum, this asks for the columns' moments or, once they are `agreed`, counts.

    It comes first without `cards`, and then with them, as a `Collect` would.
    """

    agreed: Schema | None = None
    cards: list[Card] = Field(default_factory=list)


class Masked(Reply):
    """The blocks of a card that do not sit out, one after another, as 64-bit words."""

    words: Vector


REPLY_TO: dict[type[Request], type[Reply]] = {
    Describe: Description,
    Count: Counts,
    Join: Joined,
    Train: Update,
    Combine: Combination,
    Probe: Losses,
    SumResiduals: Residuals,
    Evaluate: Evaluation,
    Finish: Finished,
    Tally: Masked,
    Collect: Masked,
}
"""A private run has other replies to some of these: `Ready`, `NoisyUpdate` and `NoisyScores`."""


def phase_of(request: Request) -> Phase:
    """A private site answers one request for each round and phase. The opening is round 0."""
    match request:
        case Tally():
            return "counts" if request.agreed else "columns"
        case Train() | Collect():
            return request.phase
    return "combine" if isinstance(request, Combine) else "evaluate"


def size_of(reply: Reply) -> int:
    """Count the bytes that a reply's fields and vectors would take on the wire."""
    vectors = (value.nbytes for value in vars(reply).values() if isinstance(value, Tensor))
    return len(reply.model_dump_json()) + sum(vectors)
