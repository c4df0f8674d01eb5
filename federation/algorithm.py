"""What a federation needs of a strategy. `strategies/base.py` has the class that provides it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, cast

from fedpareto.core.callback import Callback
from fedpareto.core.protocol.work import LocalWork, WorkPlan
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.parts import strategy_of
from fedpareto.core.tensors import Tensor

from .cohorts.base import Cohort
from .state import RunSetup, ServerState

Metrics = dict[str, Any]


class Front(NamedTuple):
    """The points of a front to score: each one's preference, and its mix of the control points."""

    controls: Tensor
    preferences: list[dict[str, float]]
    mixes: list[list[float]]


class PlaysRounds(Protocol):
    def plan(self) -> WorkPlan: ...

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork: ...

    def evaluation_work(self) -> LocalWork | None: ...

    def play(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]: ...

    def play_single(self, state: ServerState, cohort: Cohort, objective: str) -> ServerState: ...

    def front(self, state: ServerState, setup: RunSetup) -> Front | None: ...

    def evaluate(self, state: ServerState, cohort: Cohort) -> Metrics: ...

    def callbacks(self, setup: RunSetup) -> list[Callback]: ...

    def warnings(self, setup: RunSetup) -> Iterator[str]: ...

    def paced_by(self) -> str | None: ...


def algorithm_in(experiment: Experiment) -> PlaysRounds:
    return cast(PlaysRounds, strategy_of(experiment))
