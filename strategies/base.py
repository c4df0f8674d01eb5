"""What every strategy is: settings, the work that it asks for, and one round."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, cast

from fedpareto.core import registry
from fedpareto.core.callback import Callback
from fedpareto.core.protocol.work import LocalWork, Returns, WorkPlan
from fedpareto.core.schedules import Rates, Schedule, decay
from fedpareto.core.settings.parts import Part, StrategyPart, part_of, strategy_of
from fedpareto.core.settings.sections import Settings
from fedpareto.core.settings.values import NotNegative, Positive, one_of
from fedpareto.core.tensors import Tensor
from fedpareto.federation.algorithm import Front
from fedpareto.federation.cohorts.accumulators import Accumulator
from fedpareto.federation.cohorts.base import Aggregate, Cohort
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.strategies.aggregators.base import Aggregator
from fedpareto.strategies.maths.optimizers import Optimizer, precondition

Metrics = dict[str, Any]
ADAM_LR = 0.01


class Algorithm(StrategyPart):
    """A strategy. Its fields are its keys in [strategy], and it keeps no state of its own."""

    ignores = "stop_below"
    line_search: ClassVar[bool] = False

    lr: Positive | None = None
    schedule: Schedule = "constant"
    optimizer: Optimizer = "sgd"
    weight_decay: NotNegative = 0.0
    aggregator: Annotated[Any, one_of(registry.TABLES["aggregator"], or_code=True)] = "mean"

    @abstractmethod
    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Play round `state.round`. Return the state with its new parameters, and any figures."""

    def play(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Play `round`, or a variant of it that the settings choose."""
        return self.round(state, cohort)

    def play_single(self, state: ServerState, cohort: Cohort, objective: str) -> ServerState:
        """Play a round of the baseline "single": the same steps and rates, on one objective."""
        rates = self.rates(state.round)
        work = LocalWork(
            returns="gradients",
            steps=self.steps,
            lr=rates.local,
            full_batch=self.plan().full_batch,
            exact_losses=self.averaging.reads_losses,
            only=objective,
        )
        aggregate = cohort.aggregate(work, self.averaging.accumulator([objective]))
        state, direction = self._single_direction(state, cohort, aggregate)
        return self.descend(state, direction, rates.server, cohort.setup)

    def _single_direction(
        self, state: ServerState, cohort: Cohort, found: Aggregate
    ) -> tuple[ServerState, Tensor]:
        """Summed gradients times η_L are minus the difference that this strategy steps by."""
        return state, found.means[0] * self.rates(state.round).local

    def front(self, state: ServerState, setup: RunSetup) -> Front | None:
        """Return the points to score, if the run has learnt a whole front."""
        return None

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        """By default, clients take K steps on the mean of their losses and return the change."""
        return self.work(round, "difference", exact_losses=self.averaging.reads_losses)

    def plan(self) -> WorkPlan:
        """Sites work this out too. So `local_work` runs no user's code when it gets no setup."""
        work = self.local_work(1, None)
        return WorkPlan(
            returns=work.returns,
            steps=work.steps,
            full_batch=work.full_batch,
            sketch=work.sketch,
            schedule=self.schedule,
            line_search=self.line_search,
            true_stationarity=self.evaluation_work() is not None,
        )

    def rates(self, round: int) -> Rates:
        """Return η_L and η. A difference carries the schedule's decay, which Adam undoes."""
        local, _ = decay(self.schedule, round, self.experiment.rounds, steps=1, exact=False)
        return Rates(
            self.experiment.local.lr * local,
            self.server_lr * (local if self.optimizer == "adam" else 1),
        )

    def descend(
        self, state: ServerState, direction: Tensor, eta: float, setup: RunSetup
    ) -> ServerState:
        """x ← x − η d, or the optimiser's step for the gradient d. Only weight matrices decay."""
        if self.weight_decay:
            segment = setup.task.layout.parameters
            matrices = segment.mask([len(slot.shape) > 1 for slot in segment.slots])
            direction = direction + self.weight_decay * state.parameters * matrices
        step, moments = precondition(self.optimizer, direction, state.moments, state.round)
        return replace(state, parameters=(-eta * step).add_(state.parameters), moments=moments)

    def accumulator(self, keys: Sequence[str], round: int) -> Accumulator:
        return self.averaging.accumulator(keys)

    def evaluation_work(self) -> LocalWork | None:
        """Return the work, if any, that `evaluate` asks for."""
        return None

    def evaluate(self, state: ServerState, cohort: Cohort) -> Metrics:
        """Return figures to add to an evaluation, from a cohort of all honest clients."""
        return {}

    def callbacks(self, setup: RunSetup) -> list[Callback]:
        return []

    def summary(self) -> Metrics:
        """Return what a run's summary says of these settings, beside the strategy's name."""
        return {}

    def warnings(self, setup: RunSetup) -> Iterator[str]:
        """Yield what the user should know of these settings with this model and these clients."""
        yield from ()

    def paced_by(self) -> str | None:
        """Name the setting, if any, by which a round depends on how many rounds there are."""
        paced = self.schedule in ("cosine", "corollary")
        return f'strategy.schedule = "{self.schedule}"' if paced else None

    def reader_of_replies(self) -> Part | None:
        if not self.trains_global_model:
            return None
        if "aggregator" not in self.members():  # it has its own way to average
            return self
        if not self.averaging.linear:
            return self.averaging
        return self if self.line_search else None

    def readers_of_exact_figures(self) -> Iterator[str]:
        work = self.local_work(1, None)
        if work.returns == "difference" and work.exact_losses:
            averaging = self.members().get("aggregator", self)
            yield f"{averaging.label.capitalize()} reads losses, and so"

    @property
    def steps(self) -> int:
        return self.experiment.local.steps

    @property
    def server_lr(self) -> float:
        return self.lr or (ADAM_LR if self.optimizer == "adam" else self._default_lr())

    @cached_property
    def averaging(self) -> Aggregator:
        return cast(Aggregator, self._member("aggregator", self.aggregator))

    def members(self) -> dict[str, Part]:
        return {"aggregator": self.averaging}

    def derived(self) -> dict[str, Any]:
        return {"lr": self.server_lr}

    def _default_lr(self) -> float:
        return 1.0

    def _member(self, kind: str, choice: object) -> Any:
        return part_of(self.experiment, kind, choice, self.experiment.strategy)

    def work(self, round: int, returns: Returns, **more: Any) -> LocalWork:
        """Return K steps at the round's rate, with Ditto's steps beside them if the job has any."""
        personal = self.personal is not None and self.personal.is_trained
        lr = self.rates(round).local
        return LocalWork(returns=returns, steps=self.steps, lr=lr, personal=personal, **more)


def algorithm_of(experiment: Settings) -> Algorithm:
    return cast(Algorithm, strategy_of(experiment))
