"""From columns to a model's inputs and labels. Training and `predict` both come here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.ramps import CUT, ramps
from fedpareto.core.task import Feature, ObjectiveSpec

from ..rows import Index
from .columns import UNKNOWN, Table


def encode_features(
    table: Table, features: Sequence[Feature]
) -> tuple[NDArray[np.float32], dict[str, Index]]:
    """Return the inputs, and the rows of each column that have a category which is not known.

    A missing number becomes the federation's mean. A missing or unknown category sets no input.
    """
    x = np.zeros((sum(feature.width for feature in features), len(table)), np.float32)
    unknown, at = {}, 0
    for feature in features:
        if feature.categories is None:
            values = np.nan_to_num(table.numbers[feature.name], nan=feature.fill)
            z = (values - feature.offset) / feature.scale * feature.used
            x[at] = z.clip(-CUT, CUT) if feature.cut else z
            x[at + 1 : at + 1 + feature.flag] = ~table.known(feature.name)
            x[at + 1 + feature.flag : at + feature.width] = ramps(z, feature.knots)
        else:
            codes = table.words[feature.name].recoded(feature.categories)
            rows = np.flatnonzero(codes >= 0)
            x[at + codes[rows], rows] = 1
            if len(strange := np.flatnonzero(codes == UNKNOWN)):
                unknown[feature.name] = strange
        at += feature.width
    return np.ascontiguousarray(x.T), unknown


def encode_labels(table: Table, column: str, spec: ObjectiveSpec) -> NDArray[np.float64]:
    """Return one label per row: NaN where it is missing, or of a class that is not known."""
    if column not in table:
        return np.full(len(table), np.nan)
    if spec.kind == "regression":
        return (table.numbers[column] - spec.mean) / spec.scale
    codes = table.words[column].recoded(spec.classes)
    return np.where(codes >= 0, codes, np.nan)
