"""A variant of FMGDA in which a client trains one model, however many objectives it holds.

It follows FedCMOO (Askin, Sharma, Joshi and Joshi, 2024). Differential privacy always uses it,
since the noise then does not grow with the objectives. The client's part is `training/mixing.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedpareto.core.protocol.work import LocalWork, Mix, WorkPlan
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.base import MODEL, Cohort, KnowsHolders
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.strategies.maths.gram import denoised, smoothed
from fedpareto.strategies.rules.base import Weighting

from .base import Metrics
from .jacobian import Jacobian, SketchedJacobian
from .multigradient import MultiGradient

SKETCH = 2048


@dataclass(frozen=True)
class WeightsFirst:
    """Plays an algorithm's rounds in the other order: it finds the weights, and then trains."""

    algorithm: MultiGradient
    weigh_every: int

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        assert isinstance(cohort, KnowsHolders)
        algorithm = self.algorithm
        setup = cohort.setup
        rates = algorithm.rates(state.round)
        sgd = algorithm.optimizer == "sgd"

        # Now and then, sketches of one gradient for each objective give the weights λ.
        if algorithm.plan().weighs(state.round) and len(setup.objectives) > 1:
            state = self._weigh_sketches(state, cohort)
        weights = self._last_weighed(state, setup, "weights")
        coefficients = self._last_weighed(state, setup, "coefficients")

        # Each client takes K steps on its part of Σ λ_s f_s / p_s, where p_s is the holders' share.
        planned = cohort.shares(algorithm.averaging.by_rows)
        factors = dict(zip(planned, algorithm.loss_factors(state, list(planned)), strict=True))
        mix = Mix(
            coefficients={s: (f * coefficients[s] / planned[s], f) for s, f in factors.items()},
            shared_lr=rates.server if sgd else rates.local,
            by_rows=algorithm.averaging.by_rows,
        )
        work = self.local_work(state.round, setup).model_copy(update={"mix": mix})
        aggregate = cohort.aggregate(work, algorithm.accumulator([MODEL], state.round))

        # The mean difference is the step. An own head's is averaged over its holders alone.
        [change] = aggregate.means
        answered = cohort.shares(mix.by_rows)
        slower = 1 if sgd else len(setup.objectives)
        for objective, view in self._heads_of(change, setup):
            view /= answered.get(objective, 1.0) * slower

        metrics = {"step_size": rates.server, "weights": {s: weights[s] for s in answered}}
        if aggregate.losses:  # one that comes without losses is mostly noise
            metrics |= self._stationarity(
                change,
                setup,
                coefficients=coefficients,
                head_rate=rates.local / slower,
                shared_rate=mix.shared_lr,
            )
        direction = change.div_(-rates.server if sgd else -rates.local * algorithm.steps)
        state = algorithm.with_loss_means(state, aggregate.losses, setup)
        return algorithm.descend(state, direction, rates.server, setup), metrics

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        algorithm = self.algorithm
        heads = algorithm.own_heads(setup) if setup else []
        return algorithm.work(
            round, "mixture", full_batch=algorithm.full_batch, task_specific=heads
        )

    def with_weighings(self, plan: WorkPlan) -> WorkPlan:
        """A single objective needs no weighing, and nor does a rule that reads no Gram matrix."""
        experiment = self.algorithm.experiment
        single = experiment.data.source == "table" and len(experiment.objectives) == 1
        weighs = self.algorithm.weighting.reads_gram and not single
        weigh_every = self.weigh_every if weighs else 0
        return plan.model_copy(update={"weigh_every": weigh_every, "sketch": self._sketch})

    def conflicts(self) -> Iterator[str]:
        algorithm = self.algorithm
        cause = algorithm.set_by("weights_first")
        if not algorithm.averaging.linear:
            yield (
                f"With {cause}, clients send one mix of their objectives, so {algorithm.label} "
                f'cannot use {algorithm.averaging.label}. Use "mean", or the strategy "fedavg" or '
                '"ditto".'
            )
        if algorithm.line_search:
            yield f'With {cause} there is no line search. In place of "mgda", use "fmgda".'

    @property
    def _sketch(self) -> int:
        return self.algorithm.sketch or SKETCH

    def _weigh_sketches(self, state: ServerState, cohort: Cohort) -> ServerState:
        algorithm, setup = self.algorithm, cohort.setup
        work = LocalWork(
            returns="sketches",
            steps=1,
            lr=0.0,
            full_batch=algorithm.full_batch,
            exact_losses=algorithm.reads_losses,
            sketch=self._sketch,
            task_specific=algorithm.own_heads(setup),
        )
        found = cohort.aggregate(work, algorithm.accumulator(setup.objectives, state.round))
        factors = algorithm.loss_factors(state, found.keys)
        same_objectives = list(state.weighing.get("weights", ())) == found.keys
        memory = state.weighing["memory"] if same_objectives else {}
        if found.variances:  # such sketches have noise, and hold no heads
            jacobian = Jacobian(cohort, found, factors=factors, own_heads=[], head_rate=1.0)
            variances = np.array([found.variances[name] for name in found.keys])
            jacobian.gram, memory = denoised(jacobian.gram, variances, work.sketch, memory)
            weighting = _within_clipping_bound(self._apply_rule(state, jacobian))
        else:
            jacobian = SketchedJacobian(
                cohort, found, factors=factors, own_heads=work.task_specific, head_rate=1.0
            )
            jacobian.gram, memory = smoothed(jacobian.gram, memory)
            weighting = self._apply_rule(state, jacobian)
        weighing = {
            "memory": memory,
            "weights": dict(zip(found.keys, weighting.weights.tolist(), strict=True)),
            "coefficients": dict(zip(found.keys, weighting.coefficients.tolist(), strict=True)),
        }
        return replace(state, weighing=weighing, rule_state=weighting.state)

    def _apply_rule(self, state: ServerState, jacobian: Jacobian) -> Weighting:
        """The weights hold until the next weighing, so the rule looks that far ahead."""
        algorithm = self.algorithm
        context = algorithm.rule_context(state, jacobian.cohort.setup, self.weigh_every)
        return algorithm.rule_at(state).weigh(jacobian, 1, state.rule_state, context)

    def _last_weighed(self, state: ServerState, setup: RunSetup, key: str) -> dict[str, float]:
        """Return the weights or the coefficients. An objective that was not weighed has none."""
        names = setup.objectives
        if not state.weighing:
            blind = self.algorithm.rule_at(state).blind(names)
            return dict(zip(names, blind.tolist(), strict=True))
        return {name: state.weighing[key].get(name, 0.0) for name in names}

    def _heads_of(self, vector: Tensor, setup: RunSetup) -> list[tuple[str, Tensor]]:
        views = setup.task.layout.parameters.views(vector)
        own = self.algorithm.own_heads(setup)
        return [(s, views[at]) for s, reach in setup.reach.items() for at in reach if own[at]]

    def _stationarity(
        self,
        change: Tensor,
        setup: RunSetup,
        *,
        coefficients: Mapping[str, float],
        head_rate: float,
        shared_rate: float,
    ) -> Metrics:
        """Go by the mix that was trained. None is shorter than the shortest, so this errs high."""
        total = sum(coefficients.values())
        if min(coefficients.values()) < 0 or not total:
            return {}
        mix = change / (shared_rate * self.algorithm.steps * total)
        for objective, view in self._heads_of(mix, setup):
            view *= coefficients[objective] * shared_rate / head_rate
        return {"stationarity": float(mix.square().sum())}


def _within_clipping_bound(weighting: Weighting) -> Weighting:
    """The bound on a row's gradient assumes coefficients whose sizes sum to 1."""
    total = float(abs(weighting.coefficients).sum()) or 1.0
    return replace(weighting, coefficients=weighting.coefficients / total)
