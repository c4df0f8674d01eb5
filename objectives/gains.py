"""How much better one model is than another on the same test rows, with a 95% interval."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from fedpareto.core.protocol.scores import Gain
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats, Index
from .kinds import LabelKind, label_kind_named, label_kind_of
from .registry import LABEL_KINDS

HEADLINE = {name: label_kind_named(name).headline for name in LABEL_KINDS}
"""The metric by which each kind of label is judged."""
ENOUGH_OF_A_CLASS = 10
"""A finding needs so many people in each class."""
FOLD_INFLATION = math.sqrt(2)
"""Each fold's models train on the other folds' test rows, so the folds' errors go together.

An error that took them for independent would be too small, by up to about this factor.
"""


class Paired(NamedTuple):
    """Two models' outputs on the same unseen rows. `people` numbers each row's person."""

    shared: Floats
    alone: Floats
    labels: Floats
    people: Index


def figures_of(spec: ObjectiveSpec, gain: Gain) -> dict[str, Any]:
    """Return one site's gain as a summary holds it."""
    return _figures(spec, gain, scarce=gain.freedom + 1)


def figures_over_sites(spec: ObjectiveSpec, gains: Mapping[str, Gain]) -> dict[str, Any]:
    """Return a label's gains as a summary holds them. Each site's has its `share` of the mean."""
    weights = _weights(spec, list(gains.values()))
    counted = list(itertools.compress(gains.values(), weights))
    overall = over_sites(counted, weights[weights > 0])
    shares = (weights / weights.sum()).tolist()
    return {
        "metric": HEADLINE[spec.kind],
        "overall": _figures(spec, overall, scarce=sum(gain.freedom + 1 for gain in counted)),
        "sites": {
            site: figures_of(spec, gain) | {"share": share}
            for (site, gain), share in zip(gains.items(), shares, strict=True)
        },
    }


def _weights(spec: ObjectiveSpec, gains: Sequence[Gain]) -> Floats:
    """Weigh the sites by their rows.

    R² is also weighted by variance, so that every row's squared error counts the same. A ranking
    must not rest on a site's few rows of one class. So such sites are left out or, if they hold
    most of that class, every site counts by its rows of it.
    """
    weights = np.array([gain.rows * gain.variance for gain in gains])
    scarce = np.array([gain.freedom + 1 for gain in gains])
    if label_kind_of(spec).ranks_rows:
        is_ample = scarce >= ENOUGH_OF_A_CLASS
        weights = weights * is_ample if 2 * scarce[is_ample].sum() >= scarce.sum() else scarce
    return weights.astype(float)


def _figures(spec: ObjectiveSpec, gain: Gain, *, scarce: int) -> dict[str, Any]:
    """Add the 95% interval. `scarce` counts the people in the rarest class.

    A gain that comes from more rows falls as 1 / rows, and one from a better kind of model stays.
    The interval for the final models, which have more rows than a fold's, allows for either.
    """
    difference = gain.shared - gain.alone
    low, high = sorted([difference, difference * gain.trained_share])
    reach = _t(gain.freedom) * gain.error
    most = math.inf if label_kind_of(spec).headline == "r2" else 1.0
    return {
        **gain.model_dump(include={"rows", "variance", "shared", "alone"}),
        "scarce": scarce,
        "gain": difference,
        "low": max(low - reach, -most),
        "high": min(high + reach, most),
    }


def gain_of(spec: ObjectiveSpec, folds: Sequence[Paired]) -> Gain | None:
    """Compare two models row by row, on the test rows or on each fold's.

    None means that the rows are too few to tell. One person's rows are not independent, so they
    are summed. Rows are ranked only within their fold, since each fold's models have their own
    level, which leans away from that fold's labels.
    """
    kind = label_kind_of(spec)
    inflation = FOLD_INFLATION if len(folds) > 1 else 1.0
    parts = folds if kind.ranks_rows or not folds else [_joined(folds)]
    sampled = [own for own in (_samples(kind, part) for part in parts) if own]
    if not sampled:
        return None
    _, _, labels, people = _joined([own.rows for own in sampled])
    first, second, owners = (
        [np.concatenate(group) for group in zip(*by_part, strict=True)]
        for by_part in zip(*(own[1:] for own in sampled), strict=True)
    )
    counts = [len(np.unique(part)) for part in owners]
    scarce = [len(np.unique(people[rows])) for rows in kind.scarce_groups(labels)]
    freedom = min(counts + scarce) - 1
    if freedom < 1:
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
        error=error * inflation,
        freedom=freedom,
        variance=variance,
        trained_share=1 - 1 / len(folds) if len(folds) > 1 else 1.0,
    )


class _Samples(NamedTuple):
    """Each model's `headline_samples` of some rows, and the person of each sample."""

    rows: Paired
    shared: list[Floats]
    alone: list[Floats]
    owners: list[Index]


def _samples(kind: LabelKind, rows: Paired) -> _Samples | None:
    owners = [rows.people[group] for group in kind.sample_groups(rows.labels)]
    if not all(map(len, owners)):
        return None
    shared = kind.headline_samples(rows.shared, rows.labels)
    alone = kind.headline_samples(rows.alone, rows.labels)
    return _Samples(rows, shared, alone, owners) if shared else None


def _joined(parts: Sequence[Paired]) -> Paired:
    return Paired(*map(np.concatenate, zip(*parts, strict=True)))


def over_sites(gains: Sequence[Gain], weights: Floats) -> Gain:
    """Return the weighted mean of the sites' gains. Their test rows are independent."""
    shares = weights / weights.sum()
    rows = sum(gain.rows for gain in gains)
    variances = np.square(shares * [gain.error for gain in gains])
    spread = float((variances**2 / [gain.freedom for gain in gains]).sum())  # Satterthwaite's
    return Gain(
        rows=rows,
        variance=max(sum(gain.rows * gain.variance for gain in gains) / rows, 1e-12),
        shared=shares @ [gain.shared for gain in gains],
        alone=shares @ [gain.alone for gain in gains],
        error=math.sqrt(variances.sum()),
        freedom=max(round(variances.sum() ** 2 / spread), 1) if spread else 1,
        trained_share=min(gain.trained_share for gain in gains),
    )


def _t(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))
