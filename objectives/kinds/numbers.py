"""What the kinds share whose label is one number, predicted from one output."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import QUANTILE_COUNT, ObjectiveSpec
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives.alone import Fit, Likelihood, fit_linear
from fedpareto.objectives.arrays import Flags, Floats, Index, normal_quantiles
from fedpareto.objectives.averages import few_rows_show
from fedpareto.objectives.resampling import Resamples

from .label import EVIDENCE, LabelKind, PooledLabel, prediction_column, spec_for

LEAST_VARIANCE = 1e-12
_NUDGE = 1e-5
"""The step by which a curvature is worked out from two slopes."""


class NumberKind(LabelKind):
    """A label that is one number. It is judged by R², RMSE and MAE.

    A new kind needs its `loss`. If its output is not itself the expected label, it also needs
    `link` and `inverse_link`, as a generalised linear model does.
    """

    headline = "r2"
    is_measurement = True
    score_fields = ("labels",)
    squared_error: ClassVar[str] = "mse"
    """The name of the squared error among a score's means."""

    def link(self, means: Floats) -> Floats:
        """Map expected labels to outputs."""
        return means

    def inverse_link(self, outputs: Floats) -> Floats:
        """Map outputs to expected labels."""
        return outputs

    def is_valid(self, values: Floats) -> Flags:
        """Flag the values that a label can have. Any other counts as missing."""
        return np.ones(len(values), bool)

    @classmethod
    def declared(cls, name: str, settings: ObjectiveSettings, data: Data) -> ObjectiveSpec | None:
        if data.range_of(settings.column or name):
            return spec_for(name, settings, outputs=1)
        return None

    @classmethod
    def agreed(
        cls, name: str, settings: ObjectiveSettings, data: Data, column: PooledLabel
    ) -> ObjectiveSpec:
        return spec_for(name, settings, outputs=1)

    def has_its_shape(self) -> bool:
        return self.spec.outputs == 1 and not self.spec.classes

    def encode(self, values: Floats, events: Floats | None) -> Floats:
        scaled = (values - self.spec.mean) / self.spec.scale
        return np.where(self.is_valid(values), scaled, np.nan)

    def mean_names(self) -> Collection[str]:
        return ("mae", self.squared_error)

    def row_figures(self, outputs: Floats, labels: Floats) -> dict[str, Floats]:
        errors = self.expected_values(outputs) - labels
        figures = super().row_figures(outputs, labels)
        figures["mae"] = abs(errors) * self.spec.scale
        figures.setdefault(self.squared_error, errors**2)
        return figures

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        return {"labels": (float(labels.mean()), float(labels.var()))}

    def derived_metrics(self, score: Score) -> dict[str, float]:
        squared_error = score.means.get(self.squared_error)
        if squared_error is None:
            return {}
        metrics = {"rmse": math.sqrt(max(squared_error, 0)) * self.spec.scale}
        if score.labels and score.labels[1] > LEAST_VARIANCE:
            metrics["r2"] = 1 - squared_error / score.labels[1]
        return metrics

    def beats_a_constant(self, metrics: Mapping[str, float], curves: Mapping[str, Any]) -> bool:
        if "r2" not in metrics:
            return True
        unexplained = max(1 - metrics["r2"], 1e-12)
        return bool(-curves["rows"] / 2 * math.log(unexplained) > EVIDENCE)

    def shows_few_rows(self, labels: Floats, least: int) -> bool:
        return few_rows_show(labels, least)

    def tellable_labels(self, labels: Floats, least: int) -> Floats:
        return labels[:0] if self.shows_few_rows(labels, least) else labels

    def row_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        """Return the slope and the curvature of each row's log-likelihood. All are flat arrays."""
        import torch

        nudged = outputs + np.array([[-_NUDGE], [0], [_NUDGE]])
        repeated = torch.tensor(labels).expand(3, -1)
        slopes = self.slopes(torch.from_numpy(nudged)[..., None], repeated)
        below, here, above = slopes[..., 0].numpy()
        return -here, ((above - below) / (2 * _NUDGE)).clip(0)

    def output_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        slopes, curvatures = self.row_derivatives(outputs[:, 0], labels)
        return slopes[:, None], curvatures[:, None]

    def typical_labels(self) -> Floats:
        if self.spec.quantiles:
            return np.array(self.spec.quantiles)
        return self.inverse_link(normal_quantiles(QUANTILE_COUNT))

    def constant_outputs(self, means: Sequence[float]) -> list[float]:
        return list(self.link(np.array(means)).tolist())

    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        likelihood = Likelihood(
            losses=lambda outputs, targets: self.row_losses(outputs[:, None], targets),
            derivatives=self.row_derivatives,
            first_intercept=self.constant_outputs(self.label_means(labels))[0],
        )
        return fit_linear(x, [labels], likelihood, people)

    def headline_samples(self, outputs: Floats, labels: Floats) -> list[Floats]:
        if labels.var() <= LEAST_VARIANCE:
            return []
        return [1 - np.square(labels - self.expected_values(outputs)) / labels.var()]

    def resampled_metrics(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        figures = self.row_figures(outputs, labels)
        means = {name: resamples.mean(values) for name, values in figures.items()}
        centred = labels - labels.mean()
        variance = resamples.mean(centred**2) - resamples.mean(centred) ** 2
        variance[variance <= LEAST_VARIANCE] = np.nan
        return {
            "r2": 1 - means[self.squared_error] / variance,
            "rmse": np.sqrt(means[self.squared_error]) * self.spec.scale,
            "mae": means["mae"],
            "loss": means["loss"],
        }

    def expected_values(self, outputs: Floats) -> Floats:
        return self.inverse_link(outputs[:, 0])

    def predictions(self, outputs: Floats) -> dict[str, NDArray[Any]]:
        values = self.expected_values(outputs) * self.spec.scale + self.spec.mean
        return {prediction_column(self.spec.name): values}
