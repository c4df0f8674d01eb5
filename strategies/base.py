"""What every strategy is: settings, the work that it asks for, and one round."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, cast

from fedpareto.core.callback import Callback
from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.settings import registry
from fedpareto.core.settings.parts import Part, StrategyPart, part_of, strategy_of
from fedpareto.core.settings.sections import Positive, Settings, one_of

from .aggregators.base import Accumulator, Aggregator
from .cohort import Cohort
from .maths.schedules import Rates, Schedule, decay
from .state import RunSetup, ServerState

Metrics = dict[str, Any]


class Algorithm(StrategyPart):
    """A strategy. Its fields are its keys in [strategy], and it keeps no state of its own."""

    ignores = "stop_below"

    lr: Positive | None = None
    schedule: Schedule = "constant"
    aggregator: Annotated[Any, one_of(registry.AGGREGATORS, or_code=True)] = "mean"

    @abstractmethod
    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Play round `state.round`. Return the state with its new parameters, and any figures."""

    def local_work(self, round: int, setup: RunSetup) -> LocalWork:
        """By default, clients take K steps on the mean of their losses and return the change."""
        return self._work(round, "difference", exact_losses=self.averaging.reads_losses)

    def rates(self, round: int) -> Rates:
        """Return η_L and η. A difference already carries the schedule's decay."""
        local, _ = decay(self.schedule, round, self.experiment.rounds, steps=1, exact=False)
        return Rates(self.experiment.local.lr * local, self.server_lr)

    def accumulator(self, keys: Sequence[str], round: int = 1) -> Accumulator:
        return self.averaging.accumulator(keys)

    def evaluation_work(self) -> LocalWork | None:
        """Return the work, if any, that `evaluate` asks for."""
        return None

    def evaluate(self, state: ServerState, cohort: Cohort) -> Metrics:
        """Return figures to add to an evaluation, from a cohort of all honest clients."""
        return {}

    def callbacks(self, setup: RunSetup) -> list[Callback]:
        return []

    def warnings(self, setup: RunSetup) -> Iterator[str]:
        """Yield what the user should know of these settings with this model and these clients."""
        yield from ()

    def paced_by(self) -> str | None:
        """Name the setting, if any, by which a round depends on how many rounds there are."""
        paced = self.schedule in ("cosine", "corollary")
        return f'strategy.schedule = "{self.schedule}"' if paced else None

    @property
    def steps(self) -> int:
        return self.experiment.local.steps

    @property
    def server_lr(self) -> float:
        return self.lr or 1.0

    @cached_property
    def averaging(self) -> Aggregator:
        return cast(Aggregator, self._member("aggregator", self.aggregator))

    def members(self) -> dict[str, Part]:
        return {"aggregator": self.averaging}

    def derived(self) -> dict[str, Any]:
        return {"lr": self.server_lr}

    def _member(self, kind: str, choice: object) -> Any:
        return part_of(self.experiment, kind, choice, self.experiment.strategy)

    def _work(
        self, round: int, returns: Literal["gradients", "difference", "nothing"], **more: Any
    ) -> LocalWork:
        lr, personal = self.rates(round).local, self.personal is not None
        return LocalWork(returns=returns, steps=self.steps, lr=lr, personal=personal, **more)


def algorithm_of(experiment: Settings) -> Algorithm:
    return cast(Algorithm, strategy_of(experiment))
