"""The table in a workbook, whichever format its cells came in."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xlrd

from fedpareto.core.errors import DataError, listing, suggest
from fedpareto.core.spelling import matching

from .arrays import Flags
from .cells import Sheet, refuse_if_large
from .grid import Cells, Position, Workbook, cell_name
from .headers import HEADER_WITHIN, Header, Wanted, find_header, require_header
from .ods import Ods
from .reading import Reading
from .xls import Xls
from .xlsx import Xlsx

MOST_CELLS = 50_000_000
_SAVE_AGAIN = "Save it again as an ordinary Excel workbook, or as CSV."
_DAMAGED = (
    zipfile.BadZipFile,
    zlib.error,
    xlrd.XLRDError,
    xlrd.compdoc.CompDocError,
    struct.error,
    AssertionError,
    OverflowError,
    EOFError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class _Page:
    """One sheet without its empty rows and columns.

    `lines` and `columns` give the numbers that the others have in the sheet. `gaps` says why
    some cells only seem blank. `hidden_rows` are lines, and `hidden_columns` are places in a row.
    """

    name: str
    rows: list[list[Any]]
    lines: list[int]
    columns: list[int]
    header: Header
    gaps: dict[Position, str]
    hidden_rows: set[int]
    hidden_columns: frozenset[int]

    def count_numbers(self) -> int:
        return sum(type(cell) in (float, int) for row in self.rows for cell in row)


def read_workbook(path: Path, wanted: Wanted, reading: Reading) -> Sheet:
    """Read the sheet that `data.sheet` names, or else the one that holds the table."""
    try:
        book = _open(path)
        names, warnings = _sheets_to_read(path, book.sheets, reading.sheet)
        pages = [_page(path, name=name, cells=book.cells(name), wanted=wanted) for name in names]
    except _DAMAGED as error:
        raise DataError(f"Cannot read {path} as a workbook: {error}. {_SAVE_AGAIN}") from error
    page = _likeliest(path, pages, wanted)
    require_header(path, page.header, wanted, warnings)
    notes = (f"Its sheet {page.name!r} is read.",) if len(pages) > 1 else ()
    sheet = _sheet(path, page, reading)
    sheet = replace(sheet, notes=notes, warnings=warnings).without_empty_rows()
    return _heeding_hidden_rows(sheet, np.isin(sheet.lines, list(page.hidden_rows)))


def _heeding_hidden_rows(sheet: Sheet, hidden: Flags) -> Sheet:
    """Hidden rows may be patients who withdrew, or only a filter that was left on."""
    if not hidden.any():
        return sheet
    choice = sheet.reading.hidden_rows
    told = f"{hidden.sum():,} rows are hidden, first line {sheet.lines[hidden.argmax()]}."
    outcome = "They are taken." if choice == "take" else "They are left out."
    warning = f"{told} {outcome}"
    if choice is None:
        warning = sheet.reading.refuse_cell(
            f'{sheet.origin}: {told} Set data.hidden_rows to "take" or to "leave", or unhide or '
            "delete them. For `describe` and `init`, that is --hidden-rows.",
            outcome,
        )
    sheet = replace(sheet, warnings=(*sheet.warnings, warning))
    return sheet if choice == "take" else sheet.select(~hidden)


def _open(path: Path) -> Workbook:
    """Go by the content, since programs write .xlsx under the name .xls and the reverse."""
    refuse_if_large(path, path.stat().st_size)
    content = path.read_bytes()
    if not content:
        raise DataError(f"{path} is empty.")
    if not content.startswith(b"PK"):
        return Xls(content)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        refuse_if_large(path, sum(member.file_size for member in archive.infolist()))
        if "content.xml" in archive.namelist():
            return Ods(archive.open("content.xml"))
    return Xlsx(content)


def _sheets_to_read(
    path: Path, sheets: dict[str, bool], chosen: str | None
) -> tuple[list[str], tuple[str, ...]]:
    """Return the sheets that may hold the table, and any warning about that choice.

    A hidden sheet is read only if it is named.
    """
    names = list(sheets)
    shown = [name for name in names if sheets[name]]
    if not names:
        raise DataError(f"{path} has no sheet of cells. {_SAVE_AGAIN}")
    if chosen is None:
        hidden = listing(name for name in names if name not in shown)
        told = f"a hidden sheet is read only if data.sheet names it: {hidden}."
        if not shown:
            raise DataError(f"{path}: {told}")
        return shown, (told,) if hidden else ()
    found = list(matching([chosen], names))
    if found:
        return found, ()
    if len(names) == 1:
        return names, (f"it has no sheet {chosen!r} (data.sheet), so its only one is read.",)
    raise DataError(f"{path} has no sheet {chosen!r} (data.sheet).{suggest(chosen, names)}")


def _page(path: Path, *, name: str, cells: Cells, wanted: Wanted) -> _Page:
    lines = sorted(cells.rows)
    columns = sorted({column for row in cells.rows.values() for column in row})
    area = len(lines) * len(columns)
    if area > MOST_CELLS:
        raise DataError(
            f"{path} (sheet {name}) spans {area:,} cells, over the limit of {MOST_CELLS:,} for a "
            "sheet. Save the table as CSV or Parquet."
        )
    rows = []
    for line in lines:
        values = cells.rows.pop(line)  # so that a large sheet is not held twice
        rows.append([values.get(column, "") for column in columns])
    top = [(line, _texts(row)) for line, row in zip(lines, rows[:HEADER_WITHIN], strict=False)]
    return _Page(
        name=name,
        rows=rows,
        lines=lines,
        columns=columns,
        header=find_header(str(path), top, wanted),
        gaps=dict.fromkeys(_covered(cells, columns), "is merged with another") | cells.failed,
        hidden_rows=cells.hidden_rows,
        hidden_columns=frozenset(at for at, own in enumerate(columns) if cells.hides_column(own)),
    )


def _covered(cells: Cells, columns: list[int]) -> Iterator[Position]:
    """Yield the first cell in each column that a merged cell covers."""
    for (top, left), (bottom, right) in cells.merged:
        for column in columns:
            line = top + 1 if column == left else top
            if left <= column <= right and line <= bottom:
                yield line, column


def _likeliest(path: Path, pages: list[_Page], wanted: Wanted) -> _Page:
    complete = [page.name for page in pages if page.header.complete]
    if len(complete) > 1:
        raise DataError(
            f"Several sheets of {path} hold this table ({listing(complete)}). Name one in "
            "data.sheet."
        )
    if wanted.names or len(pages) == 1:
        return max(pages, key=lambda page: (page.header.complete, page.header.merit))
    # A codebook may be wider than the table, but has fewer numbers.
    return max(
        pages, key=lambda page: (page.header.merit[0], page.count_numbers(), page.header.merit)
    )


def _sheet(path: Path, page: _Page, reading: Reading) -> Sheet:
    body = page.rows[page.header.at + 1 :]
    lines = page.lines[page.header.at + 1 :]
    rows = zip(lines, map(_texts, body), strict=True)
    sheet = Sheet.of_rows(f"{path} (sheet {page.name})", page.header.cells, rows, reading)
    typed = {
        at: np.array([type(cell) is float for cell in column])
        for at, column in enumerate(zip(*body, strict=True))
    }
    return replace(sheet, typed=typed, gaps=_gaps_by_column(page), hidden=page.hidden_columns)


def _gaps_by_column(page: _Page) -> dict[int, str]:
    header_line = page.lines[page.header.at]
    places = {column: at for at, column in enumerate(page.columns)}
    found: dict[int, list[str]] = {}
    for (line, column), why in sorted(page.gaps.items()):
        if line > header_line and column in places:
            found.setdefault(places[column], []).append(f"{cell_name((line, column))} {why}")
    return {at: listing(gaps, 3) for at, gaps in found.items()}


def _texts(row: list[Any]) -> list[str]:
    return [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
