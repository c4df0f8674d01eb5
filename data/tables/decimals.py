"""The columns of a large CSV that pyarrow can convert while it reads, so that no text is kept."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from .cells import Reading, Sheet
from .missing import MISSING
from .numbers import is_moderate, parse_number
from .threads import for_each

WHOLE = ""
"""The mark of a column of whole numbers."""
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Decimals(NamedTuple):
    """Columns whose first rows show them to hold plain numbers with these `marks`, and `blanks`."""

    marks: Mapping[int, str] = {}
    blanks: Sequence[str] = ("",)

    @property
    def point(self) -> str:
        return max(self.marks.values(), default=WHOLE) or "."

    def type_of(self, at: int) -> pa.DataType:
        """A whole column is no float, or a `1.234` further down would pass without a doubt."""
        return (
            pa.string() if at not in self.marks else pa.float64() if self.marks[at] else pa.int64()
        )

    def kept_all_of(self, sheet: Sheet) -> bool:
        """Whether the converted columns tell all that their text would have.

        A row with "NA" is neither empty nor a footer, but would pass for one once that is a null.
        """
        if len(self.blanks) > 1 and len(sheet.blank_rows(range(1, len(sheet.header)))):
            return False
        floats = [at for at, mark in self.marks.items() if mark]
        found = for_each(floats, lambda at: is_moderate(sheet.columns[at]), len(sheet.lines))
        return all(found.values())


def conversions(
    content: bytes, rows: Sequence[list[str]], numeric: Collection[int], reading: Reading
) -> Iterator[Decimals]:
    """Yield what to try, by the first rows and the boldest first.

    The first column stays text, since it may hold a footer.
    """
    cells = {at: {row[at] for row in rows if at < len(row)} for at in numeric if at}
    seen = {cell for column in cells.values() for cell in column if cell.casefold() in MISSING}
    blanks = sorted({"", *seen, *reading.missing})
    filled = {at: rest for at, column in cells.items() if (rest := column.difference(blanks))}
    by_mark = ({at: mark for at in filled if _proves(filled[at], mark)} for mark in ".,")
    marks = max(by_mark, key=len)
    whole = {at: WHOLE for at in filled if all(map(_WHOLE_NUMBER.fullmatch, filled[at]))}
    if whole and not _may_hold_hex(content):
        yield Decimals(marks | whole, blanks)
    if marks:
        yield Decimals(marks, blanks)


def _proves(cells: Collection[str], mark: str) -> bool:
    """Whether all cells are plain numbers, and in one the mark can only be a decimal mark."""
    plain = re.compile(rf"-?[0-9]+([{mark}][0-9]+)?([eE][+-]?[0-9]+)?")
    return all(map(plain.fullmatch, cells)) and any(
        number and number.mark and not number.two_ways for number in map(parse_number, cells)
    )


def _may_hold_hex(content: bytes) -> bool:
    """pyarrow reads `0x10` as 16. One letter is found many times as fast as two."""
    return any(content.find(b"0" + x, 0, content.rfind(x) + 1) >= 0 for x in (b"x", b"X"))
