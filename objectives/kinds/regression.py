"""A measurement: standardised, and trained by its squared error."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec, middle_and_reach
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives.alone import GAUSSIAN, fit_linear
from fedpareto.objectives.arrays import Floats

from .base import whole_counts
from .label import OnnxGraph, PooledLabel, prediction_column, spec_for
from .numbers import NumberKind

if TYPE_CHECKING:
    from torch import Tensor


class Regression(NumberKind):
    drafted_for = ("counts", "numbers")
    is_squared_error = True
    squared_error = "loss"

    @classmethod
    def declared(cls, name: str, settings: ObjectiveSettings, data: Data) -> ObjectiveSpec | None:
        ends = data.range_of(settings.column or name)
        if not ends:
            return None
        middle, reach = middle_and_reach(*ends)
        return spec_for(name, settings, outputs=1, mean=middle, scale=reach)

    @classmethod
    def agreed(
        cls, name: str, settings: ObjectiveSettings, data: Data, column: PooledLabel
    ) -> ObjectiveSpec:
        if not data.standardize:
            return spec_for(name, settings, outputs=1)
        mean, spread = column.mean_and_spread()
        return spec_for(name, settings, outputs=1, mean=mean, scale=spread or 1.0)

    @staticmethod
    def loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.mse_loss(outputs[..., 0], labels, reduction="none")

    @classmethod
    def slopes(cls, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return (outputs - labels.unsqueeze(-1)).mul_(2)

    def row_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return GAUSSIAN.derivatives(outputs, labels)

    def fit_alone(self, x: Floats, labels: Floats) -> Callable[[Floats], Floats]:
        return fit_linear(x, [labels], GAUSSIAN)

    def noisy_width(self) -> int:
        return 3

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """A count, and the squared and the absolute error, each capped at 1."""
        squares = losses.clip(0, 1)
        parts: Floats = np.column_stack([np.ones(len(losses)), squares, np.sqrt(squares)])
        return parts / math.sqrt(3)

    def noisy_score(self, sums: Floats) -> Score | None:
        rows = int(whole_counts(sums[0] * math.sqrt(3)))
        if not rows:
            return None
        squared, absolute = (sums[1:] / sums[0]).clip(0, 1).tolist()
        return Score(rows=rows, means={"loss": squared, "mae": absolute * self.spec.scale})

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        scaled = graph.op("Mul", graph.op("Reshape", outputs, [-1]), self.spec.scale)
        return {prediction_column(self.spec.name): graph.op("Add", scaled, self.spec.mean)}
