"""A variant of FMGDA in which a client trains one lane, however many objectives it holds.

It follows FedCMOO (Askin, Sharma, Joshi and Joshi, 2024). Differential privacy always uses it,
since the noise then does not grow with the objectives. The client's part is `client/mixing.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedpareto.core.protocol.work import LocalWork, Mix, WorkPlan
from fedpareto.core.settings.sections import Count
from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.base import MODEL, Cohort
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.privacy.dp.weighing import NOISY_SKETCH
from fedpareto.strategies.maths.gram import denoised, smoothed
from fedpareto.strategies.rules.base import RuleContext, Weighting

from .base import Metrics
from .jacobian import Jacobian, SketchedJacobian
from .multigradient import MultiGradient

SKETCH = 2048


class WeightsFirst(MultiGradient):
    """With `weights_first`, a round finds the weights and then trains, and not the reverse."""

    weights_first: bool = False
    weigh_every: Count = 5

    def play(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        if not self.mixes:
            return self.round(state, cohort)
        setup, rates, by_rows = cohort.setup, self.rates(state.round), self.averaging.by_rows

        # Now and then, sketches of one gradient for each objective give the weights λ.
        if self.plan().weighs(state.round) and setup.objectives[1:]:
            state = self._weigh_sketches(state, cohort)
        weights, coefficients = self._weights(state, setup)

        # Each client takes K steps on its part of Σ λ_s f_s / p_s, where p_s is the holders' share.
        sgd, planned = self.optimizer == "sgd", cohort.shares(by_rows)
        factors = dict(zip(planned, self.loss_factors(state, list(planned)), strict=True))
        mix = Mix(
            coefficients={s: (f * coefficients[s] / planned[s], f) for s, f in factors.items()},
            shared_lr=rates.server if sgd else rates.local,
            by_rows=by_rows,
        )
        work = self.local_work(state.round, setup).model_copy(update={"mix": mix})
        aggregate = cohort.aggregate(work, self.accumulator([MODEL], state.round))

        # The mean difference is the step. An own head's is averaged over its holders alone.
        [change], answered = aggregate.means, cohort.shares(by_rows)
        slower = 1 if sgd else len(setup.objectives)
        for objective, view in self._heads_of(change, setup):
            view /= answered.get(objective, 1.0) * slower
        metrics = {"step_size": rates.server, "weights": {s: weights[s] for s in answered}}
        if not self.experiment.noisy:
            head_rate = rates.local / slower
            metrics |= self._stationarity(change, setup, coefficients, head_rate, mix.shared_lr)
        direction = change.div_(-rates.server if sgd else -rates.local * self.steps)
        state = self.with_loss_means(state, aggregate.losses, setup)
        return self.descend(state, direction, rates.server, setup), metrics

    @property
    def mixes(self) -> bool:
        return self.weights_first or self.experiment.noisy

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        if not self.mixes:
            return super().local_work(round, setup)
        heads = self.own_heads(setup) if setup else []
        return self._work(round, "mixture", full_batch=self.full_batch, task_specific=heads)

    def plan(self) -> WorkPlan:
        if not self.mixes:
            return super().plan()
        alone = self.experiment.data.source == "table" and len(self.experiment.objectives) == 1
        every = self.weigh_every * (self.weighting.reads_gram and not alone)
        sketch = NOISY_SKETCH if self.experiment.noisy else self.sketch or SKETCH
        return super().plan().model_copy(update={"weigh_every": every, "sketch": sketch})

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        yield from super().conflicts(objectives)
        cause = "privacy.epsilon" if self.experiment.noisy else "strategy.weights_first"
        if self.mixes and not self.averaging.linear:
            yield (
                f"With {cause}, clients send one mix of their objectives, so {self.label} cannot "
                f'use {self.averaging.label}. Use "mean", or the strategy "fedavg" or "ditto".'
            )
        if self.mixes and self.line_search:
            yield f'With {cause} there is no line search. In place of "mgda", use "fmgda".'

    def _weigh_sketches(self, state: ServerState, cohort: Cohort) -> ServerState:
        setup, size, before = cohort.setup, self.plan().sketch, state.weighing
        work = LocalWork(
            returns="sketches",
            steps=1,
            lr=0.0,
            full_batch=self.full_batch,
            exact_losses=self.reads_losses,
            sketch=size,
            task_specific=self.own_heads(setup),
        )
        found = cohort.aggregate(work, self.accumulator(setup.objectives, state.round))
        factors = self.loss_factors(state, found.keys)
        memory = before["memory"] if list(before.get("weights", ())) == found.keys else {}
        if self.experiment.noisy:  # these sketches hold no heads
            jacobian = Jacobian(cohort, found, factors, [], 1.0)
            variances = np.array([found.variances[name] for name in found.keys])
            jacobian.gram, memory = denoised(jacobian.gram, variances, size, memory)
        else:
            jacobian = SketchedJacobian(cohort, found, factors, work.task_specific, 1.0)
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
        step = self.rates(state.round).server * self.steps * self.weigh_every
        elapsed = (state.round - 1) / self.experiment.rounds
        context = RuleContext(jacobian.cohort.setup.objectives, step, elapsed)
        weighting = self.weighting.weigh(jacobian, 1, state.rule_state, context)
        if not self.experiment.noisy:
            return weighting
        total = float(abs(weighting.coefficients).sum()) or 1.0  # the clipping bound assumes it
        return replace(weighting, coefficients=weighting.coefficients / total)

    def _weights(self, state: ServerState, setup: RunSetup) -> list[dict[str, float]]:
        """Return the weights and the coefficients. An objective that was not weighed has none."""
        names = setup.objectives
        if not state.weighing:
            return [dict(zip(names, self.weighting.blind(names).tolist(), strict=True))] * 2
        weighed = (state.weighing[key] for key in ("weights", "coefficients"))
        return [{name: found.get(name, 0.0) for name in names} for found in weighed]

    def _heads_of(self, vector: Tensor, setup: RunSetup) -> list[tuple[str, Tensor]]:
        views, own = setup.task.layout.parameters.views(vector), self.own_heads(setup)
        return [(s, views[at]) for s, reach in setup.reach.items() for at in reach if own[at]]

    def _stationarity(
        self,
        change: Tensor,
        setup: RunSetup,
        coefficients: Mapping[str, float],
        head_rate: float,
        shared_rate: float,
    ) -> Metrics:
        """Go by the mix that was trained. None is shorter than the shortest, so this errs high."""
        if min(coefficients.values()) < 0 or not (total := sum(coefficients.values())):
            return {}
        mix = change / (shared_rate * self.steps * total)
        for objective, view in self._heads_of(mix, setup):
            view *= coefficients[objective] * shared_rate / head_rate
        return {"stationarity": float(mix.square().sum())}
