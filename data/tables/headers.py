"""Which row of a file is the header, and which of several readings of the file holds the table."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name

from .cells import Row, refuse_if_wide
from .missing import MISSING
from .numbers import parse_number

HEADER_WITHIN, COLUMNS_COMPARED = 100, 50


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
    names, best, most = set(map(normalized_name, wanted.names)), 0, 0
    for at, (_, cells) in enumerate(top):
        refuse_if_wide(origin, len(cells))
        fit = len(names.intersection(map(normalized_name, cells))) if names else _words(cells)
        if fit > most:
            best, most = at, fit
        if names and most == len(names):
            break
    rows = [cells for _, cells in top]
    like_data = False
    if most and not names:
        wide = [at for at in range(best + 1) if 2 * _filled(rows[at]) > _filled(rows[best])]
        if any(_is_like_data(rows, at) for at in {best, *wide[-2:]}):
            best = wide[0]
            like_data = _is_like_data(rows, best)
    cells = rows[best] if most else []
    found = set(map(normalized_name, cells))
    labels = len(found.intersection(map(normalized_name, wanted.labels)))
    complete = bool(names and most) and found.issuperset(map(normalized_name, wanted.required))
    return Header(best, cells, (labels, most, len(cells)), complete, like_data)


def require_header(origin: object, header: Header, wanted: Wanted) -> None:
    if not header.cells:
        wish = f"the columns {listing(wanted.names)}" if wanted.names else "the columns' names"
        raise DataError(f"{origin}: no header with {wish} is in its first {HEADER_WITHIN} lines.")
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
    others, likeness = [row for row in rows if row != rows[at]], 0
    for place, cell in enumerate(map(normalized_name, rows[at][:COLUMNS_COMPARED])):
        column = {normalized_name(row[place]) for row in others if place < len(row)} - MISSING
        numbers = [number.value for number in map(parse_number, column) if number]
        if 2 * len(numbers) <= len(column) or cell in MISSING:
            likeness += cell in column
        elif own := parse_number(cell):
            low, high = min(numbers), max(numbers)
            likeness += 2 * (2 * low - high <= own.value <= 2 * high - low)
        else:
            likeness -= 2
    return likeness > 1


def _words(cells: list[str]) -> int:
    unnamed_index = len(cells) > 2 and not cells[0] and all(cells[1:])  # pandas and R
    lettered = (cell for cell in set(cells) if cell.strip("0123456789.,+- "))
    words = (cell for cell in lettered if cell.strip().casefold() not in MISSING)
    return sum(any(map(str.isalpha, cell)) for cell in words) + unnamed_index
