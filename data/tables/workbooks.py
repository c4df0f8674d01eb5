"""Workbooks of Excel and LibreOffice, which calamine reads."""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import python_calamine

from fedpareto.core.errors import DataError, listing, suggest
from fedpareto.core.spelling import matching

from .cells import Reading, Sheet, refuse_if_large
from .headers import HEADER_WITHIN, Header, Wanted, find_header, require_header
from .xlsx import Markup, cell_name, survey


@dataclass(frozen=True)
class _Page:
    """One sheet of a workbook. `lines` and `places` give its rows' and columns' own numbers."""

    name: str
    cells: list[list[Any]]
    lines: list[int]
    places: list[int]
    header: Header
    gaps: dict[tuple[int, int], str]

    @property
    def numbers(self) -> int:
        return sum(type(cell) in (float, int) for row in self.cells for cell in row)


def read_workbook(path: Path, wanted: Wanted, reading: Reading) -> Sheet:
    try:
        pages, doubts = _pages(path, wanted, reading)
    except (zipfile.BadZipFile, python_calamine.CalamineError, SyntaxError, KeyError) as error:
        raise DataError(f"Cannot read {path} as a workbook: {error}.") from error
    if len(rivals := [page.name for page in pages if page.header.complete]) > 1:
        raise DataError(
            f"Several sheets of {path} hold this table ({listing(rivals)}). Name one in data.sheet."
        )
    if wanted.names or len(pages) == 1:
        page = max(pages, key=lambda page: (page.header.complete, page.header.merit))
    else:  # a codebook may be wider than the table, but has fewer numbers
        page = max(pages, key=lambda page: (page.header.merit[0], page.numbers, page.header.merit))
    require_header(path, page.header, wanted)
    notes = (f"Its sheet {page.name!r} is read.",) * (len(pages) > 1)
    return replace(_sheet(path, page, reading), notes=notes, doubts=doubts).without_empty_rows()


def _pages(path: Path, wanted: Wanted, reading: Reading) -> tuple[list[_Page], tuple[str, ...]]:
    refuse_if_large(path, path.stat().st_size)
    content, markups = path.read_bytes(), dict[str, Markup]()
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            refuse_if_large(path, sum(member.file_size for member in archive.infolist()))
            content, markups = survey(path, archive, content)
    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    kinds = python_calamine.SheetTypeEnum
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == kinds.WorkSheet]
    doubts: tuple[str, ...] = ()
    if not names:
        raise DataError(f"{path} has no sheet of cells.")
    if reading.sheet is not None:
        if chosen := matching([reading.sheet], names):
            names = list(chosen)
        elif len(names) == 1:
            doubts = (f"it has no sheet {reading.sheet!r} (data.sheet), so its only one is read.",)
        else:
            raise DataError(
                f"{path} has no sheet {reading.sheet!r} (data.sheet)."
                + suggest(reading.sheet, names)
            )
    pages = [
        _page(path, book.get_sheet_by_name(name), markups.get(name, Markup()), wanted)
        for name in names
    ]
    return pages, doubts


def _page(path: Path, sheet: Any, markup: Markup, wanted: Wanted) -> _Page:
    cells, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    height, width = len(cells), len(cells[0]) if cells else 0
    lines = (markup.lines or range(1, top + height + 1))[top : top + height]
    places = (markup.places or range(1, left + width + 1))[left : left + width]
    first = [(0, list(map(_text, row))) for row in cells[:HEADER_WITHIN]]
    header = find_header(str(path), first, wanted)
    gaps = dict(_merged(sheet.merged_cell_ranges or (), places)) | markup.gaps
    return _Page(sheet.name, cells, list(lines), list(places), header, gaps)


def _merged(ranges: Any, places: Any) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield the first cell in each column that a merged cell covers."""
    for (top, left), (bottom, right) in ranges:
        for place in places:
            line = top + 1 + (place == left + 1)
            if left < place <= right + 1 and line <= bottom + 1:
                yield (line, place), "is merged with another"


def _sheet(path: Path, page: _Page, reading: Reading) -> Sheet:
    body, lines = page.cells[page.header.at + 1 :], page.lines[page.header.at + 1 :]
    rows = zip(lines, (list(map(_text, row)) for row in body), strict=True)
    sheet = Sheet.of_rows(f"{path} (sheet {page.name})", page.header.cells, rows, reading)
    typed = {
        at: np.array([type(cell) is float for cell in column])
        for at, column in enumerate(zip(*body, strict=True))
    }
    positions, found = {place: at for at, place in enumerate(page.places)}, dict[int, list[str]]()
    for (line, place), why in sorted(page.gaps.items()):
        if line > page.lines[page.header.at] and place in positions:
            found.setdefault(positions[place], []).append(f"{cell_name(line, place)} {why}")
    return replace(sheet, typed=typed, gaps={at: listing(why, 3) for at, why in found.items()})


def _text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
