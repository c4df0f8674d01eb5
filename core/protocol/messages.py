"""The requests of the server and the replies of a client. `federation/queries/` gives them life."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, FiniteFloat
from torch import Tensor

from fedpareto.core.record import Record
from fedpareto.core.schema import ColumnSummary, Schema, Size
from fedpareto.core.settings.values import MOST_FOLDS, Name
from fedpareto.core.task import Task

from .scores import Gain, Prior, Recalibration, RecalibrationSums, ResidualSums, Score
from .work import LocalWork, WorkPlan

Which = Literal["global", "personal", "constant", "alone"]
Split = Literal["train", "validation", "test"]
Phase = Annotated[str, Field(pattern="^[a-z][a-z_]{0,39}$")]
"""Names one of a round's summed exchanges, and a file in a site's journal."""
Scores = dict[Which, dict[str, dict[Split, Score]]]
Thresholds = dict[Which, dict[str, Annotated[float, Field(gt=0, lt=1)]]]
Doubt = Literal["unproven", "no better than a constant", "replaced by a constant"]
Doubts = dict[str, Doubt]
"""The objectives on which noisy test scores do not show that the global model beats a constant."""
Unit = Annotated[float, Field(ge=1e-6, le=1e12)]
Warnings = Annotated[list[str], Field(max_length=100)]
Vector = Annotated[Tensor, Field(exclude=True)]
"""A tensor that travels as raw bytes beside the message's JSON."""
Fold = Annotated[int, Field(ge=0, le=MOST_FOLDS)]
"""Which of a cross-validated run's models is meant. The final one is 0."""
MOST_GROUPS = 50


class BadMessage(ValueError):
    """A message that does not follow the protocol."""


class Request(Record):
    """What the server sends. `kinds` finds a subclass by its name on the wire."""

    kinds: ClassVar[dict[str, type["Request"]]] = {}
    run: str

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Request.kinds[cls.__name__] = cls


