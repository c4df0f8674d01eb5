"""A model's scores on one client's rows, and their summary over clients."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .follow_up import dense
from .kinds import has_labels, kind_of, label_kind_of
from .kinds.label import FEW_OF_A_CLASS

FEW_ROWS = 30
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

    `withheld` rows are in none of the counts. `people` is there if some have several rows.
    """
    kind = label_kind_of(spec)
    found: dict[str, Any] = {"rows": score.rows, "totals": score.totals, "hits": score.hits}
    if 0 < score.people < score.rows:
        found["people"] = score.people
    if kind.counts_rows and score.counted < score.rows:
        found["withheld"] = score.rows - score.counted
        if not score.counted:
            return found
    return found | kind.curves(score)


def is_few(score: Score) -> bool:
    """Whether the rows, one of two classes or the events are too few for figures to go by."""
    scarce = score.totals if len(score.totals) == 2 else []
    if score.follow_up:
        scarce = [int(dense(score.follow_up)[..., 1].sum())]
    return (score.people or score.rows) < FEW_ROWS or any(rows < FEW_OF_A_CLASS for rows in scarce)


def beats_a_constant(
    spec: ObjectiveSpec, metrics: Mapping[str, float], curves: Mapping[str, Any]
) -> bool:
    """Hold a model against the best constant. All rows of one person are as much proof as one."""
    share = curves.get("people", curves["rows"]) / curves["rows"]
    counts = {key: share * curves[key] for key in ("rows", "withheld") if key in curves}
    counts["totals"] = [share * rows for rows in curves["totals"]]
    counts["risk_groups"] = [
        {"events": share * group["events"]} for group in curves.get("risk_groups", ())
    ]
    return label_kind_of(spec).beats_a_constant(metrics, {**curves, **counts})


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
        by_time=list(map(_summed, zip(*(score.by_time for score in scores), strict=True))),
        people=sum(s.people or s.rows for s in scores) * any(s.people for s in scores),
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
        worst: Any = max if lower_is_better(metric, spec) else min
        if metric.startswith("calibration_") and has_labels(spec):
            worst = partial(max, key=lambda value: abs(value - 1))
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
