"""Which values of a column a site may average, so that no few rows can be worked out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Flags

Cover = Callable[[Flags], bool]
"""Tells whether the flagged rows belong to enough people."""

GLANCE, MANY_VALUES = 2000, 200
"""So many distinct values among the first rows hide any single one, and spare a sort."""


def rows_to_average(values: NDArray[Any], least: int, cover: Cover | None = None) -> Flags | None:
    """Flag the values whose mean and spread may be told, or return None if none may.

    Beside one common value, or a few, some rare ones could be worked out from those two figures.
    """
    cover = cover or partial(_enough_rows, least=least)
    filled: Flags = ~np.isnan(values)
    distinct, counts = np.unique(values[:GLANCE][filled[:GLANCE]], return_counts=True)
    if len(distinct) > MANY_VALUES:
        unusual = np.zeros(len(values), bool)
        unusual[:GLANCE] = filled[:GLANCE] & (values[:GLANCE] != distinct[counts.argmax()])
        if cover(unusual):
            return filled
    distinct, counts = np.unique(values[filled], return_counts=True)
    if not cover(filled):
        return None
    if len(distinct) > 1 and not cover(filled & (values != distinct[counts.argmax()])):
        return None
    if (counts >= least).all() or (counts < least).all():
        return filled
    common = np.isin(values, distinct[counts >= least])
    return filled if cover(filled & ~common) else common


def few_rows_show(values: NDArray[Any], least: int) -> bool:
    """Whether figures of all these values, such as a mean squared error, give some few away.

    A rare value hides among three or more common ones, unless it lies far outside them.
    """
    counted = rows_to_average(values, least)
    if counted is None:
        return True
    common, rare = values[counted], values[~counted & ~np.isnan(values)]
    if not len(rare):
        return False
    middle, span = (common.max() + common.min()) / 2, np.ptp(common)
    return len(np.unique(common)) < 3 or bool((abs(rare - middle) > 1.5 * span).any())


def _enough_rows(rows: Flags, least: int) -> bool:
    return int(np.count_nonzero(rows)) >= least