class Reply(Record):
    """What a client sends. `kinds` finds a subclass by its name in a journal."""

    kinds: ClassVar[dict[str, type["Reply"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Reply.kinds[cls.__name__] = cls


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


class Tally(Opening):
    """Asks for the columns' moments alone, where a protected `Description` holds none."""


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


class CountBins(Opening):
    """One of a private opening's histograms. `edges` has the inner borders of each number's bins.

    The first has none, for its bins lie between the powers of two.
    """

    phase: Phase
    edges: list[list[FiniteFloat]]


class Join(Opening):
    """Hands over the task, the initial model, and the objectives that the client may hold.

    The `earlier_runs` trained that model. With `is_resplit`, this client was in one of them, under
    a split by which it trained on rows that this run would test on.
    """

    task: Task
    assigned: list[str]
    corrupt: bool
    earlier_runs: Annotated[list[Name], Field(max_length=1000)] = Field(default_factory=list)
    is_resplit: bool = False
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


class SumStatistic(Request):
    """Before the first round: sum one of the job's statistics over the training rows."""

    statistic: Phase


class StatisticSum(Reply):
    """A plain sum over a site's rows."""

    values: Vector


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


class AboutFold(AboutModel):
    """A request that may carry a fold's model, and then concerns only that fold's training rows."""

    fold: Fold = 0


class WithFolds(AboutModel):
    """A request that also carries the folds' models, a row for each.

    Where the folds are sites, a client gets only the model that it was left out of. That model is
    `untrained` on the objectives that nobody else holds.
    """

    untrained: list[str] = Field(default_factory=list)
    fold_parameters: Annotated[Tensor | None, Field(exclude=True)] = None
    fold_buffers: Annotated[Tensor | None, Field(exclude=True)] = None


class Train(AboutFold, LocalWork):
    """Do this work from this model, as one of so many `participants`."""

    participants: int = 1
    broadcast: Annotated[Tensor | None, Field(exclude=True)] = None


class Update(Reply):
    """One row of `updates` for each objective in `losses`, or one row for a difference."""

    losses: dict[str, float]
    updates: Vector
    buffers: Vector
    chosen_lambda: float | None = None
    warnings: Warnings = []


class TrainFolds(AboutModel, LocalWork):
    """One `Train` for each of the `folds`, which each have a row of the vectors."""

    folds: list[Fold]
    batch_sizes: list[Annotated[int, Field(ge=0)]]
    participants: list[int]


class FoldUpdates(Reply):
    """One `Update` for each fold. Their rows of `updates` follow each other."""

    losses: list[dict[str, float]]
    updates: Vector
    buffers: Vector
    chosen_lambdas: list[float | None]
    warnings: Warnings = []


class SumGradients(AboutFold):
    """A round of the additive model. Each objective's residuals are divided by one of `sizes`.

    A row's gradient is then clipped to the `bound`.
    """

    sizes: list[Unit]
    bound: Unit


class SumCalibration(AboutFold):
    """How far off are the additive model's level and slope? Its scores have about these spreads."""

    spreads: list[Unit]


class SumAnalysis(AboutModel):
    """A round of an analysis: each label's score and information, at its `coefficients`."""

    coefficients: list[list[Annotated[float, Field(ge=-1e12, le=1e12)]]]


class Combine(Request):
    """Return one combination of the updates that were sketched in this round.

    The coefficients are `shared` on most parameters, and `own` on the task-specific ones.
    """

    round: int
    fold: Fold = 0
    shared: list[float]
    own: list[float]
    task_specific: list[bool]


class Combination(Reply):
    update: Vector


class Probe(AboutFold):
    """Return each objective's training loss at this model."""


class Losses(Reply):
    losses: dict[str, float]


class SumResiduals(AboutModel):
    """At the end of a run: how far is this model off, on the whole, at this client?"""


class Residuals(Reply):
    sums: dict[str, ResidualSums]


class SumUnseen(WithFolds):
    """How well do the folds' models fit the rows that they never saw, once recalibrated so?"""

    recalibrations: dict[str, Recalibration]


class UnseenSums(Reply):
    """For each model of the request, the sums by objective."""

    folds: list[dict[str, RecalibrationSums]]


class Closing(Record):
    """What the clients' residuals came to, by objective.

    `constants` are the outputs of the constant baseline, and `priors` shrink the offsets.
    """

    constants: dict[str, list[FiniteFloat]] = Field(default_factory=dict)
    priors: dict[str, Prior] = Field(default_factory=dict)


class Evaluate(WithFolds):
    """Score the global model and the personal one. A `closing` one adds offsets and baselines.

    With `thresholds`, right answers are counted at those, and no baseline is scored. The model of
    the baseline "single" is scored on its `only` objective.
    """

    only: str | None = None
    closing: Closing | None = None
    thresholds: Thresholds = Field(default_factory=dict)


class Evaluation(Reply):
    """Scores by model, objective and split, and by objective the gain over training alone."""

    scores: Scores
    gains: dict[str, Gain] = Field(default_factory=dict)


class DescribeSubgroups(Request):
    """How are the values of the job's `subgroups` spread?"""


class Spreads(Reply):
    """For each column of many numbers: its rows, and the medians of equal blocks of them."""

    columns: dict[str, tuple[Size, Annotated[list[FiniteFloat], Field(max_length=100)]]]


class EvaluateSubgroups(WithFolds):
    """Score each subgroup. A column with `cuts` is divided at those, and any other by value."""

    closing: Closing | None = None
    thresholds: Thresholds = Field(default_factory=dict)
    cuts: dict[str, Annotated[list[FiniteFloat], Field(max_length=3)]]


class SubgroupScores(Reply):
    """The scores of the model that the site uses, by column, objective and group."""

    scores: dict[str, dict[str, Annotated[dict[str, Score], Field(max_length=MOST_GROUPS + 1)]]]


class EvaluateFront(Request):
    """Score a model for each of the `mixes`: that mix of the `controls`, which have a row each."""

    round: int
    mixes: list[list[FiniteFloat]]
    controls: Vector
    buffers: Vector


class FrontScores(Reply):
    points: list[Evaluation]


class Finish(WithFolds):
    """Closes a run: keep this model, with the thresholds that were found for each model."""

    closing: Closing | None = None
    thresholds: Thresholds = Field(default_factory=dict)
    doubts: Doubts = Field(default_factory=dict)


class Finished(Reply):
    warnings: Warnings = []


class NoisyUpdate(Reply):
    """Answers `Train` under differential privacy: a difference, or a sketch for each objective.

    With shared noise, these are plain sums of clipped gradients, in units of the clipping bound.
    """

    updates: Vector


class NoisyScores(Reply):
    """Answers the last `Evaluate` under differential privacy: a short vector for each objective."""

    sums: dict[str, list[FiniteFloat]]


class NoisyFrontScores(Reply):
    points: list[NoisyScores]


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


class CollectOpening(Opening):
    """A `Collect` before the site has joined, and so with the job. All sites count alike."""

    by_rows: ClassVar[bool] = False
    phase: Phase
    cards: list[Card]


class Masked(Reply):
    """The blocks of a card that do not sit out, one after another, as 64-bit words."""

    words: Vector


def fold_of(request: Request) -> int:
    """Return the fold that a request is about. Most are about the final model."""
    return request.fold if isinstance(request, AboutFold | Combine) else 0


def size_of(reply: Reply) -> int:
    """Count the bytes of a reply's vectors."""
    return sum(value.nbytes for value in vars(reply).values() if isinstance(value, Tensor))
