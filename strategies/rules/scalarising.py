"""Rules that follow the gradient of a smooth function of the losses f."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedpareto.core.errors import blamed_on
from fedpareto.core.imports import resolve
from fedpareto.core.settings.values import Code
from fedpareto.strategies.maths.minnorm import Floats

from .base import Losses, Preferring, Rule, RuleContext, State, TowardIdeal, shares


class Linear(Preferring):
    """min Σ r_s f_s."""

    reads_gram = False

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        return self.r(losses), state

    def reads_losses(self) -> bool:
        return False


class GlobalCriterion(TowardIdeal):
    """min Σ r_s (f_s − z_s)^p. A loss that is below its ideal counts as at it."""

    p: Annotated[float, Field(ge=1)] = 2.0

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        gaps = self.gaps(losses).clip(0)
        slopes = (gaps / (gaps.max() or 1.0)) ** (self.p - 1) * (gaps > 0)
        return shares(self.r(losses) * slopes), state


class Utility(Rule):
    """Follows the user's function of f: up if it is a utility, down if it is a cost.

    Which of the two it is shows in its first slope, since lower losses are better. An objective
    that sits a round out enters with its last known loss.
    """

    utility: Code = None

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        import torch

        known, function = {**state.get("losses", {}), **losses}, self.function
        if len(known) < len(context.objectives):
            return np.zeros(len(losses)), {**state, "losses": known}
        f = {s: torch.tensor(known[s], dtype=torch.float64, requires_grad=True) for s in known}
        with torch.enable_grad(), blamed_on("strategy.utility, which maps losses to a tensor,"):
            value = function({name: f[name] for name in context.objectives})
            found = torch.autograd.grad(value, [f[name] for name in losses], materialize_grads=True)
        slopes = np.array([float(slope) for slope in found])
        sign = state.get("sign") or float(np.sign(slopes.sum()))
        return (sign or 1.0) * slopes, {"losses": known, "sign": sign}

    @cached_property
    def function(self) -> Any:
        return resolve("strategy.utility", self.utility, Path(self.experiment.base_dir))

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if not self.utility:
            yield "Rule utility needs strategy.utility."
