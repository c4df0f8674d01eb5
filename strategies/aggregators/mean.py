"""The plain mean."""

from collections.abc import Sequence
from typing import ClassVar

from fedpareto.federation.cohorts.accumulators import Accumulator, RunningMean

from .base import Aggregator, Average


class Mean(Aggregator):
    """Each client counts alike, or by its rows. Noisy updates always count by rows."""

    linear = True
    with_epsilon: ClassVar = {"average": "rows"}
    average: Average = "clients"

    def accumulator(self, keys: Sequence[str]) -> Accumulator:
        return RunningMean(keys, self.average == "rows")
