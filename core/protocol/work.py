"""What an algorithm asks of its clients in a round."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, JsonValue

from fedpareto.core.record import Record
from fedpareto.core.schedules import Schedule
from fedpareto.core.tensors import Tensor

CALIBRATIONS = 4
"""So many last rounds calibrate the additive model, unless the run is very short."""
LOSS_CAP = 4.0
"""In a noisy release, a row's loss counts as at most this."""
MARGIN = 1 - 1e-6
"""Clipping stays this far inside its bound, which rounding could otherwise cross."""
MOST_FRONT_POINTS = 101
MOST_PROBES = 25
"""How many step sizes a line search may try in one round."""

Returns = Literal["gradients", "difference", "nothing", "sketches", "mixture", "sums"]


def gradient_rounds(rounds: int) -> int:
    """Say how many of the additive model's rounds train it. The rest calibrate it."""
    return rounds - min(CALIBRATIONS, rounds // 4)


def rough_rounds(rounds: int) -> int:
    """Say how many rounds of an analysis with ε only find the way to the optimum."""
    return rounds // 2


class Mix(Record):
    """One loss from several: the work of a weights-first round.

    A pair of `coefficients` says how an objective counts on the shared parameters, and on its own
    head. Shared parameters step at `shared_lr`. With `by_rows`, an objective also counts by the
    share of the client's rows that have its label.
    """

    coefficients: dict[str, tuple[FiniteFloat, FiniteFloat]]
    shared_lr: Annotated[FiniteFloat, Field(gt=0)]
    by_rows: bool


class LocalWork(Record):
    """A round's local training, and the form in which its result leaves the client.

    Attributes:
        returns: Each objective's summed gradients, the change of the model, or only the losses.
            A weights-first round asks for sketches of one gradient each, and then for the change
            from steps on a mixture of the losses. The additive model asks for "sums" over rows,
            and for no local training.
        exact_losses: Report the losses over all rows, and not those of the first batch.
        personal: Also take Ditto's steps on the personal model.
        batch_size: This client's, where it is above the job's.
        sketch: Keep the updates, and send this many numbers of each.
        task_specific: Flags the parameter tensors that count as one objective's own head.
        mix: What a mixture is made of.
        broadcast: A vector like the parameters, for the job's local update, if it reads one.
        only: The one objective that this model learns, if it is the baseline "single".
    """

    returns: Returns
    steps: int
    lr: float
    full_batch: bool = False
    exact_losses: bool = False
    personal: bool = False
    batch_size: Annotated[int, Field(ge=0)] = 0
    sketch: int = 0
    task_specific: list[bool] = []
    mix: Mix | None = None
    broadcast: Annotated[Tensor | None, Field(exclude=True)] = None
    only: str | None = None

    @property
    def by_objective(self) -> bool:
        """Whether the result has a row for each objective, and not one for the model."""
        return self.returns in ("gradients", "sketches")

    def update_width(self, parameters: int, *, noisy: bool) -> int:
        """How many numbers each row of the result has. A noisy sketch may end in its loss."""
        ends_in_loss = noisy and self.by_objective and self.exact_losses
        return (self.sketch or parameters) + ends_in_loss

    @property
    def measures(self) -> bool:
        """Tell the full gradients of `true_stationarity` from a round's training."""
        return self.returns == "gradients" and self.lr == 0

    @property
    def phase(self) -> Literal["measure", "weigh", "train"]:
        return "measure" if self.measures else "weigh" if self.returns == "sketches" else "train"


class WorkPlan(Record):
    """What a strategy will ask for over a whole run, so that a site can hold it to that."""

    returns: Returns
    steps: int
    full_batch: bool
    sketch: int
    schedule: Schedule
    line_search: bool
    true_stationarity: bool
    weigh_every: Annotated[int, Field(ge=0)] = 0
    """In a weights-first run, the rounds between weighings; 0 if it needs none."""
    statistics: dict[str, Annotated[float, Field(gt=0, lt=1)]] = {}
    """The statistics that are summed once, before training, each with its share of any ε."""
    update: str | None = None
    """The name of what a client does around its steps on the global model, if anything."""
    update_settings: dict[str, JsonValue] = {}
    """That update's keys of [strategy]."""
    front_points: Annotated[int, Field(ge=0, le=MOST_FRONT_POINTS)] = 0
    """So many models are scored at the end, in place of the evaluations on the way."""

    def releases(self, rounds: int) -> int:
        """Count the steps and weighings whose results leave a site in so many rounds."""
        weighings = -(-rounds // self.weigh_every) if self.weigh_every else 0
        return rounds * self.steps * (self.returns != "nothing") + weighings

    def weighs(self, round: int) -> bool:
        return bool(self.weigh_every) and (round - 1) % self.weigh_every == 0
