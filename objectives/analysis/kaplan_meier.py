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


def ending_counts(ends: Floats, times: Floats, events: Floats, groups: Index, count: int) -> Floats:
    """Count the rows by group, by period and by whether they end in an event.

    One more period holds the rows that outlast the others.
    """
    known = ~np.isnan(times + events)
    periods = ends.searchsorted(times[known])
    places = (groups[known] * (len(ends) + 1) + periods) * 2 + events[known].astype(np.int64)
    counts = np.bincount(places, minlength=count * (len(ends) + 1) * 2)
    return counts.reshape(count, len(ends) + 1, 2).astype(float)


def curve_of(ends: Floats, counts: Floats, least: int) -> Iterator[dict[str, Any]]:
    """Yield a point after each `least` more events, with Greenwood's log-log interval."""
    survival, variance, unshown = 1.0, 0.0, 0.0
    left = round(counts.sum())
    for end, (censored, events) in zip(ends.tolist(), counts.round().tolist(), strict=False):
        at_risk, left = left, left - round(censored + events)
        if left < least:
            return
        survival *= 1 - events / at_risk
        variance += events / (at_risk * (at_risk - events))
        unshown += events
        if unshown >= least:
            unshown = 0
            stretch = math.exp(-Z * math.sqrt(variance) / math.log(survival))
            low, high = survival**stretch, survival ** (1 / stretch)
            yield {"time": end, "at_risk": left, "survival": survival, "low": low, "high": high}
