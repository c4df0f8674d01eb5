"""Numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedpareto.core.errors import DataError

from .sheets import Sheet

MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null"])
LARGEST = 1e30

_AS_NAN = {spelling: "nan" for word in MISSING for spelling in (word, word.upper())}
_FLOATS = TypeAdapter(list[float])  # three times as fast as `float`
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def parse_number(cell: str) -> float | None:
    """Return a cell's number, NaN if it is missing, or None if it holds something else."""
    text = cell.strip().casefold()
    if text in MISSING:
        return math.nan
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if abs(value) <= LARGEST and "_" not in text else None


class NumberReader:
    """Reads one file's numbers, and gathers the evidence for its decimal mark.

    `1,234` may be a decimal or a thousand. It is a decimal only if the same file has a number
    such as `2,5` that can be nothing else, or if `decimal` says so.
    """

    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        self._origin = sheet.origin
        self._assumed = decimal or (None if sheet.delimiter == ";" else ".")
        self._first: dict[str, str] = {}
        self._proven: set[str] = set()

    def read(self, column: str, lines: Sequence[int], cells: Sequence[str]) -> NDArray[np.float64]:
        text = "\0".join(cells)
        for mark in ".,":
            if mark not in self._proven and mark in text:
                self._weigh(mark, column, lines, cells)
        plain = text.replace(",", ".").split("\0") if "," in text else cells
        try:
            values = np.array(_FLOATS.validate_python(list(map(_AS_NAN.get, plain, plain))), float)
            if "_" not in text and not (abs(values) > LARGEST).any():
                return values
        except ValueError:
            pass
        return np.array([self._one(column, *pair) for pair in zip(lines, cells, strict=True)])

    def settle(self) -> None:
        """Raise unless the whole file has one decimal mark, beyond doubt."""
        if len(self._first) == 2:
            doubtful = [mark for mark in self._first if mark not in self._proven]
            raise DataError(
                f"{self._first[(doubtful or list(self._first))[-1]]} is ambiguous, since this file "
                "has numbers with a point and numbers with a comma. Use one decimal mark, and no "
                "thousands separator."
            )
        for mark, place in self._first.items():
            if mark not in self._proven and mark != self._assumed:
                raise DataError(
                    f"{place} is ambiguous: it may be a decimal or a thousand. Remove thousands "
                    f'separators or, if it is a decimal, set data.decimal = "{mark}".'
                )

    def _weigh(self, mark: str, column: str, lines: Sequence[int], cells: Sequence[str]) -> None:
        for line, cell in zip(lines, cells, strict=True):
            if mark in cell:
                self._first.setdefault(mark, self._place(column, line, cell))
                if not _GROUPED.fullmatch(cell.strip()):
                    self._proven.add(mark)
                    return

    def _one(self, column: str, line: int, cell: str) -> float:
        if (value := parse_number(cell)) is None:
            raise DataError(
                f"{self._place(column, line, cell)} is not a plain number. Correct it, leave it "
                "blank if it is missing, or list the column in data.categorical if it holds words."
            )
        return value

    def _place(self, column: str, line: int, cell: str) -> str:
        return f"{self._origin}, line {line}, column {column!r}: {cell!r:.60}"
