"""Yes or no: one logit, trained by cross-entropy and judged by AUC."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.scores import Score
from fedpareto.core.settings.sections import ObjectiveSettings
from fedpareto.core.spelling import matching, normalized_name
from fedpareto.objectives import curves
from fedpareto.objectives.alone import LOGISTIC, Fit, fit_linear
from fedpareto.objectives.arrays import Flags, Floats, Index, sigmoid
from fedpareto.objectives.calibration import calibration_line, slope_influences
from fedpareto.objectives.positive import positive_class
from fedpareto.objectives.resampling import Resamples
from fedpareto.objectives.small_counts import regrouped_histogram, restored, with_ranking_lost

from .base import filled_span, one_hot, ratio, whole_counts
from .classes import LEAST_SHARE, ClassKind
from .label import OnnxGraph

if TYPE_CHECKING:
    from torch import Tensor

NOISY_BINS, BIN_WIDTH = 32, 0.5
"""A noisy release counts the rows by their logit. The threshold is the middle edge."""
_RECALLS = ("specificity", "sensitivity")
_PREDICTIVE = ("npv", "ppv")


class Binary(ClassKind):
    headline = "auc"
    effect_measure = "odds ratio"
    ranks_rows = True
    drafted_for = ("two values",)
    settings = ("threshold", "positive")
    drafted_settings = {"threshold": "balanced"}  # at one half, a rare yes is never predicted
    most_classes = 2
    mend_for_unpredicted_class = 'Give that objective threshold = "balanced".'
    score_fields = ("totals", "hits", "negatives", "positives", "ranking_lost")

    @classmethod
    def outputs_for(cls, classes: int) -> int:
        return 1

    @classmethod
    def ordered(
        cls, name: str, settings: ObjectiveSettings, classes: list[str], *, are_declared: bool
    ) -> list[str]:
        """The positive class comes second: the stated one, or else the one whose name says yes."""
        positive = settings.positive
        if positive is None and not are_declared:
            positive = positive_class(classes)
        if positive is None:
            return classes
        if not matching([positive], classes):
            raise UserError(
                f"objectives.{name}.positive is {positive!r}, and its classes are "
                f"{listing(classes)}."
            )
        return sorted(classes, key=lambda own: normalized_name(own) == normalized_name(positive))

    def corrupted(self, labels: Floats, rng: np.random.Generator, *, by_row: bool) -> Floats:
        return 1 - labels

    @staticmethod
    def loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        logits = outputs[..., 0]
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    @classmethod
    def slopes(cls, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return outputs.sigmoid().sub_(labels.unsqueeze(-1))

    def logits(self, outputs: Floats) -> Floats:
        return np.column_stack([np.zeros(len(outputs)), outputs])

    def decisions(self, outputs: Floats) -> Index:
        return (outputs[:, 0] > self._threshold_logit()).astype(np.int64)

    def expected_values(self, outputs: Floats) -> Floats:
        return sigmoid(outputs[:, 0])

    def mean_names(self) -> Collection[str]:
        return ("brier",)

    def row_figures(self, outputs: Floats, labels: Floats) -> dict[str, Floats]:
        brier = np.square(self.expected_values(outputs) - labels)
        return super().row_figures(outputs, labels) | {"brier": brier}

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        return super().score_counts(outputs, labels) | {
            "negatives": curves.histogram_of(outputs[labels == 0, 0]),
            "positives": curves.histogram_of(outputs[labels == 1, 0]),
        }

    def derived_metrics(self, score: Score) -> dict[str, float]:
        metrics = super().derived_metrics(score)
        auc = curves.binned_auc(score)
        if auc is not None:
            metrics["auc"] = restored(auc, score)
        metrics |= {_RECALLS[side]: recall for side, recall in self.recalls(score).items()}
        return metrics | curves.predictive_values(score) | curves.calibration_figures(score)

    def score_faults(self, score: Score) -> Iterator[str]:
        yield from super().score_faults(score)
        if [sum(score.negatives.values()), sum(score.positives.values())] != score.totals:
            yield "histograms"
        if score.means.get("brier", 0) > 1:
            yield "metrics"

    def coarsened(self, score: Score, least: int) -> Score:
        if self.hides_counts(score, least):
            blank = {"totals": [0, 0], "hits": [0, 0], "negatives": {}, "positives": {}}
            return score.model_copy(update=blank)
        histograms = {
            "negatives": regrouped_histogram(score.negatives, least),
            "positives": regrouped_histogram(score.positives, least),
        }
        return with_ranking_lost(score.model_copy(update=histograms), score, curves.binned_auc)

    def curves(self, score: Score) -> dict[str, Any]:
        return curves.two_class_curves(score)

    def noisy_width(self) -> int:
        return 2 * NOISY_BINS

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """A count for the row's class and the bin of its logit."""
        bins = self._noisy_edges()[1:-1].searchsorted(outputs[:, 0])
        return one_hot(labels.astype(int) * NOISY_BINS + bins, 2 * NOISY_BINS)

    def noisy_count(self, sums: Floats) -> Floats:
        rows: Floats = sums.sum(-1)
        return rows

    def filled_cells(self, sums: Floats, deviation: float) -> Flags:
        rows = sums.reshape(2, NOISY_BINS).sum(0)
        return np.tile(filled_span(rows, math.sqrt(2) * deviation), 2)

    def noisy_metrics(self, sums: Floats) -> dict[str, Floats]:
        """Each row is taken to lie in the middle of its bin."""
        negatives, positives = np.split(sums, 2, -1)
        no, yes = negatives.sum(-1), positives.sum(-1)
        right_no = negatives[..., : NOISY_BINS // 2].sum(-1)
        right_yes = positives[..., NOISY_BINS // 2 :].sum(-1)
        chances = self._noisy_chances()
        errors = np.concatenate([chances, 1 - chances])
        shares = {
            "accuracy": ratio(right_no + right_yes, no + yes),
            "balanced_accuracy": (ratio(right_no, no) + ratio(right_yes, yes)) / 2,
            "auc": _noisy_auc(sums),
            "specificity": ratio(right_no, no),
            "sensitivity": ratio(right_yes, yes),
            "brier": ratio(sums @ errors**2, no + yes),
            "ppv": ratio(right_yes, right_yes + no - right_no),
            "npv": ratio(right_no, right_no + yes - right_yes),
        }
        logits = np.log(chances / (1 - chances))
        return {
            "loss": ratio(sums @ -np.log1p(-errors), no + yes).clip(0),
            **{name: own.clip(0, 1) for name, own in shares.items()},
            "calibration_slope": calibration_line(logits, negatives, positives)[1],
            "calibration_ratio": ratio((negatives + positives) @ chances, yes).clip(0),
        }

    def noisy_leads(self, sums: Floats) -> list[Floats]:
        return [_noisy_auc(sums) - 0.5]

    def noisy_score(self, sums: Floats) -> Score | None:
        counts = np.stack([whole_counts(side) for side in np.split(sums, 2)]).astype(int)
        if not counts.any():
            return None
        histograms: list[dict[int, int]] = [{}, {}]
        places = list(map(curves.bin_of, self._noisy_chances()))
        for (side, at), count in np.ndenumerate(counts):
            histograms[side][places[at]] = histograms[side].get(places[at], 0) + int(count)
        below, above = (half.sum(1).tolist() for half in np.split(counts, 2, 1))
        return Score(
            rows=int(counts.sum()),
            means={},
            totals=counts.sum(1).tolist(),
            hits=[below[0], above[1]],
            negatives=histograms[0],
            positives=histograms[1],
        )

    def output_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return LOGISTIC.derivatives(outputs, labels[:, None])

    def constant_outputs(self, means: Sequence[float]) -> list[float]:
        shares = np.clip(means, LEAST_SHARE, 1 - LEAST_SHARE)
        return list(np.log(shares / (1 - shares)).tolist())

    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        return fit_linear(x, [labels], LOGISTIC, people)

    def headline_samples(self, outputs: Floats, labels: Floats) -> list[Floats]:
        """How each row ranks against the other class (DeLong et al., 1988)."""
        positives = outputs[labels == 1, 0]
        negatives = outputs[labels == 0, 0]
        return [_share_below(positives, negatives), 1 - _share_below(negatives, positives)]

    def sample_groups(self, labels: Floats) -> list[Flags]:
        return [labels == 1, labels == 0]

    scarce_groups = counted_groups = sample_groups

    def pick_rows(self, labels: Floats, order: Index, most: int) -> Index:
        """AUC does not depend on the classes' shares, so a rare class keeps all its rows."""
        return np.concatenate([order[labels[order] == side][: most // 2] for side in (0, 1)])

    def resampled_metrics(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        aucs = []
        samples = self.headline_samples(outputs, labels)
        for rows, ranks in zip(self.sample_groups(labels), samples, strict=True):
            values = np.zeros(len(labels))
            values[rows] = ranks
            aucs.append(resamples.sum(values) / resamples.sum(rows.astype(float)))
        by_positives, by_negatives = aucs
        recalls = self.resampled_recalls(outputs, labels, resamples)
        metrics = {
            "auc": (by_positives + by_negatives - by_negatives[0]).clip(0, 1),
            "sensitivity": recalls[:, 1],
            "specificity": recalls[:, 0],
            "brier": resamples.mean(self.row_figures(outputs, labels)["brier"]),
        }
        decisions = self.decisions(outputs)
        right = resamples.sum_by_class((decisions == labels).astype(float), decisions, 2)
        predictive = right / resamples.sum_by_class(np.ones(len(labels)), decisions, 2)
        metrics |= {"ppv": predictive[:, 1], "npv": predictive[:, 0]}
        metrics |= self._resampled_calibration(outputs, labels, resamples)
        return metrics | super().resampled_metrics(outputs, labels, resamples)

    def _resampled_calibration(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        predicted = resamples.sum(self.expected_values(outputs))
        metrics = {"calibration_ratio": predicted / resamples.sum(labels)}
        logits = outputs[:, 0]
        level, slope = map(float, calibration_line(logits, 1 - labels, labels))
        if math.isfinite(slope):
            moved = resamples.sum(slope_influences(logits, labels, level, slope))
            metrics["calibration_slope"] = slope + moved - moved[0]
        return metrics

    def trials(self, metric: str, outputs: Floats, labels: Floats, *, unvaried: bool) -> int:
        if metric in _RECALLS:
            return int((labels == _RECALLS.index(metric)).sum())
        if metric in _PREDICTIVE:
            return int((self.decisions(outputs) == _PREDICTIVE.index(metric)).sum())
        return super().trials(metric, outputs, labels, unvaried=unvaried)

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        yes = graph.op("Greater", graph.op("Reshape", outputs, [-1]), self._threshold_logit())
        logits = graph.op("Mul", outputs, [0.0, 1.0])
        return self.onnx_columns(graph, logits, graph.op("Where", yes, 1, 0))

    def _threshold_logit(self) -> float:
        return math.log(self.spec.threshold / (1 - self.spec.threshold))

    def _noisy_edges(self) -> Floats:
        return self._threshold_logit() + BIN_WIDTH * (np.arange(NOISY_BINS + 1) - NOISY_BINS / 2)

    def _noisy_chances(self) -> Floats:
        return sigmoid(self._noisy_edges()[:-1] + BIN_WIDTH / 2)


def _noisy_auc(sums: Floats) -> Floats:
    negatives, positives = np.split(sums, 2, -1)
    wins = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    return ratio(ratio(wins, negatives.sum(-1)), positives.sum(-1)).clip(0, 1)


def _share_below(values: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    twice = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    shares: Floats = twice / (2 * max(len(others), 1))
    return shares
