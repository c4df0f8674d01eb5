"""What the kinds share whose label is a class. A label is its class's place in the spec."""

import math
import operator
import statistics
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives.arrays import Floats, Index, softmax
from fedpareto.objectives.resampling import Resamples
from fedpareto.objectives.small_counts import are_few

from .label import (
    EVIDENCE,
    TYPICAL_ROWS,
    LabelKind,
    OnnxGraph,
    PooledLabel,
    few_trials,
    prediction_column,
    spec_for,
)

LEAST_SHARE = 1e-6
"""A constant gives each class at least this chance."""


class ClassKind(LabelKind):
    """A label that is one of some classes. A score counts each class's rows and right answers."""

    has_classes = True
    counts_rows = True

    @classmethod
    @abstractmethod
    def outputs_for(cls, classes: int) -> int:
        """Return the width of the head for so many classes."""

    @abstractmethod
    def logits(self, outputs: Floats) -> Floats:
        """Return a logit for each row and class."""

    @abstractmethod
    def decisions(self, outputs: Floats) -> Index:
        """Return the class that the model says for each row."""

    @classmethod
    def declared(cls, name: str, settings: ObjectiveSettings, data: Data) -> ObjectiveSpec | None:
        classes = data.categories_of(settings.column or name)
        if not classes:
            return None
        classes = cls.ordered(name, settings, classes, are_declared=True)
        return spec_for(name, settings, outputs=cls.outputs_for(len(classes)), classes=classes)

    @classmethod
    def agreed(
        cls, name: str, settings: ObjectiveSettings, data: Data, column: PooledLabel
    ) -> ObjectiveSpec:
        classes = column.categories
        if len(classes) < 2:
            raise UserError(
                f"Nobody holds the objective {name}: it needs two classes that each cover "
                f"{data.min_count} training rows at some client (data.min_count), and has "
                f"{listing(classes) or 'none'}. If its classes are rare, list them in "
                '[data.categories]. If its labels are measurements, make it "regression". '
                "`fedpareto check` at a site says what it withholds, and why."
            )
        if cls.most_classes and len(classes) > cls.most_classes:
            by_site = column.categories_by_site.items()
            found = "; ".join(f"{site} has {listing(own)}" for site, own in by_site)
            raise UserError(
                f"objectives.{name} is {settings.kind}, but has {len(classes)} classes ({found}). "
                'Spell its labels alike everywhere, add one that means "unknown" to data.missing, '
                'or make it "multiclass".'
            )
        classes = cls.ordered(name, settings, classes, are_declared=False)
        return spec_for(name, settings, outputs=cls.outputs_for(len(classes)), classes=classes)

    @classmethod
    def ordered(
        cls, name: str, settings: ObjectiveSettings, classes: list[str], *, are_declared: bool
    ) -> list[str]:
        """Return the classes in the order that the spec has them."""
        return classes

    def has_its_shape(self) -> bool:
        classes = len(self.spec.classes)
        if self.most_classes and classes != self.most_classes:
            return False
        return self.spec.outputs == self.outputs_for(classes)

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        truth = labels.astype(int)
        right = truth[self.decisions(outputs) == truth]
        size = len(self.spec.classes)
        return {
            "totals": np.bincount(truth, minlength=size).tolist(),
            "hits": np.bincount(right, minlength=size).tolist(),
        }

    def recalls(self, score: Score) -> dict[int, float]:
        """Return the share of right answers in each class that has rows."""
        counts = enumerate(zip(score.hits, score.totals, strict=True))
        return {place: hits / rows for place, (hits, rows) in counts if rows}

    def derived_metrics(self, score: Score) -> dict[str, float]:
        metrics = {}
        merged_rows, merged_hits = score.merged
        if score.counted:
            metrics["accuracy"] = (sum(score.hits) + merged_hits) / score.counted
        recalls = self.recalls(score)
        # A class that is only ever merged has no recall, and a mean without it would flatter.
        if recalls and (all(score.totals) or not merged_rows):
            metrics["balanced_accuracy"] = statistics.fmean(recalls.values())
        return metrics

    def score_faults(self, score: Score) -> Iterator[str]:
        if not len(score.totals) == len(score.hits) == len(self.spec.classes):
            yield "class counts"
        if any(map(operator.gt, score.hits, score.totals)):
            yield "class counts"
        yield from super().score_faults(score)

    def hides_counts(self, score: Score, least: int) -> bool:
        return are_few(score.totals, least)

    def beats_a_constant(self, metrics: Mapping[str, float], curves: Mapping[str, Any]) -> bool:
        totals = curves["totals"]
        rows = curves["rows"] - curves.get("withheld", 0)
        classes = [*totals, rows - sum(totals)]  # the rare classes count as one
        constant_loss = -sum(n * math.log(n / rows) for n in classes if 1e-6 < n < rows - 1e-6)
        if not constant_loss or constant_loss - rows * metrics["loss"] > EVIDENCE:
            return True
        if "auc" in metrics:  # a model may rank well, though its probabilities are off
            error = math.sqrt((rows + 1) / (12 * math.prod(totals)))
            return metrics["auc"] - 0.5 > EVIDENCE * error
        share = max(totals) / rows
        error = math.sqrt(share * (1 - share) / rows)
        return bool(metrics["accuracy"] - share > EVIDENCE * error)

    def typical_labels(self) -> Floats:
        classes = len(self.spec.classes)
        shares = np.array(self.spec.shares or [1 / classes] * classes)
        return np.arange(float(classes)).repeat(np.ceil(TYPICAL_ROWS * shares).astype(int))

    def resampled_recalls(self, outputs: Floats, labels: Floats, resamples: Resamples) -> Floats:
        """Return each class's recall in each resample: NaN where the class has no rows."""
        truth = labels.astype(np.int64)
        size = len(self.spec.classes)
        right = (self.decisions(outputs) == truth).astype(float)
        totals = resamples.sum_by_class(np.ones(len(truth)), truth, size)
        return resamples.sum_by_class(right, truth, size) / totals

    def resampled_metrics(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        right = (self.decisions(outputs) == labels).astype(float)
        return {
            "accuracy": resamples.mean(right),
            "balanced_accuracy": np.nanmean(self.resampled_recalls(outputs, labels, resamples), 1),
            "loss": resamples.mean(self.row_losses(outputs, labels)),
        }

    def trials(self, metric: str, outputs: Floats, labels: Floats, *, unvaried: bool) -> int:
        if metric == "accuracy":
            return len(labels)
        if metric in ("auc", "balanced_accuracy"):
            _, totals = np.unique(labels, return_counts=True)
            return few_trials(int(totals.min()), unvaried=unvaried)
        return 0

    def probability_columns(self) -> list[str]:
        return [f"probability_{self.spec.name}_{label}" for label in self.spec.classes]

    def predictions(self, outputs: Floats) -> dict[str, NDArray[Any]]:
        chosen = np.array(self.spec.classes, object)[self.decisions(outputs)]
        chances = zip(self.probability_columns(), softmax(self.logits(outputs)).T, strict=True)
        return {prediction_column(self.spec.name): chosen, **dict(chances)}

    def onnx_columns(self, graph: OnnxGraph, logits: str, decisions: str) -> dict[str, str]:
        """Add the nodes of `predictions`, given those of the `logits` and the `decisions`."""
        chosen = graph.op("Gather", np.array(self.spec.classes, object), decisions)
        columns = {prediction_column(self.spec.name): chosen}
        chances = graph.op("Softmax", logits, axis=1)
        for place, column in enumerate(self.probability_columns()):
            columns[column] = graph.op("Gather", chances, place, axis=1)
        return columns
