"""A kind of label: all that differs between a yes or no, a class, a number and a time.

`outputs` are a head's raw outputs, of shape (rows, spec.outputs). `labels` are encoded, of shape
(rows,). Only `encode` and `pick_rows` ever see a missing one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives.alone import Fit
from fedpareto.objectives.arrays import Flags, Floats, Index
from fedpareto.objectives.resampling import Resamples

from .base import ObjectiveKind

if TYPE_CHECKING:
    from torch import Tensor

Content = Literal["two values", "words", "codes", "counts", "numbers"]
"""What a draft sees in a column. Of at most ten whole numbers, `counts` run from 0 with no gap."""

EVIDENCE = 3.0
"""The log of a likelihood ratio, or a z-score, that chance alone seldom reaches."""
FEW_OF_A_CLASS = 10
TYPICAL_ROWS = 1000


class PooledLabel(Protocol):
    """What the sites tell of a label's column."""

    @property
    def categories_by_site(self) -> Mapping[str, Sequence[str]]: ...
    @property
    def categories(self) -> list[str]: ...
    @property
    def has_moments(self) -> bool: ...
    def mean_and_spread(self) -> tuple[float, float]: ...


class OnnxGraph(Protocol):
    """`op` adds a node and returns its name. An operand that is no name is a constant."""

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str: ...


def prediction_column(objective: object) -> str:
    return f"predicted_{objective}"


