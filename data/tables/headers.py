"""Which row of a file is the header, and which of several readings of the file holds the table."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedpareto.core.errors import DataError, listing
from fedpareto.core.labels import identity

from .cells import Row, refuse_if_wide

HEADER_WITHIN = 100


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
    """The header among a reading's first rows. The reading with the highest `merit` is taken."""

    at: int
    cells: list[str]
    merit: tuple[int, ...]
    complete: bool


def find_header(origin: str, top: Sequence[Row], wanted: Wanted) -> Header:
    names, best, most = set(map(identity, wanted.names)), 0, 0
    for at, (_, cells) in enumerate(top):
        refuse_if_wide(origin, len(cells))
        fit = len(names.intersection(map(identity, cells))) if names else _words(cells)
        if fit > most:
            best, most = at, fit
        if names and most == len(names):
            break
    cells = top[best][1] if most else []
    found = set(map(identity, cells))
    labels = len(found.intersection(map(identity, wanted.labels)))
    complete = bool(names and most) and found.issuperset(map(identity, wanted.required))
    return Header(best, cells, (labels, most, len(cells)), complete)


def require_header(origin: object, header: Header, wanted: Wanted) -> None:
    if not header.cells:
        wish = f"the columns {listing(wanted.names)}" if wanted.names else "a table"
        raise DataError(f"{origin}: no header with {wish} is in its first {HEADER_WITHIN} lines.")


def _words(cells: list[str]) -> int:
    unnamed_index = len(cells) > 2 and not cells[0] and all(cells[1:])  # pandas and R
    lettered = (cell for cell in set(cells) if cell.strip("0123456789.,+- "))
    return sum(any(map(str.isalpha, cell)) for cell in lettered) + unnamed_index
