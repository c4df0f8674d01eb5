"""The sheets of an .xlsx file, streamed by openpyxl. No other module touches its inner parts.

`load_workbook(read_only=True)` runs the same parser, but hides which cells are merged and which
formulas were never computed, and pads each row out to its farthest cell. So this module takes the
rows from that parser itself, and `pyproject.toml` holds openpyxl to one minor release.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Any, BinaryIO
from xml.etree import ElementTree

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import Stylesheet
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE

Position = tuple[int, int]
"""A cell's row and column in its sheet, both counted from 1."""


@dataclass
class Cells:
    """A sheet's filled cells, so that a stray one in a far corner costs no more than any other.

    Attributes:
        rows: The values by row and then by column. Every number is a float.
        failed: Why a cell has no value, for errors and for formulas that were never computed.
        merged: The top left and the bottom right cell of each merged range.
    """

    rows: dict[int, dict[int, Any]] = field(default_factory=dict)
    failed: dict[Position, str] = field(default_factory=dict)
    merged: list[tuple[Position, Position]] = field(default_factory=list)


def cell_name(position: Position) -> str:
    """Name a cell as a spreadsheet does, such as `B7`."""
    row, column = position
    return f"{get_column_letter(column)}{row}"


class Xlsx:
    """An .xlsx or .xlsm workbook, opened read-only."""

    def __init__(self, file: BinaryIO) -> None:
        self._reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        with warnings.catch_warnings(action="ignore"):
            self._reader.read_manifest()
            self._reader.read_strings()
            self._reader.read_workbook()
            self._members = dict(self._worksheets())
            self._styles = self._number_formats()

    @property
    def sheet_names(self) -> list[str]:
        return list(self._members)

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
        return cells

    def _worksheets(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each sheet of cells, and its file in the archive."""
        for sheet, link in self._reader.parser.find_sheets():
            if link.Type.endswith("/worksheet") and link.target in self._reader.valid_files:
                yield sheet.name, link.target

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


def _add(cell: dict[str, Any], cells: Cells) -> None:
    value = cell["value"]
    if cell["data_type"] == "e":
        if value != "#N/A":  # Excel's way to say that a value is missing
            cells.failed[cell["row"], cell["column"]] = "holds an error"
    elif cell["data_type"] == "f":
        cells.failed[cell["row"], cell["column"]] = "is a formula with no stored value"
    elif value is not None:
        cells.rows.setdefault(cell["row"], {})[cell["column"]] = _plain(value)


def _plain(value: Any) -> Any:
    """Give a value the form that it has in the other kinds of workbook."""
    if type(value) is int:
        return float(value)
    if type(value) is str and "_x" in value:
        return unescape(value)
    if type(value) is datetime and value.time() == time():
        return value.date()
    return value
