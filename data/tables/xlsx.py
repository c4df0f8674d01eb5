"""The sheets of an .xlsx file, streamed by openpyxl. No other module touches its inner parts.

`load_workbook(read_only=True)` runs the same parser, but hides which cells are merged and which
formulas were never computed, and pads each row out to its farthest cell. So this module takes the
rows from that parser itself, and `pyproject.toml` holds openpyxl to one minor release.
"""

import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO
from xml.etree import ElementTree

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import Stylesheet
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, ARC_WORKBOOK, REL_NS, SHEET_MAIN_NS

from .grid import HOLDS_AN_ERROR, NOT_AVAILABLE, NOT_COMPUTED, Cells

_STRICT_NAMES = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": SHEET_MAIN_NS.encode(),
    b"http://purl.oclc.org/ooxml/officeDocument/relationships": REL_NS.encode(),
}
_YES = ("1", "true")


class Xlsx:
    """An .xlsx or .xlsm workbook, opened read-only."""

    def __init__(self, content: bytes) -> None:
        file = _with_ordinary_names(io.BytesIO(content))
        self._reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        with warnings.catch_warnings(action="ignore"):
            self._reader.read_manifest()
            self._reader.read_strings()
            self._reader.read_workbook()
            self._members = {sheet.name: member for sheet, member in self._worksheets()}
            self.sheets = {sheet.name: sheet.state == "visible" for sheet, _ in self._worksheets()}
            self._styles = self._number_formats()

    def cells(self, name: str) -> Cells:
        cells = Cells()
        source = self._reader.archive.open(self._members[name])
        with source, warnings.catch_warnings(action="ignore"):  # openpyxl's warnings quote cells
            parser = _Parser(
                source,
                self._reader.shared_strings,
                data_only=True,
                epoch=self._reader.wb.epoch,
                date_formats=self._styles.date_formats,
                timedelta_formats=self._styles.timedelta_formats,
            )
            for _, row in parser.parse():
                for cell in row:
                    _add(cell, cells)
        for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
            corners = (merged.min_row, merged.min_col), (merged.max_row, merged.max_col)
            cells.merged.append(corners)
        rows, columns = parser.row_dimensions.items(), parser.column_dimensions.values()
        cells.hidden_rows = {int(float(line)) for line, own in rows if _is_hidden(own, "ht")}
        cells.hidden_columns = [
            (int(own["min"]), int(own["max"])) for own in columns if _is_hidden(own, "width")
        ]
        return cells

    def _worksheets(self) -> Iterator[tuple[Any, str]]:
        """Yield each sheet of cells, and its file in the archive."""
        for sheet, link in self._reader.parser.find_sheets():
            if link.Type.endswith("/worksheet") and link.target in self._reader.valid_files:
                yield sheet, link.target

    def _number_formats(self) -> Any:
        """Read the styles that tell dates from numbers.

        The others are left out, since openpyxl refuses fonts and fills that Excel accepts.
        """
        if ARC_STYLE not in self._reader.valid_files:
            return Stylesheet()
        styles = ElementTree.fromstring(self._reader.archive.read(ARC_STYLE))
        styles[:] = [*styles.findall("{*}numFmts"), *styles.findall("{*}cellXfs")]
        return Stylesheet.from_tree(styles)


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Marks a formula with no stored value as type `f`, and a value that is unreadable as `e`."""

    col_counter: int

    def parse_cell(self, element: Any) -> Any:
        column = self.col_counter
        try:
            cell = super().parse_cell(element)
        except ValueError:  # such as the NaN that some programs write into a numeric cell
            self.col_counter = column
            element.set("t", "e")
            return super().parse_cell(element)
        is_blank = cell["value"] is None and cell["data_type"] != "str"
        if is_blank and element.find(FORMULA_TAG) is not None:
            cell["data_type"] = "f"
        return cell


def _with_ordinary_names(file: BinaryIO) -> BinaryIO:
    """Strict Open XML differs by its namespaces, which openpyxl does not know."""
    with zipfile.ZipFile(file) as archive:
        if not any(name in archive.read(ARC_WORKBOOK) for name in _STRICT_NAMES):
            return file
        renamed = io.BytesIO()
        with zipfile.ZipFile(renamed, "w") as copy:
            for member in archive.namelist():
                content = archive.read(member)
                for strict, ordinary in _STRICT_NAMES.items():
                    content = content.replace(strict, ordinary)
                copy.writestr(member, content)
    return renamed


def _is_hidden(dimensions: dict[str, str], size: str) -> bool:
    return dimensions.get("hidden") in _YES or float(dimensions.get(size, 1)) == 0


def _add(cell: dict[str, Any], cells: Cells) -> None:
    value = cell["value"]
    if cell["data_type"] == "e":
        if value != NOT_AVAILABLE:
            cells.failed[cell["row"], cell["column"]] = HOLDS_AN_ERROR
    elif cell["data_type"] == "f":
        cells.failed[cell["row"], cell["column"]] = NOT_COMPUTED
    elif value is not None:
        is_escaped = type(value) is str and "_x" in value
        cells.put(cell["row"], cell["column"], unescape(value) if is_escaped else value)
