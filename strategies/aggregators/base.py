"""What every aggregator is."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

from fedpareto.core.settings.parts import Part
from fedpareto.federation.cohorts.accumulators import Accumulator

Average = Literal["clients", "rows"]


class Aggregator(Part):
    """A way to average updates. A `linear` one needs only sums, so it also works on sketches."""

    linear: ClassVar[bool] = False
    reads_losses: ClassVar[bool] = False

    @abstractmethod
    def accumulator(self, keys: Sequence[str]) -> Accumulator: ...

    @property
    def by_rows(self) -> bool:
        return self.accumulator([]).by_rows
