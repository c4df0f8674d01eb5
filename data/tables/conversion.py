"""The columns of a large CSV that pyarrow can convert while it reads, so that no text is kept."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from .cells import Sheet
from .missing import MISSING
from .numbers import is_moderate, parse_number
from .reading import Reading
from .threads import for_each

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Conversion(NamedTuple):
    """The columns whose first rows hold plain numbers or `blanks`, and nothing else.

    `whole` columns are read as integers. A `1.234` further down then fails the conversion, and
    is read as text, since it may be a thousand.
    """

    decimal: Sequence[int] = ()
    whole: Sequence[int] = ()
    mark: str = "."
    blanks: Sequence[str] = ("",)

    @property
    def marks(self) -> dict[int, str]:
        return dict.fromkeys(self.decimal, self.mark) | dict.fromkeys(self.whole, "")

    def types(self, width: int) -> dict[str, pa.DataType]:
        types = dict.fromkeys(self.decimal, pa.float64()) | dict.fromkeys(self.whole, pa.int64())
        return {str(at): types.get(at, pa.string()) for at in range(width)}

    def kept_all_of(self, sheet: Sheet) -> bool:
        """Whether the converted columns tell all that their text would have.

        A row with "NA" is neither empty nor a footer, but would pass for one once that is a null.
        """
        if len(self.blanks) > 1 and len(sheet.blank_rows(range(1, len(sheet.header)))):
            return False
        found = for_each(self.decimal, lambda at: is_moderate(sheet.columns[at]), len(sheet.lines))
        return all(found.values())


def conversions(
    content: bytes, rows: Sequence[list[str]], numeric: Collection[int], reading: Reading
) -> Iterator[Conversion]:
    """Yield the conversions that the first rows suggest, in the order in which to try them.

    The first column stays text, since it may hold a footer.
    """
    cells = {at: {row[at] for row in rows if at < len(row)} for at in numeric if at}
    seen = {cell for column in cells.values() for cell in column if cell.casefold() in MISSING}
    blanks = sorted({"", *seen, *reading.missing})
    filled = {at: rest for at, column in cells.items() if (rest := column.difference(blanks))}
    by_mark = {mark: [at for at in filled if _proves(filled[at], mark)] for mark in ".,"}
    mark, decimal = max(by_mark.items(), key=lambda pair: len(pair[1]))
    whole = [at for at in filled if all(map(_WHOLE_NUMBER.fullmatch, filled[at]))]
    if whole and not _may_hold_hex(content):
        yield Conversion(decimal, whole, mark, blanks)
    if decimal:
        yield Conversion(decimal, (), mark, blanks)


def _proves(cells: Collection[str], mark: str) -> bool:
    """Whether all cells are plain numbers, and in one the mark can only be a decimal mark."""
    plain = re.compile(rf"-?[0-9]+([{mark}][0-9]+)?([eE][+-]?[0-9]+)?")
    return all(map(plain.fullmatch, cells)) and any(
        number and number.mark and not number.two_ways for number in map(parse_number, cells)
    )


def _may_hold_hex(content: bytes) -> bool:
    """pyarrow would read `0x10` as 16. The slow search for it ends at the last x."""
    return any(content.find(b"0" + x, 0, content.rfind(x) + 1) >= 0 for x in (b"x", b"X"))
