"""One sheet of a workbook, as the reader of each format gives it."""

from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from typing import Any, Protocol

from openpyxl.utils import get_column_letter

Position = tuple[int, int]
"""A cell's row and column in its sheet, both counted from 1."""
HOLDS_AN_ERROR, NOT_COMPUTED = "holds an error", "is a formula with no stored value"
UNREADABLE = "holds a value that cannot be read"
NOT_AVAILABLE = "#N/A"
"""The error by which a spreadsheet says that a value is missing."""


@dataclass
class Cells:
    """A sheet's filled cells, so that a stray one in a far corner costs no more than any other.

    Attributes:
        rows: The values by row and then by column. Every number is a float.
        failed: Why a cell has no value, for errors and for formulas that were never computed.
        merged: The top left and the bottom right cell of each merged range.
        hidden_rows: The rows that the sheet hides, by hand or by a filter.
        hidden_columns: The first and the last column of each hidden range.
    """

    rows: dict[int, dict[int, Any]] = field(default_factory=dict)
    failed: dict[Position, str] = field(default_factory=dict)
    merged: list[tuple[Position, Position]] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[tuple[int, int]] = field(default_factory=list)

    def put(self, line: int, column: int, value: Any) -> None:
        """Store a value in one form for all formats. A duration becomes days."""
        if type(value) is int:
            value = float(value)
        elif type(value) is timedelta:
            value /= timedelta(days=1)
        elif type(value) is datetime and value.time() == time():
            value = value.date()
        if value != "":
            self.rows.setdefault(line, {})[column] = value

    def hides_column(self, column: int) -> bool:
        return any(first <= column <= last for first, last in self.hidden_columns)


class Workbook(Protocol):
    @property
    def sheets(self) -> dict[str, bool]:
        """The name of each sheet of cells, and whether it is shown."""

    def cells(self, name: str) -> Cells: ...


def cell_name(position: Position) -> str:
    """Name a cell as a spreadsheet does, such as `B7`."""
    row, column = position
    return f"{get_column_letter(column)}{row}"
