"""The sheets of an Excel 97 workbook, read by xlrd."""

import io
from typing import Any

import xlrd
from openpyxl.styles.numbers import is_timedelta_format

from .grid import HOLDS_AN_ERROR, NOT_AVAILABLE, UNREADABLE, Cells


class Xls:
    def __init__(self, content: bytes) -> None:
        self._book = xlrd.open_workbook(
            file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )

    @property
    def sheets(self) -> dict[str, bool]:
        return {sheet.name: not sheet.visibility for sheet in self._book.sheets()}

    def cells(self, name: str) -> Cells:
        sheet = self._book.sheet_by_name(name)
        cells = Cells()
        for row in range(sheet.nrows):
            typed = zip(sheet.row_types(row), sheet.row_values(row), strict=True)
            for column, (kind, value) in enumerate(typed):
                if kind != xlrd.XL_CELL_ERROR:
                    try:
                        cells.put(row + 1, column + 1, self._value(kind, value, sheet, row, column))
                    except (OverflowError, ValueError):  # a date beyond the calendar
                        cells.failed[row + 1, column + 1] = UNREADABLE
                elif xlrd.error_text_from_code.get(value) != NOT_AVAILABLE:
                    cells.failed[row + 1, column + 1] = HOLDS_AN_ERROR
        for top, below, left, beside in sheet.merged_cells:
            cells.merged.append(((top + 1, left + 1), (below, beside)))
        cells.hidden_rows = {row + 1 for row, own in sheet.rowinfo_map.items() if own.hidden}
        cells.hidden_columns = [
            (at + 1, at + 1) for at, own in sheet.colinfo_map.items() if own.hidden
        ]
        return cells

    def _value(self, kind: int, value: Any, sheet: Any, row: int, column: int) -> Any:
        if kind == xlrd.XL_CELL_BOOLEAN:
            return bool(value)
        if kind != xlrd.XL_CELL_DATE:
            return value
        style = self._book.xf_list[sheet.cell_xf_index(row, column)]
        if is_timedelta_format(self._book.format_map[style.format_key].format_str):
            return value
        moment = xlrd.xldate_as_datetime(value, self._book.datemode)
        return moment.time() if value < 1 else moment
