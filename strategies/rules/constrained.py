"""Rules that minimise one loss while others stay under limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import scipy

from fedpareto.core.callback import Callback, Line, Verdict, training_losses
from fedpareto.core.settings.sections import BY_OBJECTIVE
from fedpareto.core.settings.values import NotNegative
from fedpareto.strategies.maths.minnorm import Floats

from .base import Losses, Preferring, Rule, RuleContext, State, shares

PENALTY = 10.0
LARGEST_MULTIPLIER = 1e3


class EpsilonConstraint(Preferring):
    """min f_j with f_s ≤ ε_s. Several objectives without a limit are mixed by the preference."""

    limits: Annotated[dict[str, float], BY_OBJECTIVE] = {}

    @property
    def reads_preference(self) -> bool:
        return False

    @property
    def mend_for_starvation(self) -> str:
        return "Unless you want that, change strategy.limits."

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        target = shares(self.r(losses) * [name not in self.limits for name in losses])
        return _augmented_lagrangian(context.step, gram, losses, target, self.limits, state)

    def callbacks(self, by_rows: bool) -> list[Callback]:
        return [_ReportLimits(self.limits, by_rows)]

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        yield from super().conflicts(objectives)
        if not self.limits:
            yield "Rule epsilon-constraint needs strategy.limits."
        if objectives and set(objectives) <= set(self.limits):
            yield "strategy.limits must leave out at least one objective: the one to minimise."


@dataclass(frozen=True)
class _ReportLimits(Callback):
    """A limit is approached from both sides, so 1% over still counts as met."""

    limits: Mapping[str, float]
    by_rows: bool

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        found, warnings = {}, []
        for name, loss in training_losses(summary, self.by_rows).items():
            if (limit := self.limits.get(name)) is not None:
                met = loss <= limit + max(0.01 * abs(limit), 1e-4)
                found[name] = {"limit": limit, "loss": loss, "met": met}
                warnings += [
                    f"The limit {name} <= {limit:g} is not met: the loss ends at {loss:.4g}. It "
                    "may be out of reach, or need more rounds."
                ] * (not met)
        return Verdict(warnings=warnings, summary={"limits": found})


class Lexicographic(Rule):
    """One stage per objective; what a stage reaches, plus a tolerance, limits the later ones."""

    paced = True
    order: Annotated[list[str], BY_OBJECTIVE] = []
    tolerance: NotNegative = 0.01

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        order = list(dict.fromkeys([*self.order, *context.objectives]))
        limits = dict(state.get("limits", {}))
        current = order[len(limits)]
        if int(context.elapsed * len(order) + 1e-9) > len(limits) and current in losses:
            limits[current] = losses[current] + self.tolerance
        target = np.array([float(name == order[len(limits)]) for name in losses])
        state = {**state, "limits": limits}
        return _augmented_lagrangian(context.step, gram, losses, target, limits, state)

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if len(set(self.order)) < len(self.order):
            yield "strategy.order must list each objective once."


def _augmented_lagrangian(
    step: float,
    gram: Floats,
    losses: Losses,
    target: Floats,
    limits: Mapping[str, float],
    state: State,
) -> tuple[Floats, State]:
    """Raise each multiplier by the excess that the step is predicted to leave.

    That is m ← max(0, m + ρ (f − ε − step · gram · λ)), where λ holds the new m: a small
    non-negative least-squares problem, which is stable at any penalty ρ.
    """
    names = [name for name in losses if name in limits]
    multipliers: dict[str, float] = dict(state.get("multipliers", {}))
    weights = target.copy()
    if names:
        limited = np.array([name in limits for name in losses])
        old = np.array([multipliers.get(name, 0.0) for name in names])
        effect = step / (1 + old.sum()) * gram[limited]
        excess = np.array([losses[name] - limits[name] for name in names]) - effect @ target
        curvature = effect[:, limited]
        ridge = max(1 / PENALTY, 1e-12 * curvature.max())
        lower = np.linalg.cholesky(curvature + ridge * np.eye(len(names)))
        new = scipy.optimize.nnls(lower.T, np.linalg.solve(lower, excess + ridge * old))[0]
        weights[limited] = new.clip(max=LARGEST_MULTIPLIER)
        multipliers.update(zip(names, weights[limited].tolist(), strict=True))
    return weights / max(float(weights.sum()), 1.0), {**state, "multipliers": multipliers}
