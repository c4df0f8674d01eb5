"""The metrics in the replies of a user's own ClientApp."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict

LOSS_KEYS = ("loss", "train_loss", "train-loss")


def metrics_in(content: RecordDict) -> dict[str, Any]:
    return {key: v for record in content.metric_records.values() for key, v in record.items()}


def examples_in(content: RecordDict, key: str) -> float:
    """Return how many examples a reply stands for, or raise ValueError."""
    count = metrics_in(content).get(key)
    if not isinstance(count, int | float) or not 0 <= count < math.inf:
        raise ValueError(f"its metrics need {key}, as a number that is at least 0")
    return float(count)


def loss_in(content: RecordDict) -> float | None:
    metrics = metrics_in(content)
    losses = (metrics.get(key) for key in LOSS_KEYS)
    return next((float(loss) for loss in losses if isinstance(loss, int | float)), None)


def mean_metrics(contents: list[RecordDict], weighted_by_key: str) -> MetricRecord:
    """Average each metric over the replies that give it a finite value, by their examples.

    Flower's own function needs the same metrics from every node, which nodes that hold different
    objectives do not have. Of lists with unlike lengths, those with the commonest length count.
    """
    found: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for metrics in map(metrics_in, contents):
        weight = metrics.pop(weighted_by_key)
        for key, value in metrics.items():
            if np.isfinite(values := np.asarray(value, float)).all():
                found[key][values.shape].append((values, weight))
    means = MetricRecord()
    for key, by_shape in found.items():
        rows, weights = zip(*max(by_shape.values(), key=len), strict=True)
        means[key] = np.average(rows, 0, weights).tolist()
    return means
