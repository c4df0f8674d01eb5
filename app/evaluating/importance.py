"""Permutation importance: how much a metric falls when one raw column is shuffled."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.seeds import generator
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds.label import prediction_column
from fedpareto.predicting.tables import Predictor

MOST_ROWS, MOST_SHUFFLES = 5000, 10
"""A label is judged on a sample of so many rows. A smaller file is shuffled more often."""
FEW_FEATURES, FEWEST_ROWS = 50, 200
"""Each feature costs a pass over all features. So more of them share the work of these few."""


def importances(
    predictor: Predictor, x: Tensor, labels: Mapping[str, Floats]
) -> dict[str, dict[str, float]]:
    """Return each label's mean fall in its headline metric, by feature, the largest first."""
    rng = generator("importance")
    kinds = {name: predictor.kind_of(name) for name in labels}
    order = rng.permutation(len(x))
    budget = 2 * MOST_ROWS * FEW_FEATURES // max(len(predictor.features), FEW_FEATURES)
    if budget < FEWEST_ROWS:
        return {}
    most = min(budget, MOST_ROWS)
    samples = {name: kinds[name].pick_rows(values, order, most) for name, values in labels.items()}
    rows = np.unique(np.concatenate(list(samples.values())))
    places = {name: rows.searchsorted(sample) for name, sample in samples.items()}
    shuffles = int(np.clip(budget // len(rows), 1, MOST_SHUFFLES))

    def figures(inputs: Tensor) -> Floats:
        outputs = predictor.outputs(inputs)
        headlines = []
        for name, at in places.items():
            own = outputs[prediction_column(name)].double().numpy()[at]
            groups = kinds[name].headline_samples(own, labels[name][rows[at]])
            headlines.append(groups[0].mean() if groups else 0.0)
        return np.array(headlines)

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
