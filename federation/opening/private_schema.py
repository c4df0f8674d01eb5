"""The additive model's schema under differential privacy, from three noisy histograms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from fedpareto.core.errors import listing
from fedpareto.core.schema import Feature, Moments, ObjectiveSpec, Schema
from fedpareto.core.settings import Experiment
from fedpareto.data.declared import declared_feature, declared_objective
from fedpareto.data.histograms import PHASES, Counted, counted_columns
from fedpareto.data.tables.pooling import PooledColumn
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_named, label_kind_of

from .scales import (
    TO_KEEP_FAR,
    NoisyColumn,
    edges_for,
    first_sample,
    is_far_from_zero,
    refined,
    rows_covered,
)

Histogram = Callable[[str, list[list[float]]], tuple[dict[Counted, Floats], float]]
"""Takes a phase and its edges. Returns each column's cells, and the deviation of their noise."""

TO_COUNT = 2.0
"""Missing values and zeros count only above so many deviations of their noise."""
TO_BE_WHOLE = 50.0
"""With fewer rows, in those deviations, the noise often hides bins that hold many of them."""
LEAST_COVERED = 0.75
"""A scale that was read from a smaller share of a column's values is rough."""
UNKNOWN_TIMES = (365.0, 1000.0)
"""Times of unknown scale get this mean and spread, whose intervals span several powers of ten."""


@dataclass
class Histograms:
    """What the three releases say. `cells` has each column's first cells, as their mean.

    Those are the missing values, and then the classes or the zeros. `deviation` is their noise.
    """

    cells: dict[Counted, Floats]
    rows: float = 1.0
    deviation: float = 1.0
    samples: dict[Counted, Floats | None] = field(default_factory=dict)
    covered: dict[Counted, float] = field(default_factory=dict)

    @classmethod
    def blank(cls, experiment: Experiment) -> "Histograms":
        """Know nothing. That is enough to try the settings out before any site is asked."""
        columns = counted_columns(experiment)
        return cls({column: np.zeros(1 + (column.classes or 1)) for column in columns})

    @classmethod
    def taken(cls, experiment: Experiment, histogram: Histogram) -> "Histograms":
        found = cls.blank(experiment)
        totals, precisions = [], []
        for taken, phase in enumerate(PHASES, 1):
            cells, deviation = histogram(phase, list(map(edges_for, found.samples.values())))
            for column, counts in cells.items():
                mean = found.cells[column]
                mean += (counts[: len(mean)] - mean) / taken
                totals.append(counts.sum())
                precisions.append(1 / len(counts))
            found.deviation = deviation / math.sqrt(taken)
            found.rows = max(float(np.average(totals, weights=precisions)), deviation, 1)
            for column in (column for column in cells if not column.classes):
                found._take_bins(column, cells[column][2:], deviation)
        return found

    def _take_bins(self, column: Counted, counts: Floats, deviation: float) -> None:
        rows = self._rows_in_bins(column)
        if column not in self.samples:
            self.samples[column] = first_sample(counts, deviation, rows=rows)
            self.covered[column] = rows_covered(self.samples[column], counts)
        elif (sample := self.samples[column]) is not None:
            self.samples[column] = refined(sample, counts, deviation, rows=rows)

    def known_rows(self, column: Counted) -> float:
        """Count the rows that have a value. The count never falls into its own noise."""
        missing = self._clear(self.cells[column][0])
        return min(max(self.rows - missing, TO_COUNT * self.deviation, 1), self.rows)

    def _rows_in_bins(self, column: Counted) -> float:
        return self.known_rows(column) - self._clear(self.cells[column][1])

    def is_rough(self, column: Counted) -> bool:
        """Whether the scale may leave out many of the column's values."""
        rows = self._rows_in_bins(column)
        has_few_rows = rows < TO_BE_WHOLE * self.deviation
        return has_few_rows or self.covered.get(column, 0) < LEAST_COVERED * rows

    def class_shares(self, column: Counted) -> Floats:
        """A class that the noise hides is rare, and not absent. If it hides all, they are alike."""
        counts = self.cells[column][1:].clip(self.deviation / 2)
        counts += self.deviation**2 / counts.sum()
        shares: Floats = counts / counts.sum()
        return shares

    def number(self, column: Counted) -> NoisyColumn:
        known = self.known_rows(column)
        most = 1 - min(self.deviation / known, 0.5)
        sample = self.samples.get(column)
        least = TO_KEEP_FAR if is_far_from_zero(sample) else TO_COUNT
        zeros = self._clear(self.cells[column][1], least)
        return NoisyColumn.of(sample, min(zeros / known, most))

    def _clear(self, count: float, least: float = TO_COUNT) -> float:
        return float(count) if count > least * self.deviation else 0.0


