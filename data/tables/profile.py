"""What may be said of a column. `describe` and the opening of a run tell no more than this.

Nothing is said of a column that names people. Of any other, a category or a mean is told only if
enough people share it, counted by every identifier that repeats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.schema import MOST_CATEGORIES, Moments, is_shareable
from fedpareto.core.spelling import rank
from fedpareto.objectives.arrays import Flags, Index
from fedpareto.objectives.averages import rows_to_average

from .table import FEW_CATEGORIES, Reason, Words

GLANCE = 100
"""This many rows for each person that is needed usually show that there are enough."""
_PERSONAL = ("people's names", "contact details")
"""A label is there to be told, so only these reasons withhold it."""


@dataclass(frozen=True)
class Cover:
    """Tells whether some rows belong to at least `least` people.

    Each of the `identifiers` numbers every row's person, and is negative where it names nobody.
    Without any, each row is a person.
    """

    least: int
    identifiers: Sequence[Index] = ()

    def __call__(self, rows: Index) -> bool:
        if len(rows) < self.least:
            return False
        return all(self._has_enough(people, rows) for people in self.identifiers)

    def flagged(self, flags: Flags, among: Index) -> bool:
        """Ask the same of those rows `among` some that are flagged."""
        if not self.identifiers:
            return int(np.count_nonzero(flags)) >= self.least
        return self(among[flags])

    def _has_enough(self, people: Index, rows: Index) -> bool:
        for some in (rows[: GLANCE * self.least], rows):
            if np.count_nonzero(np.unique(people[some]) >= 0) >= self.least:
                return True
        return False


@dataclass(frozen=True)
class ColumnProfile:
    """All that may be said of some rows of one column.

    Args:
        is_covered: Whether enough people have a value. If not, nothing else is said.
        categories: The values that enough people share.
        moments: The count, mean and spread of the numbers, unless a few of them would show.
    """

    is_covered: bool
    categories: list[str] = field(default_factory=list)
    moments: Moments | None = None

    @classmethod
    def of(
        cls,
        rows: Index,
        cover: Cover,
        *,
        numbers: NDArray[np.float64] | None = None,
        words: Words | None = None,
        reason: Reason | None = None,
        is_label: bool = False,
    ) -> Self:
        """Profile the `rows` that have a value, of a column read as `numbers`, `words` or both.

        `reason` is what `reason_to_leave_out` makes of the column.
        """
        if not cover(rows):
            return cls(is_covered=False)
        if is_withheld(reason, words, is_label=is_label):
            return cls(is_covered=True)
        return cls(
            is_covered=True,
            categories=[] if words is None else _common_categories(words, rows, cover),
            moments=None if numbers is None else _moments(numbers, rows, cover),
        )


def is_withheld(reason: Reason | None, words: Words | None, *, is_label: bool) -> bool:
    """Whether a column may name people: by its `reason`, or by how many values it has."""
    if reason and (reason in _PERSONAL or not is_label):
        return True
    if words is None:
        return False
    distinct = np.count_nonzero(np.bincount(words.codes[words.codes >= 0]))
    if is_label:
        return bool(distinct > MOST_CATEGORIES)
    return bool(distinct > min(MOST_CATEGORIES, max(FEW_CATEGORIES, math.sqrt(len(words.codes)))))


def _common_categories(words: Words, rows: Index, cover: Cover) -> list[str]:
    codes = words.codes[rows]
    frequent = np.flatnonzero(np.bincount(codes) >= max(cover.least, 1))
    if cover.identifiers:
        frequent = frequent[[cover(rows[codes == code]) for code in frequent]]
    return sorted(filter(is_shareable, (words.spellings[code] for code in frequent)), key=rank)


def _moments(numbers: NDArray[np.float64], rows: Index, cover: Cover) -> Moments | None:
    values = numbers[rows]
    averaged = rows_to_average(values, cover.least, lambda flags: cover.flagged(flags, rows))
    if averaged is None:
        return None
    if not averaged.all():
        values = values[averaged]
    mean = values.mean()
    values -= mean  # in place, as a column may be long
    values *= values
    return Moments(count=len(rows), mean=mean, squares=values.mean() * len(rows))
