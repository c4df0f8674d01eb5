"""The losses that a round's clients reported, and their averages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .drawn import RoundRecord


@dataclass(frozen=True)
class LossTable:
    """A row for each client that answered. A loss has no weight if its objective is not held."""

    names: Sequence[str]
    objectives: Sequence[str]
    losses: NDArray[np.float64]
    weights: NDArray[np.float64]
    honest: NDArray[np.bool_]

    def means(self, *, honest_only: bool = False) -> dict[str, float]:
        """Average each objective's losses over its holders, if it has any."""
        weights = self.weights * self.honest[:, None] if honest_only else self.weights
        sums = np.einsum("ij,ij->j", self.losses, weights).tolist()
        columns = zip(self.objectives, sums, weights.sum(0).tolist(), strict=True)
        return {objective: total / weight for objective, total, weight in columns if weight}

    def medians(self) -> dict[str, float]:
        columns = zip(self.objectives, self.losses.T, self.weights.T > 0, strict=True)
        return {s: _median(losses[held]) for s, losses, held in columns if held.any()}

    def record(self) -> RoundRecord:
        totals = zip(self.objectives, self.weights.sum(0).tolist(), strict=True)
        return RoundRecord(
            answered=self.names,
            idle=[objective for objective, weight in totals if not weight],
            losses=self.means(honest_only=True),
            typical_loss=_median(abs(self.losses[self.weights > 0])),
        )


def _median(values: NDArray[np.float64]) -> float:
    return float(statistics.median(np.sort(values).tolist()))
