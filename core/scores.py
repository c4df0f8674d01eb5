"""A model's scores on one client's rows, and their summary over clients."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from .record import Record
from .task import ObjectiveSpec, Size

AUC_BINS = 2048
Histogram = dict[Annotated[int, Field(ge=0, lt=AUC_BINS)], Size]


class Score(Record):
    """Means and counts, from which every metric follows for one client or for a pool of them.

    `totals` and `hits` count each class's rows and right answers. `negatives` and `positives`
    are the histograms of a binary objective's scores.
    """

    rows: Annotated[Size, Field(ge=1)]
    means: Annotated[dict[str, float], Field(max_length=100)]
    totals: list[Size] = Field(default_factory=list)
    hits: list[Size] = Field(default_factory=list)
    negatives: Histogram = Field(default_factory=dict)
    positives: Histogram = Field(default_factory=dict)


def pool(scores: Sequence[Score]) -> Score:
    """Return the score of all the rows taken together."""
    means = {}
    for name in dict.fromkeys(name for score in scores for name in score.means):
        having = [score for score in scores if name in score.means]
        means[name] = sum(s.rows * s.means[name] for s in having) / sum(s.rows for s in having)
    return Score.model_construct(
        rows=sum(score.rows for score in scores),
        means=means,
        totals=list(map(sum, zip(*(score.totals for score in scores), strict=True))),
        hits=list(map(sum, zip(*(score.hits for score in scores), strict=True))),
        negatives=_summed(score.negatives for score in scores),
        positives=_summed(score.positives for score in scores),
    )


def metrics(score: Score, spec: ObjectiveSpec) -> dict[str, float]:
    """Return each metric that the score defines. Rows of one class alone have no AUC."""
    values = dict(score.means)
    if spec.kind == "regression":
        values["rmse"] = math.sqrt(max(values["loss"], 0)) * spec.scale
    if recalls := [hit / n for hit, n in zip(score.hits, score.totals, strict=True) if n]:
        values["accuracy"] = sum(score.hits) / score.rows
        values["balanced_accuracy"] = sum(recalls) / len(recalls)
    if any(score.negatives.values()) and any(score.positives.values()):
        values["auc"] = _auc(score.negatives, score.positives)
    return values


def lower_is_better(metric: str, spec: ObjectiveSpec) -> bool:
    return metric in ("loss", "rmse", *spec.lower_is_better)


def summarise(scores: Sequence[Score], spec: ObjectiveSpec) -> dict[str, dict[str, float | None]]:
    """Give each metric pooled over rows, and its mean, spread and worst over clients."""
    by_client = [metrics(score, spec) for score in scores]
    summary = {}
    for metric, pooled in metrics(pool(scores), spec).items():
        values = [client[metric] for client in by_client if metric in client]
        worst = max if lower_is_better(metric, spec) else min
        summary[metric] = {
            "pooled": pooled,
            "mean": float(np.mean(values)) if values else None,
            "std": float(np.std(values)) if values else None,
            "worst": worst(values, default=None),
        }
    return summary


def _summed(histograms: Iterable[Mapping[int, int]]) -> dict[int, int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return dict(total)


def _auc(negatives: Mapping[int, int], positives: Mapping[int, int]) -> float:
    """The chance that a positive row outscores a negative one; a shared bin counts half."""
    below, wins = 0, 0.0
    for place in sorted(negatives.keys() | positives.keys()):
        tied = negatives.get(place, 0)
        wins += positives.get(place, 0) * (below + tied / 2)
        below += tied
    return wins / (below * sum(positives.values()))
