"""The sheets of an OpenDocument spreadsheet.

The format writes a run of equal cells or rows once, with a count. The libraries spell such runs
out, so that a far cell takes gigabytes. Here an empty run costs nothing.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import IO, Any
from xml.etree.ElementTree import Element, iterparse

from .grid import HOLDS_AN_ERROR, NOT_AVAILABLE, NOT_COMPUTED, UNREADABLE, Cells

MOST_REPEATED_CELLS = 2_000_000
_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{part}:1.0}}"
    for part in ("office", "style", "table", "text")
)
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")


class Ods:
    """Reads all sheets of a workbook's `content.xml`."""

    def __init__(self, content: IO[bytes]) -> None:
        self.sheets: dict[str, bool] = {}
        self._cells: dict[str, Cells] = {}
        self._repeated = 0
        hiding_styles = set()
        cells, line, column = Cells(), 1, 1
        for _, element in iterparse(content):
            if element.tag == f"{_STYLE}style":
                if any(part.get(f"{_TABLE}display") == "false" for part in element):
                    hiding_styles.add(element.get(f"{_STYLE}name"))
            elif element.tag == f"{_TABLE}table-column":
                count = _count(element, "columns-repeated")
                if _is_hidden(element):
                    cells.hidden_columns.append((column, column + count - 1))
                column += count
            elif element.tag == f"{_TABLE}table-row":
                count = _count(element, "rows-repeated")
                self._add_rows(element, range(line, line + count), cells)
                line += count
                element.clear()
            elif element.tag == f"{_TABLE}table":
                name = element.get(f"{_TABLE}name", "")
                self.sheets[name] = element.get(f"{_TABLE}style-name") not in hiding_styles
                self._cells[name] = cells
                cells, line, column = Cells(), 1, 1

    def cells(self, name: str) -> Cells:
        return self._cells[name]

    def _add_rows(self, row: Element, lines: range, cells: Cells) -> None:
        for columns, cell in _filled_cells(row):
            self._repeated += len(lines) * len(columns) - 1
            if self._repeated > MOST_REPEATED_CELLS:
                raise ValueError(f"it repeats cells beyond the limit of {MOST_REPEATED_CELLS:,}")
            fault = _fault_of(cell)
            try:
                value = "" if fault else _value_of(cell)
            except (OverflowError, ValueError):  # such as a date beyond the calendar
                value, fault = "", UNREADABLE
            for line in lines:
                for column in columns:
                    cells.put(line, column, value)
            if fault and _text_of(cell) != NOT_AVAILABLE:
                cells.failed[lines[0], columns[0]] = fault
            if _is_hidden(row):
                cells.hidden_rows.update(lines)
            height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
            if height * width > 1:
                corner = lines[0] + height - 1, columns[0] + width - 1
                cells.merged.append(((lines[0], columns[0]), corner))


def _filled_cells(row: Element) -> Iterator[tuple[range, Element]]:
    column = 1
    for cell in row:
        count = _count(cell, "columns-repeated")
        is_filled = cell.get(f"{_OFFICE}value-type") or cell.get(f"{_TABLE}formula")
        if cell.tag == f"{_TABLE}table-cell" and (is_filled or _text_of(cell)):
            yield range(column, column + count), cell
        column += count


def _count(element: Element, what: str) -> int:
    return max(int(element.get(f"{_TABLE}number-{what}", 1)), 1)


def _is_hidden(element: Element) -> bool:
    return element.get(f"{_TABLE}visibility", "visible") != "visible"


def _fault_of(cell: Element) -> str | None:
    if cell.get(f"{_CALC}value-type") == "error":
        return HOLDS_AN_ERROR
    has_value = cell.get(f"{_OFFICE}value-type") or cell.find(f"{_TEXT}p") is not None
    return None if has_value else NOT_COMPUTED


def _value_of(cell: Element) -> Any:
    match cell.get(f"{_OFFICE}value-type"):
        case "float" | "percentage" | "currency":
            return float(cell.attrib[f"{_OFFICE}value"])
        case "boolean":
            return cell.attrib[f"{_OFFICE}boolean-value"].lower() in ("true", "1")
        case "date":
            return datetime.fromisoformat(cell.attrib[f"{_OFFICE}date-value"])
        case "time":
            return _time_of(cell.attrib[f"{_OFFICE}time-value"])
    return cell.get(f"{_OFFICE}string-value") or _text_of(cell)


def _time_of(text: str) -> Any:
    """The format writes a time of day as a duration, so only a longer one is surely that."""
    parts = _DURATION.fullmatch(text)
    if parts is None:
        return text
    days, hours, minutes, seconds = map(float, parts.groups("0")[1:])
    length = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    if parts[1] or length.days:
        return -length if parts[1] else length
    return (datetime.min + length).time()


def _text_of(cell: Element) -> str:
    """A comment on the cell is no paragraph of its own, and so is left out."""
    paragraphs = cell.findall(f"{_TEXT}p")
    for part in (part for paragraph in paragraphs for part in paragraph.iter()):
        if part.tag in (f"{_TEXT}s", f"{_TEXT}tab", f"{_TEXT}line-break"):
            part.text = " "
    return "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)
