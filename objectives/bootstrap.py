"""A model's metrics on labelled rows, with seeded 95% bootstrap intervals."""

import math
from statistics import NormalDist

import numpy as np

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.seeds import generator

from .arrays import Floats, Index
from .kinds import label_kind_of
from .resampling import Resamples

Estimate = dict[str, float]
"""A metric's `value`, and the `low` and `high` ends of its interval."""


def estimates(
    spec: ObjectiveSpec, outputs: Floats, labels: Floats, people: Index
) -> dict[str, Estimate]:
    """Estimate each metric that these rows define. One person's rows are resampled together."""
    kind = label_kind_of(spec)
    resamples = Resamples(people, generator("bootstrap"))
    with np.errstate(divide="ignore", invalid="ignore"):
        resampled = kind.resampled_metrics(outputs, labels, resamples)
    intervals = {}
    for metric, values in resampled.items():
        value = float(values[0])
        if not math.isfinite(value):
            continue
        low, high = np.quantile(values[np.isfinite(values)], [0.025, 0.975]).tolist()
        trials = kind.trials(metric, outputs, labels, unvaried=low == high)
        ends = [low, value, high, *_wilson(value, trials)]
        intervals[metric] = {"value": value, "low": min(ends), "high": max(ends)}
    return intervals


def _wilson(share: float, trials: float) -> list[float]:
    """Wilson's interval. Three of three right would resample to a certain 1."""
    if not trials:
        return []
    pull = NormalDist().inv_cdf(0.975) ** 2 / trials
    reach = math.sqrt(pull * (share * (1 - share) + pull / 4))
    return [min(max((share + pull / 2 + end) / (1 + pull), 0), 1) for end in (-reach, reach)]
