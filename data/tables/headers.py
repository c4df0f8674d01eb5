"""Which row of a file is the header, and which of several readings of the file holds the table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name

from .arrays import flags, texts
from .cells import Row, Sheet, refuse_if_wide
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
    labels = set(map(normalized_name, wanted.labels))
    best = 0
    merit = (0, False, 0)
    for at, cells in enumerate(rows):
        refuse_if_wide(origin, len(cells))
        keys = set(map(normalized_name, cells)) if names or labels else set()
        fit = len(names & keys) if names else _words(cells)
        own = (fit, not _is_comment(cells), len(labels & keys))
        if fit and own > merit:
            best = at
            merit = own
        if names and own == (len(names), True, len(labels)):
            break
    best_fit = merit[0]
    if not best_fit:
        return Header(at=0, cells=[], merit=(0, 0, 0), complete=False)
    if not names and _is_comment(rows[best]):
        best = _below_the_comments(rows, best)

    like_data = False
    if not names:
        above = [at for at in range(best) if not _is_comment(rows[at])]
        wide = [at for at in (*above, best) if 2 * _filled(rows[at]) > _filled(rows[best])]
        if any(_is_like_data(rows, at) for at in {best, *wide[-2:]}):
            best = wide[0]
            like_data = _is_like_data(rows, best)
    found = set(map(normalized_name, rows[best]))
    return Header(
        at=best,
        cells=rows[best],
        merit=(len(labels & found), best_fit, len(rows[best])),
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


def without_repeated_headers(sheet: Sheet) -> Sheet:
    """Files that were joined, and exports by the page, have their header again among the rows."""
    rows = None
    compared = [at for at, name in enumerate(sheet.header) if name.strip()][:COLUMNS_COMPARED]
    if len(compared) < 2 or any(sheet.columns[at].type != "string" for at in compared):
        return sheet
    for at in compared:
        cells = pc.utf8_trim(sheet.text(at, rows), ' \ufeff"')
        is_name = flags(pc.is_in(pc.utf8_lower(cells), texts([sheet.header[at].strip().lower()])))
        rows = np.flatnonzero(is_name) if rows is None else rows[is_name]
        if not len(rows):
            return sheet
    assert rows is not None
    told = f"line {listing(sheet.lines[rows], 3)} repeats the header, and is left out."
    kept = ~np.isin(np.arange(len(sheet.lines)), rows)
    return replace(sheet, warnings=(*sheet.warnings, told)).select(kept)


def _is_comment(cells: list[str]) -> bool:
    """A lone # is rather the name of a column that numbers the rows."""
    return bool(cells) and cells[0].startswith("#") and cells[0].strip() != "#"


def _below_the_comments(rows: Sequence[list[str]], at: int) -> int:
    """Find the header under some comments. Where data follows at once, the last one is it."""
    below = (own for own in range(at, len(rows)) if _filled(rows[own]))
    first = next((own for own in below if not _is_comment(rows[own])), None)
    if first is None:
        return at
    is_header = 2 * _words(rows[first]) > _filled(rows[first]) and not _is_like_data(rows, first)
    if is_header:
        return first
    return first - 1 if _words(rows[first - 1]) >= _words(rows[at]) else at


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_like_data(rows: Sequence[list[str]], at: int) -> bool:
    """Whether a row fits in with the others. A word above numbers speaks against that.

    One word that recurs says little, since a column `smoker` may well hold `smoker`.
    """
    others = [row for row in rows if row != rows[at] and not _is_comment(row)]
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
