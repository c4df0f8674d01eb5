"""Survival curves from counts by period. A row's time counts as the end of its period."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives.arrays import Floats, Index

FEWEST_PERIODS = 40
Z = 1.959963984540054


def periods_of(spec: ObjectiveSpec) -> Floats:
    """Return the periods' ends: round numbers up to twice the last interval's, and the `times`."""
    longest = 2 * spec.edges[-1]
    unit = 10.0 ** math.floor(math.log10(longest / FEWEST_PERIODS))
    length = max(
        step * unit for step in (1, 2, 5) if step * unit <= longest / FEWEST_PERIODS * 1.001
    )
    ends = [float(f"{length * at:.12g}") for at in range(1, math.ceil(longest / length) + 1)]
    return np.union1d(ends, spec.times)


def ending_counts(
    ends: Floats, times: Floats, events: Floats, groups: Index, count: int, shares: Floats
) -> Floats:
    """Count by group and by period: the rows that end there, the events, and the people of both.

    One more period holds the rows that outlast the others. Each row is a share of its person.
    """
    known = ~np.isnan(times + events)
    places = groups[known] * (len(ends) + 1) + ends.searchsorted(times[known])
    weights = (np.ones(len(times)), events, shares, shares * events)
    counts = [np.bincount(places, own[known], count * (len(ends) + 1)) for own in weights]
    return np.stack(counts, -1).reshape(count, len(ends) + 1, 4).astype(np.float64)


def curve_of(ends: Floats, counts: Floats, least: int) -> Iterator[dict[str, Any]]:
    """Yield a point after the events of each `least` people, with Greenwood's log-log interval."""
    survival, variance, unshown = 1.0, 0.0, 0.0
    left, people = round(counts[:, 0].sum()), counts[:, 2].sum()
    for end, (rows, events, gone, struck) in zip(ends.tolist(), counts.tolist(), strict=False):
        at_risk, left, people = left, left - round(rows), people - gone
        if people < least - 1e-6:
            return
        survival *= 1 - events / at_risk
        variance += events / (at_risk * (at_risk - events))
        unshown += struck
        if unshown > least - 1e-6:
            unshown = 0
            stretch = math.exp(-Z * math.sqrt(variance) / math.log(survival))
            low, high = survival**stretch, survival ** (1 / stretch)
            yield {"time": end, "at_risk": left, "survival": survival, "low": low, "high": high}
