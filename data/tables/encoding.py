"""From columns to a model's inputs. Training and `predict` both come here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.schema import Feature
from fedpareto.data.rows import Index

from .ramps import CUT, ramps
from .table import UNKNOWN, Table

FAR = 10
"""In standard deviations."""
HIDDEN_TAIL = 4
"""A private opening sees no rare large values, so its spread may be so many times too small."""


def encode_features(table: Table, features: Sequence[Feature]) -> NDArray[np.float32]:
    """Return the model's inputs.

    A missing number becomes the federation's mean. A missing or unknown category sets no input.
    """
    x = np.zeros((sum(feature.width for feature in features), len(table)), np.float32)
    at = 0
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
        at += feature.width
    return np.ascontiguousarray(x.T)


def unknown_categories(table: Table, features: Sequence[Feature]) -> dict[str, Index]:
    """Return the rows of each column that have a category which is not known."""
    found = {
        feature.name: np.flatnonzero(
            table.words[feature.name].recoded(feature.categories) == UNKNOWN
        )
        for feature in features
        if feature.categories is not None
    }
    return {name: rows for name, rows in found.items() if len(rows)}


def far_values(table: Table, features: Sequence[Feature]) -> dict[str, Index]:
    """Return the rows of each column that have a number far from all that training saw."""
    found = {}
    for feature in features:
        is_unscaled = bool(feature.shares) and not feature.quantiles
        if feature.categories is None and feature.used and not is_unscaled:
            values, scaled = table.numbers[feature.name], (feature.offset, feature.scale) != (0, 1)
            spread = feature.scale if scaled else FAR * max(abs(feature.fill), 1)
            if feature.shares:
                spread *= HIDDEN_TAIL
            far = (abs(values - feature.fill) > FAR * spread) & (values != 0) & (values != 1)
            if far.any():  # a rare flag lies many spreads from its mean, and is no surprise
                found[feature.name] = np.flatnonzero(far)
    return found
