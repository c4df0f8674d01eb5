"""Rules that minimise one loss while others stay under limits."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import nnls

from ..maths.minnorm import Floats
from .base import Losses, RuleContext, State, shares

PENALTY = 10.0
LARGEST_MULTIPLIER = 1e3


def epsilon_constraint(
    aim: RuleContext, gram: Floats, losses: Losses, state: State
) -> tuple[Floats, State]:
    """min f_j with f_s ≤ ε_s. Several objectives without a limit are mixed by the preference."""
    limits = aim.settings.limits
    target = shares(aim.preference(losses) * [name not in limits for name in losses])
    return _augmented_lagrangian(aim.step, gram, losses, target, limits, state)


def lexicographic(
    aim: RuleContext, gram: Floats, losses: Losses, state: State
) -> tuple[Floats, State]:
    """One stage per objective; what a stage reaches, plus a tolerance, limits the later ones."""
    order = list(dict.fromkeys([*aim.settings.order, *aim.objectives]))
    limits = dict(state.get("limits", {}))
    current = order[len(limits)]
    if int(aim.elapsed * len(order) + 1e-9) > len(limits) and current in losses:
        limits[current] = losses[current] + aim.settings.tolerance
    target = np.array([float(name == order[len(limits)]) for name in losses])
    state = {**state, "limits": limits}
    return _augmented_lagrangian(aim.step, gram, losses, target, limits, state)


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
        new = nnls(lower.T, np.linalg.solve(lower, excess + ridge * old))[0]
        weights[limited] = new.clip(max=LARGEST_MULTIPLIER)
        multipliers.update(zip(names, weights[limited].tolist(), strict=True))
    return weights / max(float(weights.sum()), 1.0), {**state, "multipliers": multipliers}
