"""How much better one model is than another on the same test rows, with a 95% interval."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from fedpareto.core.protocol.scores import Gain
from fedpareto.core.task import ObjectiveSpec

from .concordance import concordance_samples
from .offsets import Floats
from .survival import risks_of

HEADLINE = {
    "binary": "auc",
    "multiclass": "accuracy",
    "regression": "r2",
    "survival": "concordance",
}
"""The metric by which each kind of objective is judged."""


def figures_of(gain: Gain) -> dict[str, Any]:
    """Return a gain as a summary holds it, with the ends of its 95% interval."""
    difference = gain.shared - gain.alone
    reach = _t(gain.freedom) * gain.error
    known = gain.model_dump(include={"rows", "variance", "shared", "alone"})
    return {**known, "gain": difference, "low": difference - reach, "high": difference + reach}


def gain_of(
    spec: ObjectiveSpec,
    shared: Floats,
    alone: Floats,
    labels: Floats,
    people: NDArray[np.int64] | None = None,
) -> Gain | None:
    """Compare two models' outputs, row by row. None means that the rows are too few to tell.

    `people` numbers each row's person. One person's rows are not independent, so they are summed.
    """
    people = np.arange(len(labels)) if people is None else people
    owners = [people[labels == 1], people[labels == 0]] if spec.kind == "binary" else [people]
    counts = [len(np.unique(part)) for part in owners]
    first, second = (metric_samples(spec, outputs, labels) for outputs in (shared, alone))
    telling = len(np.unique(people[labels > 0])) if spec.kind == "survival" else min(counts)
    if (freedom := telling - 1) < 1 or not first:
        return None
    differences = [a - b for a, b in zip(first, second, strict=True)]
    variance = float(labels.var()) if spec.kind == "regression" else 1.0
    if spec.kind == "regression":  # the variance is uncertain too
        spread = np.square(labels - labels.mean()) / variance
        differences[0] -= differences[0].mean() * spread
    influences = [
        (part - part.mean()) / len(part) * math.sqrt(count / (count - 1))
        for part, count in zip(differences, counts, strict=True)
    ]
    error = float(np.linalg.norm(np.bincount(np.concatenate(owners), np.concatenate(influences))))
    return Gain(
        rows=len(labels),
        shared=float(first[0].mean()),
        alone=float(second[0].mean()),
        error=error,
        freedom=freedom,
        variance=variance,
    )


def over_sites(gains: Sequence[Gain]) -> Gain:
    """Average the sites' gains by their rows. Their test rows are independent.

    R² is also weighted by variance, so that every row's squared error counts the same.
    """
    weights = np.array([gain.rows * gain.variance for gain in gains])
    shares, rows = weights / weights.sum(), sum(gain.rows for gain in gains)
    variances = np.square(shares * [gain.error for gain in gains])
    spread = float((variances**2 / [gain.freedom for gain in gains]).sum())  # Satterthwaite's
    return Gain(
        rows=rows,
        variance=max(weights.sum() / rows, 1e-12),
        shared=shares @ [gain.shared for gain in gains],
        alone=shares @ [gain.alone for gain in gains],
        error=math.sqrt(variances.sum()),
        freedom=max(round(variances.sum() ** 2 / spread), 1) if spread else 1,
    )


def metric_samples(spec: ObjectiveSpec, outputs: Floats, labels: Floats) -> list[Floats]:
    """Return independent samples whose means are each the metric.

    For AUC, these are how each row ranks against the other class (DeLong et al., 1988).
    """
    if spec.kind == "survival":
        samples = concordance_samples(risks_of(outputs), labels)
        return [] if samples is None else [samples]
    if spec.kind == "multiclass":
        return [(outputs.argmax(1) == labels).astype(float)]
    if spec.kind == "regression":
        return (
            [1 - np.square(labels - outputs[:, 0]) / labels.var()] if labels.var() > 1e-12 else []
        )
    positives, negatives = outputs[labels == 1, 0], outputs[labels == 0, 0]
    return [_share_below(positives, negatives), 1 - _share_below(negatives, positives)]


def _share_below(values: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    twice = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    shares: Floats = twice / (2 * max(len(others), 1))
    return shares


def _t(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))
