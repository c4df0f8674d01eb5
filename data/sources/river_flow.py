"""The flow at eight gauges, 48 hours ahead (US National Weather Service; Spyromitros-Xioufis)."""

import io

import numpy as np

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.data.downloads import fetch
from fedpareto.data.rows import labelled_store

from .base import Access
from .pooled import Pool, pooled

URL = (
    "https://raw.githubusercontent.com/Zhendong-Wang/Probabilistic-Conformal-Prediction/"
    "54a31cbfe0c87182cbc4351f1d12a59a65452a40/data/rf1.arff"
)
GAUGES = 8


@pooled
def river_flow(_: Access) -> Pool:
    """Complete rows only. The last 30% are for testing, since a random split of a series leaks."""
    from scipy.io import arff

    content = fetch("river-flow", URL, "744a74485a48f744cb68fd7f8a5dd1b5")
    records, meta = arff.loadarff(io.StringIO(content.decode()))
    table = np.column_stack([records[name] for name in meta.names()])
    table = table[~np.isnan(table).any(1)]
    train_rows = int(0.7 * len(table))
    mean, scale = table[:train_rows].mean(0), table[:train_rows].std(0)
    table = (table - mean) / scale

    columns = {meta.names()[at].strip("'").partition("_")[0]: at for at in range(-GAUGES, 0)}
    objectives = [
        ObjectiveSpec(name=name, kind="regression", outputs=1, mean=mean[at], scale=scale[at])
        for name, at in columns.items()
    ]
    store = labelled_store(table[:, :-GAUGES], {name: table[:, at] for name, at in columns.items()})
    first = table[:, -GAUGES]
    deciles = np.quantile(first[:train_rows], np.arange(1, 10) / 10)
    return Pool(store, objectives, train_rows, np.digitize(first, deciles))
