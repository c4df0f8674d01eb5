"""Whether a file's numbers are in the units that a model was trained with.

Other patients move a column within the range of training. Another unit multiplies it.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.core.settings.sections import Data
from fedpareto.objectives.arrays import Floats, midpoints

from .ramps import QUANTILES
from .table import Table

FEWEST_VALUES = 5
"""Fewer distinct values may be a few unusual patients, and so get only a warning."""
LEAST_FACTOR, SURE_FACTOR = 1.8, 8.0
"""By how much the median must differ: outside the range of training, and in its outer parts."""
RESOLUTION = 0.06
"""The agreed quantiles of a skewed column may be off by so many standard deviations."""
_SHARES = QUANTILES[[0, 1, 3, 5, 6]]


class Usual(NamedTuple):
    """A column's values in training: from nearly the lowest, by sixths, to nearly the highest."""

    lowest: float
    low: float
    median: float
    high: float
    highest: float
    resolution: float = 0.0


class OtherUnit(NamedTuple):
    column: str
    here: Floats
    usual: Usual

    @property
    def is_sure(self) -> bool:
        return len(np.unique(self.here)) >= FEWEST_VALUES

    def __str__(self) -> str:
        low, high = np.quantile(self.here, _SHARES[[1, 3]], method="nearest")
        return (
            f"column {self.column!r} seems to be in another unit: most values lie from {low:.3g} "
            f"to {high:.3g}, and in training from {self.usual.low:.3g} to {self.usual.high:.3g}"
        )


def features_in_other_units(
    table: Table, features: list[Feature], data: Data
) -> Iterator[OtherUnit]:
    for feature in features:
        is_unscaled = bool(feature.shares) and not feature.quantiles
        if feature.categories is None and feature.used and not is_unscaled:
            here = table.numbers[feature.name][table.known(feature.name)]
            usual = _declared(data, feature.name) or _of_feature(feature, here, data)
            if _is_converted(here, usual, rough=feature.rough):
                yield OtherUnit(feature.name, here, usual)


def label_in_other_units(
    table: Table, column: str, spec: ObjectiveSpec, data: Data
) -> Iterator[OtherUnit]:
    """Only a label that was scaled has a usual size."""
    here = table.numbers[column][table.known(column)]
    usual = _declared(data, column) or _of_moments(spec.mean, spec.scale, here)
    if (spec.mean, spec.scale) != (0, 1) and _is_converted(here, usual, rough=spec.rough):
        yield OtherUnit(column, here, usual)


def _is_converted(here: Floats, usual: Usual, *, rough: bool) -> bool:
    """A `rough` scale may cover only a part of training, so its ends prove nothing."""
    if not len(here) or np.isin(here, (0, 1)).mean() > 0.5:
        return False
    low, median, high = np.quantile(here, _SHARES[1:4]).tolist()
    is_wider = high - low > SURE_FACTOR * (usual.high - usual.low + usual.resolution)
    passes_both_ends = min(usual.lowest - low, high - usual.highest) > usual.resolution
    if is_wider and passes_both_ends and not rough:
        return True
    if median * usual.median <= 0 or abs(median - usual.median) <= usual.resolution:
        return False
    factor = max(median / usual.median, usual.median / median)
    if rough:
        return bool(factor >= SURE_FACTOR and _lies_apart(low, high, usual))
    if high < usual.lowest or low > usual.highest:
        return bool(factor >= LEAST_FACTOR)
    return bool(factor >= SURE_FACTOR and (high < usual.low or low > usual.high))


def _lies_apart(low: float, high: float, usual: Usual) -> bool:
    """Whether a clear gap lies between the middles of a file and of training, on one side of 0."""
    ends = np.array([low, high, usual.low, usual.high])
    if (ends < 0).any() and (ends > 0).any():
        return False
    here, there = abs(ends[:2]), abs(ends[2:])
    return bool(here.min() > LEAST_FACTOR * there.max() or there.min() > LEAST_FACTOR * here.max())


def _declared(data: Data, column: str) -> Usual | None:
    """A range says nothing of where in it the values lie."""
    ends = data.range_of(column)
    if not ends:
        return None
    low, high = ends
    return Usual(low, low, (low + high) / 2, high, high)


def _of_feature(feature: Feature, here: Floats, data: Data) -> Usual:
    if len(feature.quantiles) > 1:
        scaled = np.interp(_SHARES, midpoints(len(feature.quantiles)), feature.quantiles)
    elif len(feature.knots) == len(QUANTILES):
        scaled = np.interp(_SHARES, QUANTILES, feature.knots)
    else:
        spread = feature.scale if data.standardize else abs(feature.fill)
        return _of_moments(feature.fill, spread, here)
    return _usual(feature.offset + feature.scale * scaled, RESOLUTION * feature.scale)


def _of_moments(mean: float, spread: float, here: Floats) -> Usual:
    """Take a column that is never negative to be log-normal, and any other to be normal."""
    z = np.array([NormalDist().inv_cdf(share) for share in _SHARES])
    if mean <= 0 or (here < 0).any():
        return _usual(mean + spread * z, spread / 2)
    variance = math.log1p(min(spread / mean, 1e100) ** 2)
    return _usual(mean * np.exp(math.sqrt(variance) * z - variance / 2), spread / 4)


def _usual(quantiles: Floats, resolution: float) -> Usual:
    return Usual._make([*quantiles.tolist(), resolution])
