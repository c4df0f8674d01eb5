"""What a built-in rule knows beside the Gram matrix and the losses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpareto.core.settings.sections import Strategy

from ..maths.minnorm import Floats

State = dict[str, Any]
Losses = Mapping[str, float]
"""The objectives that take part in this round, in the order of the Gram matrix's rows."""


@dataclass(frozen=True)
class RuleContext:
    """`step` is ηK: to first order, weights λ lower the losses by step · gram · λ.

    `elapsed` is the share of the run's rounds that lie before this one.
    """

    settings: Strategy
    objectives: Sequence[str]
    step: float
    elapsed: float = 0.0
    utility: Callable[..., Any] | None = None

    def preference(self, names: Iterable[str]) -> Floats:
        """Return r for these objectives, scaled to sum to 1."""
        given = self.settings.preference
        return shares(np.array([given[name] if given else 1.0 for name in names]))

    def gaps(self, losses: Losses) -> Floats:
        """Return f − z."""
        return np.array([loss - self.settings.ideal.get(name, 0) for name, loss in losses.items()])


BuiltInRule = Callable[[RuleContext, Floats, Losses, State], tuple[Floats, State]]


def shares(weights: Floats) -> Floats:
    """Scale weights to sum to 1, so that a preference does not change the step's length."""
    return weights / (float(weights.sum()) or 1.0)
