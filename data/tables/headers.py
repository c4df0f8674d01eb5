"""Which row of a file is the header, and which of several readings of the file holds the table."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name

from .cells import Row, refuse_if_wide
from .missing import MISSING
from .numbers import parse_number

HEADER_WITHIN = 100
COLUMNS_COMPARED = 50


@dataclass(frozen=True)
class Wanted:
    """What a header is known by: the `names` that it should hold, of which some are `required`.

    With no names, it is the first of the rows with the most words, and one with `labels` is best.
    """

    names: Sequence[str] = ()
    required: Sequence[str] = ()
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Header:
    """The header among a reading's first rows. The reading with the highest `merit` is taken.

    If it is `like_data`, the file may have no header, and its cells may be somebody's values.
    """

    at: int
    cells: list[str]
    merit: tuple[int, ...]
    complete: bool
    like_data: bool = False


def find_header(origin: str, top: Sequence[Row], wanted: Wanted) -> Header:
    """Choose the header among a file's first rows. It has no cells if no row fits at all."""
    names = set(map(normalized_name, wanted.names))
    rows = [cells for _, cells in top]
    best = 0
    best_fit = 0
    for at, cells in enumerate(rows):
        refuse_if_wide(origin, len(cells))
        fit = len(names.intersection(map(normalized_name, cells))) if names else _words(cells)
        if fit > best_fit:
            best = at
            best_fit = fit
        if names and best_fit == len(names):
            break
    if not best_fit:
        return Header(at=0, cells=[], merit=(0, 0, 0), complete=False)

    like_data = False
    if not names:
        wide = [at for at in range(best + 1) if 2 * _filled(rows[at]) > _filled(rows[best])]
        if any(_is_like_data(rows, at) for at in {best, *wide[-2:]}):
            best = wide[0]
            like_data = _is_like_data(rows, best)
    found = set(map(normalized_name, rows[best]))
    labels = found.intersection(map(normalized_name, wanted.labels))
    return Header(
        at=best,
        cells=rows[best],
        merit=(len(labels), best_fit, len(rows[best])),
        complete=bool(names) and found.issuperset(map(normalized_name, wanted.required)),
        like_data=like_data,
    )


def require_header(
    origin: object, header: Header, wanted: Wanted, notes: Sequence[str] = ()
) -> None:
    """Refuse a file without a header. `notes` say how it was read, which may be the cause."""
    if not header.cells:
        wish = f"the columns {listing(wanted.names)}" if wanted.names else "the columns' names"
        fault = f"{origin}: no header with {wish} is in its first {HEADER_WITHIN} lines."
        raise DataError(" ".join([fault, *notes]))
    if header.like_data:
        raise DataError(
            f"{origin} seems to have no header: its first row looks like the rows below it. Give "
            "each column a name that starts with a letter."
        )


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_like_data(rows: Sequence[list[str]], at: int) -> bool:
    """Whether a row fits in with the others. A word above numbers speaks against that.

    One word that recurs says little, since a column `smoker` may well hold `smoker`.
    """
    others = [row for row in rows if row != rows[at]]
    likeness = 0
    for place, cell in enumerate(map(normalized_name, rows[at][:COLUMNS_COMPARED])):
        column = {normalized_name(row[place]) for row in others if place < len(row)} - MISSING
        likeness += _likeness(cell, column)
    return likeness > 1


def _likeness(cell: str, column: set[str]) -> int:
    """Score how much a cell is like the values below it, from -2 to 2."""
    numbers = [number.value for number in map(parse_number, column) if number]
    if 2 * len(numbers) <= len(column) or cell in MISSING:
        return int(cell in column)
    own = parse_number(cell)
    if not own:
        return -2
    low = min(numbers)
    high = max(numbers)
    return 2 if 2 * low - high <= own.value <= 2 * high - low else 0


def _words(cells: list[str]) -> int:
    unnamed_index = len(cells) > 2 and not cells[0] and all(cells[1:])  # pandas and R
    lettered = (cell for cell in set(cells) if cell.strip("0123456789.,+- "))
    words = (cell for cell in lettered if cell.strip().casefold() not in MISSING)
    return sum(any(map(str.isalpha, cell)) for cell in words) + unnamed_index
