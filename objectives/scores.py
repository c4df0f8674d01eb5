"""A model's scores on one client's rows, and their summary over clients."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedpareto.core.protocol.scores import AUC_BINS, Score
from fedpareto.core.task import ObjectiveSpec

from .follow_up import binned_concordance, close_pairs, tally
from .losses import ROW_LOSSES
from .survival import risks_of

LOGIT_RANGE = 4.0
"""Scores are binned by asinh(logit) within this range, which covers logits up to 27."""
MOST_CONFUSED = 20
"""The most classes that get a confusion table."""


def score_of(
    spec: ObjectiveSpec, outputs: Tensor, labels: Tensor, *, losses_only: bool = False
) -> Score | None:
    """Score a built-in objective's outputs on the rows that have a label, if any has."""
    known = ~labels.isnan()
    outputs, labels = outputs[known].double(), labels[known].double()
    if not (rows := len(labels)):
        return None
    means = {"loss": float(ROW_LOSSES[spec.kind](outputs, labels).mean())}
    if losses_only:
        return Score(rows=rows, means=means)
    if spec.kind == "regression":
        means["mae"] = float((outputs[:, 0] - labels).abs().mean()) * spec.scale
        moments = float(labels.mean()), float(labels.var(correction=0))
        return Score(rows=rows, means=means, labels=moments)
    if spec.kind == "survival":
        cells = tally(risks_of(outputs.nan_to_num().numpy()), labels.numpy())
        return Score(
            rows=rows, means=means, follow_up=cells, close_pairs=close_pairs(labels.numpy())
        )
    truth, logits, size = (
        labels.numpy().astype(int),
        np.nan_to_num(outputs.numpy()),
        len(spec.classes),
    )
    more: dict[str, Any] = {}
    if spec.kind == "binary":
        guess = logits[:, 0] > math.log(spec.threshold / (1 - spec.threshold))
        means["brier"] = float((outputs[:, 0].sigmoid() - labels).square().mean())
        scaled = (np.arcsinh(logits[:, 0]) / LOGIT_RANGE + 1) / 2 * AUC_BINS
        bins = scaled.clip(0, AUC_BINS - 1).astype(int)
        for side, name in enumerate(("negatives", "positives")):
            places, counts = np.unique(bins[truth == side], return_counts=True)
            more[name] = dict(zip(places.tolist(), counts.tolist(), strict=True))
    else:
        guess = logits.argmax(1)
        if size <= MOST_CONFUSED:
            pairs = np.bincount(truth * size + guess, minlength=size**2)
            more["confusion"] = pairs.reshape(size, size).tolist()
    totals, hits = (np.bincount(t, minlength=size).tolist() for t in (truth, truth[guess == truth]))
    return Score(rows=rows, means=means, totals=totals, hits=hits, **more)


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
    values = {"loss": (loss := score.means["loss"])}
    if spec.kind == "regression":
        values["rmse"] = math.sqrt(max(loss, 0)) * spec.scale
        if score.labels and score.labels[1] > 1e-12:
            values["r2"] = 1 - loss / score.labels[1]
    recalls = {
        at: hit / n for at, (hit, n) in enumerate(zip(score.hits, score.totals, strict=True)) if n
    }
    if score.totals and score.counted:
        values["accuracy"] = (sum(score.hits) + score.merged[1]) / score.counted
    # A class that is only ever merged has no recall, and a mean without it would flatter.
    if recalls and (all(score.totals) or not score.merged[0]):
        values["balanced_accuracy"] = statistics.fmean(recalls.values())
    if (ranked := ranking(score)) is not None:
        restored = min(max(ranked + score.ranking_lost / score.counted, 0), 1)
        values["concordance" if score.follow_up else "auc"] = restored
    if spec.kind == "binary":
        values |= {("specificity", "sensitivity")[at]: recall for at, recall in recalls.items()}
    return values | score.means


def ranking(score: Score) -> float | None:
    """Return the AUC or the concordance that the binned counts give, if they give one."""
    if any(score.negatives.values()) and any(score.positives.values()):
        return _auc(score.negatives, score.positives)
    return binned_concordance(score.follow_up, score.close_pairs) if score.follow_up else None


def lower_is_better(metric: str, spec: ObjectiveSpec) -> bool:
    return metric in ("loss", "rmse", "mae", "brier", *spec.lower_is_better)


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
