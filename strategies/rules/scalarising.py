"""Rules that follow from one formula: min-norm, and the gradients of smooth functions of f."""

import numpy as np
import torch

from fedpareto.core.errors import blamed_on

from ..maths.minnorm import Floats, min_norm_weights
from .base import Losses, RuleContext, State, shares


def min_norm(aim: RuleContext, gram: Floats, losses: Losses, state: State) -> tuple[Floats, State]:
    return min_norm_weights(gram, aim.settings.min_weight), state


def linear(aim: RuleContext, gram: Floats, losses: Losses, state: State) -> tuple[Floats, State]:
    """min Σ r_s f_s."""
    return aim.preference(losses), state


def global_criterion(
    aim: RuleContext, gram: Floats, losses: Losses, state: State
) -> tuple[Floats, State]:
    """min Σ r_s (f_s − z_s)^p. A loss that is below its ideal counts as at it."""
    gaps = aim.gaps(losses).clip(0)
    slopes = (gaps / (gaps.max() or 1.0)) ** (aim.settings.p - 1) * (gaps > 0)
    return shares(aim.preference(losses) * slopes), state


def utility(aim: RuleContext, gram: Floats, losses: Losses, state: State) -> tuple[Floats, State]:
    """Follow the user's function of f: up if it is a utility, down if it is a cost.

    Which of the two it is shows in its first slope, since lower losses are better. An objective
    that sits a round out enters with its last known loss.
    """
    assert aim.utility is not None
    known = {**state.get("losses", {}), **losses}
    if len(known) < len(aim.objectives):
        return np.zeros(len(losses)), {**state, "losses": known}
    f = {name: torch.tensor(known[name], dtype=torch.float64, requires_grad=True) for name in known}
    with (
        torch.enable_grad(),
        blamed_on("strategy.utility, which maps a dict of losses to a tensor,"),
    ):
        value = aim.utility({name: f[name] for name in aim.objectives})
        found = torch.autograd.grad(value, [f[name] for name in losses], materialize_grads=True)
    slopes = np.array([float(slope) for slope in found])
    sign = state.get("sign") or float(np.sign(slopes.sum()))
    return (sign or 1.0) * slopes, {"losses": known, "sign": sign}
