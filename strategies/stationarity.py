"""How far a model is from Pareto-stationary: min ‖Σ λ_s g_s‖² over the simplex."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.strategies.maths.minnorm import Floats, cancels, min_norm_weights, squared_norm


def stationarity(gram: Floats, steps: int, normalized: bool) -> dict[str, Any]:
    """Measure with the min-norm weights, whatever the rule.

    A normalised run leaves zero updates out here too, so that one cannot end it.
    """
    if normalized and (moving := np.diag(gram) > 0).any():
        gram = gram[np.ix_(moving, moving)]
    weights = min_norm_weights(gram)
    figures: dict[str, Any] = {"stationarity": squared_norm(gram, weights) / steps**2}
    return figures | ({"pareto_stationary": True} if cancels(gram, weights) else {})


@dataclass(frozen=True)
class StopBelow(Callback):
    """Stops a run when a measure is under the limit. A round that lacks an objective never does."""

    measure: str
    limit: float | None

    def on_start(self, history: Sequence[Line]) -> Verdict:
        return self.on_round(history[-1] if history else {})

    def on_round(self, line: Line) -> Verdict:
        return Verdict(
            stop=not line.get("idle") and line.get(self.measure, math.inf) < (self.limit or 0)
        )
