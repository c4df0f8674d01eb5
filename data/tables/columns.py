"""A table's columns, as numbers or as categories."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.labels import identity, tidy

from ..rows import Index
from .numbers import MISSING, NumberReader
from .sheets import Sheet

CHUNK_ROWS = 256  # more rows would fall out of the cache before their columns are read
ABSENT, UNKNOWN = -1, -2


@dataclass(frozen=True)
class Words:
    """Each row's position in `spellings`, or ABSENT."""

    codes: Index
    spellings: list[str]

    def recoded(self, classes: Sequence[str]) -> Index:
        """Return each row's position in `classes`, or ABSENT, or UNKNOWN."""
        positions = {identity(name): at for at, name in enumerate(classes)}
        lookup = [positions.get(identity(name), UNKNOWN) for name in self.spellings]
        return np.array([*lookup, ABSENT])[self.codes]


@dataclass(frozen=True)
class Table:
    origin: str
    lines: Index
    numbers: dict[str, NDArray[np.float64]]
    words: dict[str, Words]
    doubts: tuple[str, ...] = ()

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

    def select(self, rows: Index) -> "Table":
        return Table(
            self.origin,
            self.lines[rows],
            {name: values[rows] for name, values in self.numbers.items()},
            {name: replace(words, codes=words.codes[rows]) for name, words in self.words.items()},
            self.doubts,
        )


class _Vocabulary(dict[str, int]):
    """Numbers the distinct values of a column as they come. The first spelling stands for all."""

    def __init__(self) -> None:
        self.spellings: list[str] = []
        self._codes = dict.fromkeys(MISSING, ABSENT)

    def __missing__(self, cell: str) -> int:
        key = identity(cell)
        if key not in self._codes:
            self._codes[key] = len(self.spellings)
            self.spellings.append(tidy(cell))
        self[cell] = self._codes[key]
        return self[cell]


def read_columns(
    sheet: Sheet, numeric: Sequence[str], categorical: Sequence[str], decimal: str | None
) -> Table:
    """Read the named columns, a chunk of rows at a time."""
    positions = {name: sheet.require(name) for name in (*numeric, *categorical)}
    reader = NumberReader(sheet, decimal)
    vocabularies = {name: _Vocabulary() for name in categorical}
    numbers = {name: array("d") for name in numeric}
    codes = {name: array("q") for name in categorical}
    all_lines = array("q")
    while chunk := list(itertools.islice(sheet.rows, CHUNK_ROWS)):
        lines, rows = zip(*chunk, strict=True)
        all_lines.extend(lines)
        cells = list(zip(*rows, strict=True))
        for name, values in numbers.items():
            values.frombytes(reader.read(name, lines, cells[positions[name]]).tobytes())
        for name, known in vocabularies.items():
            codes[name].extend(map(known.__getitem__, cells[positions[name]]))
    reader.settle()
    return Table(
        sheet.origin,
        np.asarray(all_lines),
        {name: np.asarray(values) for name, values in numbers.items()},
        {
            name: Words(np.asarray(codes[name]), known.spellings)
            for name, known in vocabularies.items()
        },
    )
