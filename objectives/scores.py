"""A model's scores on one client's rows, and their summary over clients."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import has_labels, kind_of, label_kind_of

ERRORS = ("loss", "rmse", "mae", "brier")
"""The built-in metrics for which lower is better."""


def score_of(
    spec: ObjectiveSpec, outputs: Floats, labels: Floats, *, losses_only: bool = False
) -> Score | None:
    """Score a head's outputs on the rows that have a label, if any has.

    Every score of an objective with labels is made here: a model's and a baseline's at a site, and
    that of a file.
    """
    known = ~np.isnan(labels)
    if not known.any():
        return None
    outputs = outputs[known].astype(np.float64, copy=False)
    labels = labels[known].astype(np.float64, copy=False)
    return label_kind_of(spec).score(outputs, labels, losses_only=losses_only)


def coarsened(score: Score, spec: ObjectiveSpec, least: int) -> Score:
    """Return what may be told of a score that covers at least `least` rows as a whole."""
    if least <= 1 or not score.counted:
        return score
    return kind_of(spec).coarsened(score, least)


def curves(score: Score, spec: ObjectiveSpec) -> dict[str, Any]:
    """Return a score's rows and counts, with the curves that its kind draws from them.

    `withheld` rows are in none of the counts.
    """
    kind = label_kind_of(spec)
    found: dict[str, Any] = {"rows": score.rows, "totals": score.totals, "hits": score.hits}
    if kind.counts_rows and score.counted < score.rows:
        found["withheld"] = score.rows - score.counted
        if not score.counted:
            return found
    return found | kind.curves(score)


def pool(scores: Sequence[Score]) -> Score:
    """Return the score of all the rows taken together."""
    means, rows = {}, [score.rows for score in scores]
    for name in dict.fromkeys(name for score in scores for name in score.means):
        having = [score for score in scores if name in score.means]
        means[name] = sum(s.rows * s.means[name] for s in having) / sum(s.rows for s in having)
    tables, moments = [s.confusion for s in scores], [s.labels for s in scores if s.labels]
    labels = None
    if len(moments) == len(scores):
        centres, variances = np.array(moments).T
        centre = np.average(centres, weights=rows)
        labels = float(centre), float(np.average(variances + (centres - centre) ** 2, weights=rows))
    return Score.model_construct(
        rows=sum(rows),
        means=means,
        totals=list(map(sum, zip(*(score.totals for score in scores), strict=True))),
        hits=list(map(sum, zip(*(score.hits for score in scores), strict=True))),
        confusion=np.sum(tables, 0).tolist() if all(tables) else [],
        negatives=_summed(score.negatives for score in scores),
        positives=_summed(score.positives for score in scores),
        labels=labels,
        close_pairs=list(map(sum, zip(*(score.close_pairs for score in scores), strict=True))),
        follow_up=_summed(score.follow_up for score in scores),
        merged=(sum(s.merged[0] for s in scores), sum(s.merged[1] for s in scores)),
        ranking_lost=sum(score.ranking_lost for score in scores),
    )


def metrics(score: Score, spec: ObjectiveSpec) -> dict[str, float]:
    """Return each metric that the score defines. Rows of one class alone have no AUC."""
    return kind_of(spec).metrics(score)


def lower_is_better(metric: str, spec: ObjectiveSpec) -> bool:
    means = kind_of(spec).mean_names() if has_labels(spec) else ()
    return metric in (*ERRORS, *means, *spec.lower_is_better)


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
