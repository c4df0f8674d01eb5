"""The losses that a round's clients reported, and their averages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..maths.minnorm import Floats


@dataclass(frozen=True)
class LossTable:
    """A row for each client that answered. A loss has no weight if its objective is not held."""

    names: Sequence[str]
    objectives: Sequence[str]
    losses: Floats
    weights: Floats
    honest: NDArray[np.bool_]

    def means(self, *, honest_only: bool = False) -> dict[str, float]:
        """Average each objective's losses over its holders, if it has any."""
        weights = self.weights * self.honest[:, None] if honest_only else self.weights
        with np.errstate(invalid="ignore"):  # a line search's trial may overflow
            sums = (self.losses * weights).sum(0).tolist()
        columns = zip(self.objectives, sums, weights.sum(0).tolist(), strict=True)
        return {objective: total / weight for objective, total, weight in columns if weight}

    def medians(self) -> dict[str, float]:
        columns = zip(self.objectives, self.losses.T, self.weights.T > 0, strict=True)
        return {s: float(np.median(losses[held])) for s, losses, held in columns if held.any()}

    def typical(self) -> float:
        return float(np.median(abs(self.losses[self.weights > 0])))

    def idle(self) -> list[str]:
        """List the objectives that nobody answered for."""
        answered = self.means()
        return [objective for objective in self.objectives if objective not in answered]
