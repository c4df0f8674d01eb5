"""One of several classes: a logit for each, trained by cross-entropy and judged by accuracy."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpareto.core.protocol.scores import Score
from fedpareto.objectives.alone import LOGISTIC, Fit, fit_linear
from fedpareto.objectives.arrays import Flags, Floats, Index, softmax

from .base import cells_with_loss, counts_in, loss_in, one_hot, ratio, whole_counts
from .classes import LEAST_SHARE, ClassKind
from .label import OnnxGraph

if TYPE_CHECKING:
    from torch import Tensor

MOST_CONFUSED = 20
"""The most classes that get a confusion table."""


class Multiclass(ClassKind):
    headline = "accuracy"
    drafted_for = ("words", "codes")
    mend_for_unpredicted_class = "Merge rare classes, or go by the predicted probabilities."
    score_fields = ("totals", "hits", "confusion", "merged")

    @classmethod
    def outputs_for(cls, classes: int) -> int:
        return classes

    def corrupted(self, labels: Floats, rng: np.random.Generator, *, by_row: bool) -> Floats:
        return rng.integers(self.spec.outputs, size=len(labels)).astype(float)

    @staticmethod
    def loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        rows = outputs.flatten(0, -2)
        losses = functional.cross_entropy(rows, labels.long().flatten(), reduction="none")
        return losses.view_as(labels)

    @classmethod
    def slopes(cls, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        places = labels.unsqueeze(-1)
        minus_ones = places.new_full(places.shape, -1)
        return outputs.softmax(-1).scatter_add_(-1, places.long(), minus_ones)

    def logits(self, outputs: Floats) -> Floats:
        return outputs

    def decisions(self, outputs: Floats) -> Index:
        chosen: Index = outputs.argmax(1)
        return chosen

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        counts = super().score_counts(outputs, labels)
        size = len(self.spec.classes)
        if size <= MOST_CONFUSED:
            pairs = labels.astype(int) * size + self.decisions(outputs)
            counts["confusion"] = np.bincount(pairs, minlength=size**2).reshape(size, -1).tolist()
        return counts

    def score_faults(self, score: Score) -> Iterator[str]:
        yield from super().score_faults(score)
        size = len(self.spec.classes)
        merged_rows, merged_hits = score.merged
        is_square = [len(row) for row in score.confusion] in ([], [size] * size)
        if merged_hits > merged_rows or not is_square:
            yield "class counts"

    def coarsened(self, score: Score, least: int) -> Score:
        """Rare classes count as one. The next smallest joins them until their sum tells nothing."""
        totals = np.array(score.totals)
        hits = np.array(score.hits)
        merged = (totals > 0) & (totals < least)
        for place in np.argsort(totals, kind="stable"):
            if merged.any() and totals[merged].sum() < least:
                merged[place] = totals[place] > 0
        confusion = np.array(score.confusion, np.int64).reshape(-1, len(totals))
        rounded = np.where(2 * confusion < least, 0, np.maximum(confusion, least))
        if len(rounded):
            rounded[merged] = 0
        counts = {
            "totals": np.where(merged, 0, totals).tolist(),
            "hits": np.where(merged, 0, hits).tolist(),
            "merged": (int(totals[merged].sum()), int(hits[merged].sum())),
            "confusion": rounded.tolist(),
        }
        return score.model_copy(update=counts)

    def counted_groups(self, labels: Floats) -> list[Flags]:
        return [labels == place for place in np.unique(labels)]

    def curves(self, score: Score) -> dict[str, Any]:
        return {"confusion": score.confusion} if score.confusion else {}

    def noisy_width(self) -> int:
        return 2 * self.spec.outputs + 1

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """A count for the row's class and whether it was right, and its capped loss."""
        cells = 2 * labels.astype(int) + (self.decisions(outputs) == labels)
        return cells_with_loss(cells, 2 * self.spec.outputs, losses)

    def noisy_count(self, sums: Floats) -> Floats:
        rows: Floats = counts_in(sums).sum(-1)
        return rows

    def noisy_metrics(self, sums: Floats) -> dict[str, Floats]:
        totals, hits = _totals_and_hits(sums)
        return {
            "loss": loss_in(sums),
            "accuracy": ratio(hits.sum(-1), totals.sum(-1)).clip(0, 1),
            "balanced_accuracy": ratio(hits, totals).clip(0, 1).mean(-1),
        }

    def noisy_leads(self, sums: Floats) -> list[Floats]:
        """A model that always says the commonest class may still have the better chances."""
        totals, hits = _totals_and_hits(sums)
        shares = ratio(totals, totals.sum(-1, keepdims=True)).clip(LEAST_SHARE, 1)
        constant_loss = -(shares * np.log(shares)).sum(-1)
        accuracy = ratio(hits.sum(-1), totals.sum(-1))
        return [accuracy - shares.max(-1), constant_loss - loss_in(sums)]

    def noisy_score(self, sums: Floats) -> Score | None:
        counts = whole_counts(counts_in(sums)).reshape(-1, 2).astype(int)
        if not counts.any():
            return None
        totals = counts.sum(1).tolist()
        return Score(rows=sum(totals), means={}, totals=totals, hits=counts[:, 1].tolist())

    def output_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        chances = softmax(outputs)
        slopes = one_hot(labels.astype(int), self.spec.outputs) - chances
        return slopes, chances * (1 - chances)

    def label_means(self, labels: Floats) -> list[float]:
        totals = np.bincount(labels.astype(int), minlength=self.spec.outputs)
        return list((totals / len(labels)).tolist())

    def constant_outputs(self, means: Sequence[float]) -> list[float]:
        return list(np.log(np.clip(means, LEAST_SHARE, 1 - LEAST_SHARE)).tolist())

    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        """Each class is fitted against the rest, and its output is the log of that chance."""
        targets = [(labels == place).astype(float) for place in range(self.spec.outputs)]
        logits_of, loss = fit_linear(x, targets, LOGISTIC, people)
        return Fit(lambda rows: -np.logaddexp(0, -logits_of(rows)), loss)

    def headline_samples(self, outputs: Floats, labels: Floats) -> list[Floats]:
        return [(self.decisions(outputs) == labels).astype(float)]

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        return self.onnx_columns(graph, outputs, graph.op("ArgMax", outputs, axis=1, keepdims=0))


def _totals_and_hits(sums: Floats) -> tuple[Floats, Floats]:
    counts = counts_in(sums)
    return counts[..., ::2] + counts[..., 1::2], counts[..., 1::2]
