"""The columns that were read from a file. Code that only uses them needs no reader's library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.spelling import places_among
from fedpareto.objectives.arrays import Index

from .reading import Reading
from .threads import for_each

ABSENT, UNKNOWN = -1, -2
FEW_CATEGORIES = 20
Reason = Literal[
    "an identifier",
    "people's names",
    "contact details",
    "dates",
    "free text",
    "numbers with units",
    "places",
    "hidden cells",
]
"""What a column holds, if it is nothing to learn from."""


@dataclass(frozen=True)
class Words:
    """Each row's position in `spellings`, or ABSENT."""

    codes: Index
    spellings: list[str]

    def recoded(self, classes: Sequence[str]) -> Index:
        """Return each row's position in `classes`, or ABSENT, or UNKNOWN."""
        lookup = [UNKNOWN if at is None else at for at in places_among(self.spellings, classes)]
        return np.array([*lookup, ABSENT])[self.codes]

    def select(self, rows: Index | slice) -> "Words":
        return Words(self.codes[rows], self.spellings)

    def compact(self) -> "Words":
        """Drop the spellings that no row has, as in one site's rows of a larger file."""
        known = self.codes[self.codes >= 0]
        if len(known) < len(self.spellings):
            held = np.unique(known)
        else:
            held = np.flatnonzero(np.bincount(known))  # quicker for many rows
        if len(held) == len(self.spellings):
            return self
        codes = np.where(self.codes >= 0, held.searchsorted(self.codes), ABSENT)
        return Words(codes, [self.spellings[code] for code in held])


@dataclass(frozen=True)
class Table:
    """The columns that were read from a file.

    `warnings` quote no value. `notes` say how the
    file was read. `absent` has the optional features that it lacks. `reasons` says which columns
    of numbers are nothing to learn from, and `identifiers` has the columns that name people,
    whether or not the experiment uses them. `subgroups` has the columns by which results are
    grouped. They stand apart, so that they move no row in the split.
    """

    origin: str
    lines: Index
    numbers: dict[str, NDArray[np.float64]]
    words: dict[str, Words]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    reading: Reading = field(default_factory=Reading)
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    identifiers: dict[str, Words] = field(default_factory=dict)
    subgroups: "Table | None" = None

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.numbers or column in self.words

    def known(self, column: str) -> NDArray[np.bool_]:
        """Flag the rows that have a value; a column that the table lacks has none."""
        if column in self.numbers:
            return ~np.isnan(self.numbers[column])
        if column in self.words:
            return self.words[column].codes >= 0
        return np.zeros(len(self), bool)

    def select(self, rows: Index | slice) -> "Table":
        lines = self.lines[rows]
        return replace(
            self,
            lines=lines,
            numbers=for_each(self.numbers, lambda name: self.numbers[name][rows], len(lines)),
            words={name: own.select(rows) for name, own in self.words.items()},
            identifiers={name: own.select(rows) for name, own in self.identifiers.items()},
            subgroups=None if self.subgroups is None else self.subgroups.select(rows),
        )

    def sort_by(self, column: str) -> None:
        """Bring the rows of each category together, in place and in their order."""
        order = self.words[column].codes.argsort(kind="stable")
        arrays = {id(values): values for values in self._arrays()}  # two labels may name one column
        for_each(arrays, lambda key: np.copyto(arrays[key], arrays[key][order]), len(order))

    def _arrays(self) -> list[NDArray[Any]]:
        codes = [own.codes for own in (*self.words.values(), *self.identifiers.values())]
        of_subgroups = [] if self.subgroups is None else self.subgroups._arrays()
        return [self.lines, *self.numbers.values(), *codes, *of_subgroups]
