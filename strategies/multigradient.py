"""The settings and options that FMGDA and its relatives share, around the paper's round."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from fedpareto.core import registry
from fedpareto.core.callback import Callback
from fedpareto.core.errors import NoQuorum
from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.schedules import Rates, decay
from fedpareto.core.settings.parts import Part
from fedpareto.core.settings.values import one_of
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.accumulators import RunningMean
from fedpareto.federation.cohorts.base import Aggregate, Cohort
from fedpareto.federation.cohorts.per_client import PerClientCohort
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.objectives.kinds import kind_of
from fedpareto.strategies.rules.base import Rule, RuleContext, Weighting

from .base import Algorithm, Metrics
from .jacobian import Jacobian, SketchedJacobian
from .starvation import Starvation
from .stationarity import StopBelow, stationarity

MIN_SKETCH = 16
SKETCH_PER_OBJECTIVE = 8
LOSS_MEMORY = 0.9


class MultiGradient(Algorithm):
    """An algorithm that gets an update for each objective, and weighs them by a rule."""

    ignores = ""
    full_batch: ClassVar[bool]

    rule: Annotated[Any, one_of(registry.TABLES["rule"], or_code=True)] = "min-norm"
    heads: Literal["weighted", "own"] = "weighted"
    sketch: Annotated[int, Field(ge=0, le=2**26)] = 0
    true_stationarity: bool = False
    scale_regression: bool = False

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        return self.work(
            round,
            "gradients",
            full_batch=self.full_batch,
            exact_losses=setup is not None and self.reads_losses,
            sketch=self.sketch,
            task_specific=self.own_heads(setup) if self.sketch and setup else [],
        )

    def jacobian(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Jacobian]:
        """Gather the objectives' updates. The state gains the losses that scale regressions."""
        setup, rates = cohort.setup, self.rates(state.round)
        work = self.local_work(state.round, setup)
        aggregate = cohort.aggregate(work, self.accumulator(setup.objectives, state.round))
        state = self.with_loss_means(state, aggregate.losses, setup)
        factors = self.loss_factors(state, aggregate.keys)
        # With SGD a head moves as at the clients. An optimiser gets the mean loss's gradient.
        sgd = self.optimizer == "sgd"
        head_rate = rates.local / rates.server if sgd else 1 / len(setup.objectives)
        kind = SketchedJacobian if self.sketch else Jacobian
        return state, kind(
            cohort, aggregate, factors=factors, own_heads=self.own_heads(setup), head_rate=head_rate
        )

    def _single_direction(
        self, state: ServerState, cohort: Cohort, found: Aggregate
    ) -> tuple[ServerState, Tensor]:
        rates = self.rates(state.round)
        state = self.with_loss_means(state, found.losses, cohort.setup)
        jacobian = Jacobian(
            cohort,
            found,
            factors=self.loss_factors(state, found.keys),
            own_heads=self.own_heads(self.view_of(cohort).setup),
            head_rate=rates.local / rates.server if self.optimizer == "sgd" else 1.0,
        )
        return state, jacobian.combine(np.ones(1))

    def view_of(self, cohort: Cohort) -> Cohort:
        """Return the cohort with the objectives that the rule weighs."""
        return PerClientCohort(cohort) if self.experiment.data.is_per_client else cohort

    def with_loss_means(
        self, state: ServerState, losses: Mapping[str, float], setup: RunSetup
    ) -> ServerState:
        means = dict(state.loss_means)
        for name, loss in losses.items():
            if self.scale_regression and kind_of(setup.task.specs[name]).is_squared_error:
                means[name] = max(
                    LOSS_MEMORY * means.get(name, 1) + (1 - LOSS_MEMORY) * loss, 1e-12
                )
        return replace(state, loss_means=means)

    def loss_factors(self, state: ServerState, objectives: Sequence[str]) -> list[float]:
        return [0.5 / state.loss_means.get(name, 0.5) for name in objectives]

    def weigh(self, state: ServerState, jacobian: Jacobian) -> Weighting:
        context = self.rule_context(state, jacobian.cohort.setup)
        return self.rule_at(state).weigh(jacobian, self.steps, state.rule_state, context)

    def rule_context(self, state: ServerState, setup: RunSetup, ahead: int = 1) -> RuleContext:
        """Describe the round to a rule whose weights will hold for so many rounds `ahead`."""
        return RuleContext(
            objectives=setup.objectives,
            step=self.rates(state.round).server * self.steps * ahead,
            elapsed=(state.round - 1) / self.experiment.rounds,
            seed=self.experiment.seed,
            round=state.round,
        )

    def rule_at(self, state: ServerState) -> Rule:
        """In a run that learns the whole front, each round has its own preference."""
        if not state.preference:
            return self.weighting
        return self.weighting.model_copy(update={"preference": dict(state.preference)})

    def step_size(
        self, state: ServerState, jacobian: Jacobian, weighting: Weighting, direction: Tensor
    ) -> float:
        return self.rates(state.round).server

    def measure(self, jacobian: Jacobian, weighting: Weighting, direction: Tensor) -> Metrics:
        gram = jacobian.trusted_gram(weighting.coefficients, direction)
        weights = dict(zip(jacobian.objectives, weighting.weights.tolist(), strict=True))
        return {"weights": weights, **stationarity(gram, self.steps, self.weighting.normalizes)}

    def evaluation_work(self) -> LocalWork | None:
        gradients = LocalWork(returns="gradients", steps=1, lr=0.0, full_batch=True)
        return gradients if self.true_stationarity else None

    def evaluate(self, state: ServerState, cohort: Cohort) -> Metrics:
        """Measure stationarity on full gradients. There is no figure if an objective lacks one."""
        if (work := self.evaluation_work()) is None:
            return {}
        cohort = self.view_of(cohort)
        objectives = cohort.setup.objectives
        try:
            gradients = cohort.aggregate(work, RunningMean(objectives, self.averaging.by_rows))
        except NoQuorum:
            return {}
        gram = (gradients.means @ gradients.means.T).numpy()
        figure = stationarity(gram, 1, self.weighting.normalizes)["stationarity"]
        return {"true_stationarity": figure} if gradients.keys == objectives else {}

    def rates(self, round: int) -> Rates:
        rounds = self.experiment.rounds
        factors = decay(self.schedule, round, rounds, steps=self.steps, exact=self.full_batch)
        return Rates(self.experiment.local.lr * factors.local, self.server_lr * factors.server)

    @property
    def reads_losses(self) -> bool:
        return self.weighting.reads_losses() or self.averaging.reads_losses

    @cached_property
    def weighting(self) -> Rule:
        return cast(Rule, self._member("rule", self.rule))

    def members(self) -> dict[str, Part]:
        return {"rule": self.weighting, **super().members()}

    def callbacks(self, setup: RunSetup) -> list[Callback]:
        measure = "true_stationarity" if self.true_stationarity else "stationarity"
        stop = StopBelow(measure, self.experiment.stop_below)
        rule = self.weighting
        starvation = Starvation(
            rule.mend_for_starvation, paced=rule.paced, by_weight_alone=rule.slights_long_updates
        )
        return [stop, starvation, *rule.callbacks(self.averaging.by_rows)]

    def summary(self) -> Metrics:
        name = self.rule
        if not isinstance(self.rule, str):
            name = getattr(self.rule, "__name__", type(self.rule).__name__)
        return {"rule": name, "normalize": self.weighting.normalizes}

    def paced_by(self) -> str | None:
        return super().paced_by() or (self.weighting.label if self.weighting.paced else None)

    def readers_of_exact_figures(self) -> Iterator[str]:
        if self.true_stationarity:
            yield "strategy.true_stationarity"
        if self.scale_regression:
            yield "strategy.scale_regression"

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if self._asks_for_sketch and not self.averaging.linear:
            yield (
                f"strategy.sketch cannot be used with {self.averaging.label}, which needs whole "
                "updates; set sketch = 0."
            )
        if self.experiment.data.is_per_client:
            yield from self._per_client_conflicts()
        if 0 < self.sketch < MIN_SKETCH:
            yield f"strategy.sketch must be 0, or at least {MIN_SKETCH}."

    def _per_client_conflicts(self) -> Iterator[str]:
        mixes = self.plan().returns == "mixture"
        unfit = {
            "strategy.sketch": self._asks_for_sketch,
            self.set_by("weights_first"): mixes,
            self.averaging.label: not self.averaging.linear,
            f"the line search of {self.label}": self.line_search,
        }
        for key in (key for key, used in unfit.items() if used):
            yield (
                'With data.assignment = "per-client", each objective is one whole update of one '
                f"client, so there is no use for {key}."
            )

    def warnings(self, setup: RunSetup) -> Iterator[str]:
        yield from self.weighting.warnings()
        least = SKETCH_PER_OBJECTIVE * len(setup.objectives)
        if self._asks_for_sketch and self.sketch < least:
            yield (
                f"strategy.sketch = {self.sketch} is too small for {len(setup.objectives)} "
                f"objectives, so their weights are mostly chance. Raise it to at least {least}."
            )

    @property
    def _asks_for_sketch(self) -> bool:
        """Whether the file itself sets a size, which its author can so change."""
        return self.sketch > 0 and self.set_by("sketch") == "strategy.sketch"

    def _default_lr(self) -> float:
        return self.experiment.local.lr

    def own_heads(self, setup: RunSetup) -> list[bool]:
        return [self.heads == "own" and flag for flag in setup.task_specific()]
