"""How much better one model is than another on the same test rows, with a 95% interval."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from fedpareto.core.protocol.scores import Gain
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats, Index
from .kinds import label_kind_named, label_kind_of
from .registry import LABEL_KINDS

HEADLINE = {name: label_kind_named(name).headline for name in LABEL_KINDS}
"""The metric by which each kind of label is judged."""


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
    people: Index | None = None,
) -> Gain | None:
    """Compare two models' outputs, row by row. None means that the rows are too few to tell.

    `people` numbers each row's person. One person's rows are not independent, so they are summed.
    """
    kind = label_kind_of(spec)
    people = np.arange(len(labels)) if people is None else people
    owners = [people[rows] for rows in kind.sample_groups(labels)]
    counts = [len(np.unique(part)) for part in owners]
    scarce = [len(np.unique(people[rows])) for rows in kind.scarce_groups(labels)]
    freedom = min(counts + scarce) - 1
    first = kind.headline_samples(shared, labels)
    second = kind.headline_samples(alone, labels)
    if freedom < 1 or not first:
        return None
    differences = [a - b for a, b in zip(first, second, strict=True)]
    variance = 1.0
    if kind.headline == "r2":  # it divides by the labels' variance, which is uncertain too
        variance = float(labels.var())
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


def _t(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))