def schema_from(experiment: Experiment, found: Histograms) -> Schema:
    features = [_feature(experiment, name, found) for name in experiment.data.features]
    objectives = [_objective(experiment, name, found) for name in experiment.objectives]
    width = sum(feature.width for feature in features)
    return Schema(input_shape=(width,), objectives=objectives, features=features)


def unknown_scales(schema: Schema) -> Iterator[str]:
    """Warn of the columns whose scale the noise hid."""
    mend = "More rows or a larger ε would help, and so would a tight range in [data.ranges]."
    labels = [spec.name for spec in schema.objectives if spec.unscaled]
    if labels:
        yield (
            f"There is no shared model for {listing(labels, 50)}: the noise hides how large the "
            f"values are. A site that holds such a label fits it alone. {mend}"
        )
    # A column that is nearly all 0 is mostly a flag, whose sign says all.
    features = [
        feature.name
        for feature in schema.features or ()
        if feature.categories is None and not feature.quantiles and feature.zero_share < 0.5
    ]
    if features:
        yield (
            f"The noise hides how large the values of {listing(features, 50)} are, so the shared "
            f"model uses only their sign. {mend}"
        )


def _feature(experiment: Experiment, name: str, found: Histograms) -> Feature:
    declared = declared_feature(experiment, name)
    if declared and declared.categories is None:
        return declared
    column = Counted(
        name, is_label=False, classes=len(declared.categories or ()) if declared else 0
    )
    known_share = found.known_rows(column) / found.rows
    if declared:
        shares = known_share * found.class_shares(column)
        return declared.model_copy(update={"shares": shares.tolist()})
    number = found.number(column)
    mean, spread = number.mean_and_spread()
    return Feature(
        name=name,
        fill=mean,
        offset=mean,
        scale=spread,
        flag=True,
        quantiles=((number.quantiles() - mean) / spread).tolist(),
        shares=[1 - known_share, number.zero_share],
        rough=found.is_rough(column),
    )


def _objective(experiment: Experiment, name: str, found: Histograms) -> ObjectiveSpec:
    columns = [column for column in found.cells if column.is_label and column.name == name]
    spec = declared_objective(experiment, name) or _measured(experiment, columns[0], found)
    counted = columns[-1]
    shares = found.class_shares(counted).tolist() if counted.classes > 1 else []
    return spec.model_copy(update={"rows": round(found.known_rows(counted)), "shares": shares})


def _measured(experiment: Experiment, column: Counted, found: Histograms) -> ObjectiveSpec:
    """Describe a label that is a number, or a time to an event, as exact summaries would."""
    settings = experiment.objectives[column.name]
    assert settings.kind is not None
    number = found.number(column)
    unscaled = number.values is None
    mean, spread = UNKNOWN_TIMES if unscaled and settings.event else number.mean_and_spread()
    pooled = PooledColumn({}, {"all sites": Moments(count=1, mean=mean, squares=spread**2)})
    spec = label_kind_named(settings.kind).agreed(column.name, settings, experiment.data, pooled)
    kind = label_kind_of(spec)
    quantiles = np.zeros(0)
    if kind.is_measurement:
        quantiles = (number.quantiles() - spec.mean) / spec.scale
    scale = {"quantiles": quantiles.tolist(), "unscaled": unscaled, "rough": found.is_rough(column)}
    return spec.model_copy(update=scale)
