"""What the server knows of a run: what its opening fixed, and where it stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fedpareto.core.record import Record

if TYPE_CHECKING:
    from torch import Tensor

    from fedpareto.core.layout import ModelState
    from fedpareto.core.task import Task


CONTROL_POINTS = "control_points"


def mixed(controls: Tensor, mix: Sequence[float]) -> Tensor:
    """Return Σ mix_j θ_j. The server and the sites all work a point of a front out by this."""
    return (controls.double().new_tensor(mix) @ controls.double()).to(controls.dtype)


class ClientInfo(Record):
    """A client's training rows, and how many have a label for each objective that it holds."""

    rows: int
    labelled: dict[str, int]
    corrupt: bool

    def weight(self, objective: str | None = None, *, by_rows: bool) -> float:
        """How much the client counts in an objective's mean, or else in that of the models."""
        if not by_rows:
            return 1.0
        return self.rows if objective is None else self.labelled[objective]


class Origin(Record):
    """The `runs` that trained the first model, and the `sites` that it trained at.

    Those that are `resplit` trained there on rows that this run's split would test on.
    """

    runs: list[str] = []
    sites: list[str] = []
    resplit: list[str] = []


@dataclass
class RunSetup:
    """What the opening of a run fixes.

    `clients` is the matrix A, and grows when a client joins late. `reach` lists, for each
    objective, the parameter tensors in its autograd graph. `statistics` has the sums that the
    job takes before training, by name.
    """

    task: Task
    initial: ModelState
    clients: dict[str, ClientInfo] = field(default_factory=dict)
    reach: dict[str, list[int]] = field(default_factory=dict)
    statistics: dict[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)

    @property
    def objectives(self) -> list[str]:
        return list(self.task.specs)

    def first_state(self) -> ServerState:
        return ServerState(0, self.initial.parameters, self.initial.buffers)

    def state_dict(self, state: ServerState) -> dict[str, Tensor]:
        model = replace(self.initial, parameters=state.parameters, buffers=state.buffers)
        return self.task.layout.state_dict(model)

    def task_specific(self) -> list[bool]:
        """Flag the parameter tensors that only one objective reaches."""
        counts = [0] * len(self.task.layout.parameters.slots)
        for reached in self.reach.values():
            for at in reached:
                counts[at] += 1
        return [count == 1 for count in counts]


@dataclass(frozen=True)
class ServerState:
    """Where a run stands after a round. This is what a checkpoint holds.

    `accepted` gives each client's last round that counted. `first_loss` is the typical loss of
    round 1, by which divergence is judged. `moments` is the server's optimiser's state, and
    `loss_means` the running mean of each regression's loss. `weighing` is what a weights-first
    run keeps between its weighings. A run that learns the whole front keeps its control points
    among the `moments`, and `parameters` are the model for its `preference`. A cross-validated run
    has the states of its `folds`, each with its number as its `fold`.
    """

    round: int
    parameters: Tensor
    buffers: Tensor
    accepted: Mapping[str, int] = field(default_factory=dict)
    rule_state: dict[str, Any] = field(default_factory=dict)
    first_loss: float | None = None
    moments: Mapping[str, Tensor] = field(default_factory=dict)
    loss_means: Mapping[str, float] = field(default_factory=dict)
    weighing: Mapping[str, Any] = field(default_factory=dict)
    preference: Mapping[str, float] = field(default_factory=dict)
    fold: int = 0
    folds: tuple[ServerState, ...] = ()
