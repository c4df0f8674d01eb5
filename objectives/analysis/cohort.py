"""The cohort table's variables, and what a site sums for them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedpareto.objectives.arrays import Floats, Index

BINS, BIN_RANGE = 128, 3.0
"""A number is binned by asinh(z) within this range, which reaches ten standard deviations."""
ROWS, PEOPLE, TOTAL, SQUARES = range(4)
"""The exact sums of each cell. A person's rows count as one in all, toward PEOPLE."""
NOISY_CUT = 3.0
BLANK = "blank"


class Variable(NamedTuple):
    """A column with `levels`, or else one of numbers that lie about `centre`, by about `scale`.

    Its values are the places among the levels, or the numbers. A blank is NaN.
    """

    name: str
    levels: Sequence[str] | None = None
    centre: float = 0.0
    scale: float = 1.0
    only_in_all: bool = False

    @property
    def cells(self) -> int:
        """Count the levels or the bins, and the last cell, which is for blanks."""
        return 1 + (BINS if self.levels is None else len(self.levels))

    @property
    def noisy_cells(self) -> int:
        return 3 if self.levels is None else self.cells


def exact_sums(
    variables: Sequence[Variable],
    values: Sequence[Floats],
    groups: Index,
    count: int,
    people: Index,
) -> Floats:
    """Return sums of shape (groups, all variables' cells, 4). There are `count` groups."""
    parts = []
    for variable, own in zip(variables, values, strict=True):
        z = np.nan_to_num((own - variable.centre) / variable.scale)
        bins = ((np.arcsinh(z) / BIN_RANGE + 1) / 2 * BINS).clip(0, BINS - 1)
        cells = np.where(
            np.isnan(own), variable.cells - 1, bins if variable.levels is None else own
        )
        places = groups * variable.cells + cells.astype(np.int64)
        weights = (np.ones(len(z)), person_shares(people), z, z**2)
        sums = [np.bincount(places, weight, count * variable.cells) for weight in weights]
        parts.append(np.stack(sums, -1).reshape(count, variable.cells, 4))
    return np.concatenate(parts, 1)


def sums_for_noise(
    variables: Sequence[Variable],
    values: Sequence[Floats],
    groups: Index,
    count: int,
    people: Index,
) -> Floats:
    """Return sums of shape (groups, all variables' noisy cells), in which each person counts once.

    A number has three: that it is known, its cut z-score and its square. Each fills -1 to 1.
    """
    shares = person_shares(people)
    columns = []
    for variable, own in zip(variables, values, strict=True):
        if variable.levels is None:
            z = (np.nan_to_num((own - variable.centre) / variable.scale) / NOISY_CUT).clip(-1, 1)
            columns += [~np.isnan(own), z, (2 * z**2 - 1) * ~np.isnan(own)]
        else:
            columns += [*(own == place for place in range(len(variable.levels))), np.isnan(own)]
    return np.stack([np.bincount(groups, shares * column, count) for column in columns], 1)


def noisy_sensitivity(variables: Sequence[Variable]) -> float:
    return math.sqrt(sum(3 if variable.levels is None else 1 for variable in variables))


def person_shares(people: Index) -> Floats:
    _, person, rows = np.unique(people, return_inverse=True, return_counts=True)
    shares: Floats = 1 / rows[person]
    return shares
