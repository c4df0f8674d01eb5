"""The columns of a large CSV that pyarrow can convert while it reads, so that no text is kept."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .cells import Reading, Sheet
from .missing import MISSING
from .numbers import is_moderate, parse_number
from .threads import for_each


class Decimals(NamedTuple):
    """Columns whose first rows show them to hold plain numbers with `mark`, and `blanks`."""

    columns: Sequence[int] = ()
    mark: str = "."
    blanks: Sequence[str] = ("",)

    def kept_all_of(self, sheet: Sheet) -> bool:
        """Whether the converted columns tell all that their text would have.

        A row with "NA" is neither empty nor a footer, but would pass for one once that is a null.
        """
        if len(self.blanks) > 1 and len(sheet.blank_rows(range(1, len(sheet.header)))):
            return False
        found = for_each(self.columns, lambda at: is_moderate(sheet.columns[at]), len(sheet.lines))
        return all(found.values())


def find_decimals(
    rows: Sequence[list[str]], numeric: Collection[int], reading: Reading
) -> Decimals:
    """Choose among the numeric columns, by the first rows. The first column may hold a footer."""
    cells = {at: {row[at] for row in rows if at < len(row)} for at in numeric if at}
    seen = {cell for column in cells.values() for cell in column if cell.casefold() in MISSING}
    blanks = {"", *seen, *reading.missing}
    found = {
        mark: [at for at, column in cells.items() if _proves(column - blanks, mark)]
        for mark in ".,"
    }
    mark = max(found, key=lambda mark: len(found[mark]))
    return Decimals(found[mark], mark, sorted(blanks))


def _proves(cells: Collection[str], mark: str) -> bool:
    """Whether all cells are plain numbers, and in one the mark can only be a decimal mark."""
    plain = re.compile(rf"-?[0-9]+([{mark}][0-9]+)?([eE][+-]?[0-9]+)?")
    return all(map(plain.fullmatch, cells)) and any(
        number and number.mark and not number.two_ways for number in map(parse_number, cells)
    )
