"""Permutation importance: how much a metric falls when one raw column is shuffled."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.seeds import generator
from fedpareto.core.task import ObjectiveSpec
from fedpareto.data.rows import Index
from fedpareto.objectives.gains import metric_samples
from fedpareto.objectives.offsets import Floats
from fedpareto.predicting.tables import Predictor, column_of

MOST_ROWS, MOST_SHUFFLES = 5000, 10
"""A label is judged on a sample of so many rows. A smaller file is shuffled more often."""
LEAST_EVENTS = 200


def importances(
    predictor: Predictor, x: Tensor, labels: Mapping[str, Floats]
) -> dict[str, dict[str, float]]:
    """Return each label's mean fall in its headline metric, by feature, the largest first."""
    rng, specs = generator("importance"), predictor.task.specs
    order = rng.permutation(len(x))
    samples = {name: _sample(specs[name], values, order) for name, values in labels.items()}
    rows = np.unique(np.concatenate(list(samples.values())))
    places = {name: rows.searchsorted(sample) for name, sample in samples.items()}
    shuffles = int(np.clip(2 * MOST_ROWS // len(rows), 1, MOST_SHUFFLES))

    def figures(inputs: Tensor) -> Floats:
        outputs = predictor.outputs(inputs)
        parts = (
            metric_samples(
                specs[name], outputs[column_of(name)].double().numpy()[at], labels[name][rows[at]]
            )
            for name, at in places.items()
        )
        return np.array([part[0].mean() if part else 0.0 for part in parts])

    inputs, start, drops = x[rows], 0, {}
    whole = figures(inputs)
    donors = [torch.from_numpy(rng.permutation(len(x))[rows]) for _ in range(shuffles)]
    for feature in predictor.features:
        block, start = slice(start, start + feature.width), start + feature.width
        falls = []
        for donor in donors:  # a column's inputs move together, as if its cells had moved
            inputs[:, block] = x[donor, block]
            falls.append(whole - figures(inputs))
        inputs[:, block] = x[rows, block]
        drops[feature.name] = np.mean(falls, 0).tolist()
    return {
        name: dict(sorted(((f, drop[at]) for f, drop in drops.items()), key=lambda pair: -pair[1]))
        for at, name in enumerate(labels)
    }


def _sample(spec: ObjectiveSpec, labels: Floats, order: Index) -> Index:
    """AUC does not depend on the classes' shares, so a rare class keeps all its rows."""
    if spec.kind == "binary":
        return np.concatenate([order[labels[order] == side][: MOST_ROWS // 2] for side in (0, 1)])
    if spec.kind == "survival":  # a sample might hold none of a few events
        known = order[~np.isnan(labels[order])]
        return np.union1d(known[:MOST_ROWS], known[labels[known] > 0][:LEAST_EVENTS])
    sample: Index = order[~np.isnan(labels[order])][:MOST_ROWS]
    return sample
