"""A measurement: standardised, and trained by its squared error."""

from typing import TYPE_CHECKING

import numpy as np

from fedpareto.core.schema import ObjectiveSpec, middle_and_reach
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives.alone import GAUSSIAN, Fit, fit_linear
from fedpareto.objectives.arrays import Floats, Index

from .base import ratio
from .label import OnnxGraph, PooledLabel, prediction_column, spec_for
from .numbers import NumberKind

if TYPE_CHECKING:
    from torch import Tensor

_WEIGHTS = np.sqrt([0.03, 0.38, 0.04, 0.3, 0.05, 0.2])
"""How a row's length of 1 is divided among its parts of a noisy release."""
_MOST_SAVED = 2.0
"""What a row's squared error saves against a constant's is cut here."""


class Regression(NumberKind):
    effect_measure = "difference"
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

    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        return fit_linear(x, [labels], GAUSSIAN, people)

    def noisy_width(self) -> int:
        return len(_WEIGHTS)

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """A count, the squared and the absolute error, the squared label and the label.

        The last part is what the model saves against a constant. Where that is in doubt it is
        small, and so can be measured far better than the difference of two squares.
        """
        errors = (np.sqrt(losses.clip(0)) / self._reach).clip(0, 1)
        values = (labels / self._reach).clip(-1, 1)
        saved = ((values**2 - errors**2) * self._reach**2 / _MOST_SAVED).clip(-1, 1)
        parts = [np.ones(len(losses)), errors**2, errors, values**2, values, saved]
        weighted: Floats = np.column_stack(parts) * _WEIGHTS
        return weighted

    def noisy_count(self, sums: Floats) -> Floats:
        rows: Floats = sums[..., 0] / _WEIGHTS[0]
        return rows

    def noisy_metrics(self, sums: Floats) -> dict[str, Floats]:
        squared, absolute, variance = self._noisy_means(sums)
        unit = self._reach * self.spec.scale
        return {
            "loss": squared.clip(0) * self._reach**2,
            "rmse": np.sqrt(squared.clip(0)) * unit,
            "r2": 1 - ratio(squared.clip(0), variance),
            "mae": absolute.clip(0) * unit,
        }

    def noisy_leads(self, sums: Floats) -> list[Floats]:
        squared, _, variance = self._noisy_means(sums)
        if not self._is_standardised:
            return [1 - ratio(squared, variance)]
        rows = self.noisy_count(sums)
        mean, saved = (ratio(sums[..., at] / _WEIGHTS[at], rows) for at in (-2, -1))
        return [ratio(saved * _MOST_SAVED / self._reach**2 - mean**2, variance)]

    def sampling_variances(self, sums: Floats) -> Floats:
        """Errors and labels are taken to have somewhat longer tails than normal ones."""
        rows = self.noisy_count(sums)
        squared, _, variance = np.clip(self._noisy_means(sums), 0, 1)
        of_one_row = [0, 3 * squared**2, squared / 2, 2 * variance**2, variance, 0.15]
        variances: Floats = rows * np.array(of_one_row) * _WEIGHTS**2
        return variances

    def _noisy_means(self, sums: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the squared error, the absolute error and the labels' variance, in reaches."""
        rows, *totals = np.moveaxis(sums / _WEIGHTS, -1, 0)
        squared, absolute, squares, mean, _ = (ratio(total, rows) for total in totals)
        return squared, absolute, squares - mean**2

    @property
    def _reach(self) -> float:
        """A noisy release cuts errors and labels at 3 spreads, or at half a declared range."""
        return 3.0 if self._is_standardised else 1.0

    @property
    def _is_standardised(self) -> bool:
        """Whether a private opening has measured the label, which then has quantiles."""
        return bool(self.spec.quantiles)

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        scaled = graph.op("Mul", graph.op("Reshape", outputs, [-1]), self.spec.scale)
        return {prediction_column(self.spec.name): graph.op("Add", scaled, self.spec.mean)}
