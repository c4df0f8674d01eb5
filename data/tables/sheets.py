"""From a CSV, TSV or workbook file to its header and its rows of text."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import python_calamine
from bs4.dammit import UnicodeDammit

from fedpareto.core.errors import DataError, listing, suggest
from fedpareto.core.labels import identity

MAX_BYTES = 2**30
HEADER_WITHIN = 100
DELIMITERS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".ods")

Row = tuple[int, list[str]]
"""A line's number in the file, and its cells."""

_TOTAL = re.compile(r"(grand )?(totals?|sum):?")


@dataclass(frozen=True)
class Sheet:
    """A table whose rows can be read once."""

    origin: str
    header: list[str]
    rows: Iterator[Row]
    delimiter: str = ","

    def find(self, name: str) -> int | None:
        """Return a column's position, whatever its letter case."""
        found = [at for at, cell in enumerate(self.header) if identity(cell) == identity(name)]
        if len(found) > 1:
            raise DataError(f"{self.origin} has {len(found)} columns named {name!r}; keep one.")
        return found[0] if found else None

    def require(self, name: str) -> int:
        if (position := self.find(name)) is None:
            raise DataError(f"{self.origin} has no column {name!r}.{suggest(name, self.header)}")
        return position


def open_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """Open a table at its header: the first row that holds the wanted names.

    With no names to go by, it is the first of the rows with the most words.
    """
    try:
        readings = _worksheets(path) if path.suffix.lower() in WORKBOOKS else _delimited(path)
    except (OSError, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    names = set(map(identity, wanted))

    def fit(row: Row) -> int:
        cells = {identity(cell) for cell in row[1]} - {""}
        if names:
            return len(cells & names)
        unnamed_index = len(row[1]) > 2 and not row[1][0] and all(row[1][1:])  # pandas and R
        return sum(any(map(str.isalpha, cell)) for cell in cells) + unnamed_index

    tops = [list(itertools.islice(reading.rows, HEADER_WITHIN)) for reading in readings]
    headers = [max(top, key=fit, default=(0, [])) for top in tops]
    best = max(range(len(readings)), key=lambda at: (fit(headers[at]), len(headers[at][1])))
    reading, header = readings[best], headers[best]
    if not fit(header):
        wish = f"the columns {listing(wanted)}" if wanted else "a table"
        raise DataError(f"{path}: no header with {wish} is in its first {HEADER_WITHIN} lines.")
    rivals = {r.origin for r, h in zip(readings, headers, strict=True) if fit(h) == len(names)}
    if names and len(rivals) > 1:
        raise DataError(f"Several sheets hold this table ({listing(sorted(rivals))}); keep one.")
    below = itertools.chain(tops[best][tops[best].index(header) + 1 :], reading.rows)
    sheet = Sheet(
        reading.origin, header[1], _body(reading.origin, header[1], below), reading.delimiter
    )
    for name in wanted:
        sheet.require(name)
    return sheet


def _refuse_if_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{path} holds {size:,} bytes, over the limit of 1 GiB for a table. Leave out unused "
            "columns, or load it through data.factory."
        )


def _delimited(path: Path) -> list[Sheet]:
    """Read a text file once for each delimiter that it might have."""
    _refuse_if_large(path, path.stat().st_size)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise DataError(f"{path} is no text table. Save it as CSV in UTF-8, or as .xlsx.")
    content = text.encode()  # a StringIO would take four bytes for each character
    return [Sheet(str(path), [], _records(content, mark), mark) for mark in DELIMITERS]


def _records(content: bytes, delimiter: str) -> Iterator[Row]:
    """Yield each record; one whose quotes are broken comes with its line number negated."""
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except csv.Error:
            yield -line, []
        except StopIteration:
            return


def _worksheets(path: Path) -> list[Sheet]:
    with zipfile.ZipFile(path) as archive:
        _refuse_if_large(path, sum(member.file_size for member in archive.infolist()))
    book = python_calamine.CalamineWorkbook.from_path(path)
    sheets = []
    for name in book.sheet_names:
        cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = (
            [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
            for row in cells
        )
        sheets.append(Sheet(f"{path} (sheet {name})", [], enumerate(rows, 1)))
    return sheets


def _body(origin: str, header: list[str], rows: Iterator[Row]) -> Iterator[Row]:
    """Skip empty rows, and refuse ragged rows and footers."""
    named = max(at for at, cell in enumerate(header) if cell.strip()) + 1
    first: Row | None = None
    for line, cells in rows:
        if line < 0:
            raise DataError(f'{origin}, line {-line}: a quotation mark (") is not closed properly.')
        if not any(map(str.strip, cells)):
            continue
        first = first or (line, cells)
        last = (line, cells)
        # A separator at the end of every row is harmless; one more in a single row shifts cells.
        if len(cells) < named or len(cells) != len(first[1]) or any(cells[len(header) :]):
            odd = first if len(cells) == len(header) else last
            raise DataError(
                f"{origin}, line {odd[0]}, column {min(len(odd[1]), len(header)) + 1}: the row has "
                f"{len(odd[1])} cells and the header has {len(header)}. Mend the row, or delete "
                "it if it is a note or a footer."
            )
        yield last
    if first is None:
        raise DataError(f"{origin} has a header and no rows.")
    lead, *rest = last[1]
    is_note = named > 2 and not "".join(rest).strip() and any(map(str.isalpha, lead))
    if is_note or _TOTAL.fullmatch(identity(lead)):
        raise DataError(
            f"{origin}, line {last[0]}, column {header[0]!r}: {lead!r:.60} looks like a footer. "
            "Delete that row."
        )