class LabelKind(ObjectiveKind, ABC):
    """A kind of objective that has one label for each row.

    For a label that is one number, start from `NumberKind`. For classes, start from `ClassKind`.
    """

    headline: ClassVar[str]
    effect_measure: ClassVar[str | None] = None
    """What an analysis gives for each term, if it can have this kind of label."""
    """The metric by which a model is judged. Higher is better."""
    ranks_rows: ClassVar[bool] = False
    """Whether that metric compares rows with each other, as AUC does."""
    without_headline: ClassVar[str] = "is the same in every row, so it has no AUC or R²"
    """Why some rows may not define that metric."""
    drafted_for: ClassVar[tuple[Content, ...]] = ()
    """The columns that a draft gives this kind to."""
    settings: ClassVar[tuple[str, ...]] = ()
    """Which of `threshold`, `positive`, `event` and `times` it takes. `event` is then needed."""
    drafted_settings: ClassVar[Mapping[str, str]] = {}
    """The settings that a draft gives it, where the sites' exact scores are at hand."""
    has_classes: ClassVar[bool] = False
    """Whether its column is read as words. If not, it is read as numbers."""
    is_measurement: ClassVar[bool] = False
    """Whether an encoded label is a quantity in the column's own unit, or a scaled one."""
    most_classes: ClassVar[int | None] = None
    mend_for_unpredicted_class: ClassVar[str] = ""

    # From a column to a spec, and to labels

    @classmethod
    @abstractmethod
    def declared(cls, name: str, settings: ObjectiveSettings, data: Data) -> ObjectiveSpec | None:
        """Return the spec, if the experiment's ranges and categories settle it."""

    @classmethod
    @abstractmethod
    def agreed(
        cls, name: str, settings: ObjectiveSettings, data: Data, column: PooledLabel
    ) -> ObjectiveSpec:
        """Return the spec that follows from what the sites tell, or raise UserError."""

    def encode(self, values: Floats, events: Floats | None) -> Floats:
        """Return one label for each row, or NaN for none.

        `values` are the column's numbers or the classes' places, and `events` is 1 for an event and
        0 for censoring. Either is NaN where it is unknown. No row may bear on another's label.
        """
        return values

    def corrupted(self, labels: Floats, rng: np.random.Generator, *, by_row: bool) -> Floats:
        """Return an attacker's labels. With `by_row`, no row may bear on another's."""
        if by_row:
            return rng.uniform(-1, 1, len(labels))
        return rng.uniform(labels.min(), labels.max(), len(labels))

    # Training

    @staticmethod
    @abstractmethod
    def loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Map outputs (..., rows, outputs) and labels (..., rows) to one loss for each row.

        It is never negative, and it is finite for a label of 0, which stands in for a missing one.
        Offsets take it for a negative log-likelihood, unless it `is_squared_error`.
        """

    @classmethod
    def slopes(cls, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Return the gradient of each row's loss at its outputs, as a new tensor.

        Dense models train by this. Writing it out is quicker than autograd, which is the default.
        """
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            variables = outputs.detach().clone().requires_grad_()
            total = cls.loss(variables, labels.clone()).sum()
            return torch.autograd.grad(total, variables)[0]

    # Scores. A site, a baseline and `evaluate` all take theirs from `row_figures`.

    def row_losses(self, outputs: Floats, labels: Floats) -> Floats:
        import torch

        losses: Floats = self.loss(torch.from_numpy(outputs), torch.from_numpy(labels)).numpy()
        return losses

    def row_figures(self, outputs: Floats, labels: Floats) -> dict[str, Floats]:
        """Return each row's loss, and its error by each of `mean_names`."""
        return {"loss": self.row_losses(outputs, labels)}

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        """Return the values of the `score_fields`."""
        return {}

    def score(self, outputs: Floats, labels: Floats, *, losses_only: bool = False) -> Score:
        """Score some rows, of which there is at least one. A model may have diverged."""
        with np.errstate(invalid="ignore", over="ignore"):
            if losses_only:
                loss = float(self.row_losses(outputs, labels).mean())
                return Score(rows=len(labels), means={"loss": loss})
            figures = self.row_figures(outputs, labels)
            means = {name: float(values.mean()) for name, values in figures.items()}
            counts = self.score_counts(np.nan_to_num(outputs), labels)
        return Score(rows=len(labels), means=means, **counts)

    def score_faults(self, score: Score) -> Iterator[str]:
        if min(score.means.values()) < 0:
            yield "metrics"

    def curves(self, score: Score) -> dict[str, Any]:
        """Return what a report can draw. It has a card or a chart for each key that it knows.

        Those are `confusion`, `roc`, `calibration`, `decision`, `by_time`, and `risk_groups` with
        `edges`.
        """
        return {}

    @abstractmethod
    def beats_a_constant(self, metrics: Mapping[str, float], curves: Mapping[str, Any]) -> bool:
        """Hold a model against the best constant for the same rows, allowing for chance."""

    # What few rows would give away

    def shows_few_rows(self, labels: Floats, least: int) -> bool:
        """Whether even the means of a score would give fewer than `least` of these labels away."""
        return False

    def may_tell(self, labels: Floats, people: Index, least: int) -> bool:
        """Whether the figures of a group of labelled rows may leave their site, counts and all."""
        if len(np.unique(people)) < least or self.shows_few_rows(labels, least):
            return False
        sizes = [len(np.unique(people[rows])) for rows in self.counted_groups(labels)]
        return not any(0 < size < least for size in sizes)

    def counted_groups(self, labels: Floats) -> list[Flags]:
        """Flag each group of rows whose size a score either tells, or withholds as a whole."""
        return []

    def tellable_labels(self, labels: Floats, least: int) -> Floats:
        """Return the labels that may enter `label_means`: those that `least` rows share."""
        return labels[are_common(labels, least)]

    # Offsets and baselines

    @property
    def score_outputs(self) -> int:
        """How many of the first outputs set one row apart from another. The rest are for all."""
        return self.spec.outputs

    @abstractmethod
    def output_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        """Return the slope and the curvature of each row's log-likelihood in each output."""

    def derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        """Return the slopes (rows, outputs) and the summed curvatures of a site's offsets."""
        slopes, curvatures = self.output_derivatives(outputs, labels)
        shifted = np.arange(self.spec.outputs) < self.score_outputs
        return slopes * shifted, (curvatures.sum(0) * shifted).clip(1e-9)

    @abstractmethod
    def typical_labels(self) -> Floats:
        """Make up labels that are spread as the spec says. The additive model starts from them."""

    def label_means(self, labels: Floats) -> list[float]:
        """Return figures that can be averaged over sites, and that settle the best constant."""
        return [float(labels.mean())]

    @abstractmethod
    def constant_outputs(self, means: Sequence[float]) -> list[float]:
        """Return the outputs of a model that always predicts these `label_means`."""

    @abstractmethod
    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        """Fit a penalised linear model on one site's inputs, whose spreads are about 1."""

    # Intervals

    @abstractmethod
    def headline_samples(self, outputs: Floats, labels: Floats) -> list[Floats]:
        """Return a value for each row in each of `sample_groups`, or no group if there is none.

        Each group's mean is the headline metric, and the groups are independent.
        """

    def sample_groups(self, labels: Floats) -> list[Flags]:
        return [np.ones(len(labels), bool)]

    def scarce_groups(self, labels: Floats) -> list[Flags]:
        """Flag the groups of rows that the headline metric needs enough of, such as the events."""
        return []

    def pick_rows(self, labels: Floats, order: Index, most: int) -> Index:
        """Take about `most` labelled rows from the start of an order, to estimate the headline."""
        picked: Index = order[~np.isnan(labels[order])][:most]
        return picked

    @abstractmethod
    def resampled_metrics(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        """Return each metric in each resample. Where it is not defined, it is not finite."""

    def trials(self, metric: str, outputs: Floats, labels: Floats, *, unvaried: bool) -> int:
        """Return the rows behind a metric that is a share, or 0 if the bootstrap alone will do.

        The metric is `unvaried` if nearly all resamples give one value.
        """
        return 0

    # Predictions

    @abstractmethod
    def predictions(self, outputs: Floats) -> dict[str, NDArray[Any]]:
        """Return the columns that `predict` adds. The first is the `prediction_column`."""

    def expected_values(self, outputs: Floats) -> Floats | None:
        """Return each row's expected label, as encoded, if a label has a mean."""
        return None

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        """Add the nodes that compute `predictions` from outputs in double precision."""
        raise UserError(
            f"{self.spec.name} cannot be exported: its kind, {self.spec.kind}, has no form in "
            "ONNX. Use `fedpareto predict`."
        )


def are_common(values: Floats, least: int) -> Flags:
    """Flag the values that occur at least so often."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    common: Flags = counts[places] >= least
    return common


def few_trials(rows: int, *, unvaried: bool) -> int:
    """Return the rows of a scarce group, if they are too few for the bootstrap alone."""
    return rows if unvaried or rows < FEW_OF_A_CLASS else 0


def spec_for(name: str, settings: ObjectiveSettings, **fields: Any) -> ObjectiveSpec:
    """Make a spec of the kind that the settings name."""
    assert settings.kind is not None
    return ObjectiveSpec(name=name, kind=settings.kind, **fields)
