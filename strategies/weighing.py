"""From a round's Gram matrix to the coefficient of each objective's update."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.imports import resolve
from fedpareto.core.settings import Experiment

from .gathering import Jacobian
from .maths.minnorm import Floats, median_scales
from .maths.schedules import rates
from .rules import RULES, RuleContext, State


@dataclass(frozen=True)
class Weighing:
    """The coefficients are the weights, times the factors of `normalize`."""

    weights: Floats
    coefficients: Floats
    state: State


class Weigher:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        rule, folder = experiment.strategy.rule, Path(experiment.base_dir)
        self._built_in = RULES.get(rule) if isinstance(rule, str) else None
        self._own = None if self._built_in else resolve("strategy.rule", rule, folder)
        utility = experiment.strategy.utility if rule == "utility" else None
        self._utility = resolve("strategy.utility", utility, folder)

    def __call__(
        self,
        round: int,
        objectives: Sequence[str],
        updates: Jacobian,
        losses: Mapping[str, float],
        state: State,
    ) -> Weighing:
        """Weigh the objectives in `losses`. The rule sees mean gradients: Δ / K."""
        experiment, steps = self._experiment, self._experiment.local_steps
        gram = updates.gram
        scales = median_scales(gram) if experiment.normalizes else np.ones(len(gram))
        # An objective that moves only its own parameters must not hold the shared ones still.
        apart = (np.diag(gram) == 0) & (updates.own_squares > 0) & experiment.weighs_by_length
        taking_part = (scales > 0) & (apart.all() | ~apart)
        scaled = (gram * np.outer(scales, scales))[np.ix_(taking_part, taking_part)] / steps**2
        seen = {
            name: f for (name, f), part in zip(losses.items(), taking_part, strict=True) if part
        }
        step, elapsed = rates(experiment, round).server * steps, (round - 1) / experiment.rounds
        aim = RuleContext(experiment.strategy, objectives, step, elapsed, self._utility)
        rule = partial(self._built_in, aim) if self._built_in else self._call_own
        weights = np.zeros(len(gram))
        weights[taking_part], state = rule(scaled, seen, state)
        if not np.isfinite(weights).all():
            raise UserError(f"strategy.rule gave weights that are not finite, for losses {seen}.")
        return Weighing(weights, weights * scales, state)

    def _call_own(
        self, gram: Floats, losses: Mapping[str, float], state: State
    ) -> tuple[Floats, State]:
        assert self._own is not None
        with blamed_on("strategy.rule, which maps (gram, losses, state) to (weights, JSON state),"):
            weights, state = self._own(gram, losses, json.loads(json.dumps(state)))
            listed = [weights[name] for name in losses] if isinstance(weights, Mapping) else weights
            # A resumed run reads the state from JSON, so an unbroken one does too.
            return np.asarray(listed, float).reshape(len(gram)), json.loads(json.dumps(state))
