"""What calamine does not tell of an .xlsx file: its failed cells, and how far its cells lie apart.

calamine gives an error and a formula that was never computed as blanks. It also sets memory aside
for the whole rectangle around a sheet's cells, so a stray one in the last row takes gigabytes.
"""

import io
import re
import string
import zipfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from fedpareto.core.errors import DataError

MOST_CELLS, SMALL_AREA = 50_000_000, 1_000_000
_OPEN = rb"<(?:\w+:)?c\s"
_FILLED = re.compile(rb"(" + _OPEN + rb'[^>]*?\br=")([A-Z]{1,3})(\d{1,9})(?="[^>]*(?<!/)>)')
_CELL = re.compile(_OPEN + rb"([^>]*)(?<!/)>(.*?)</(?:\w+:)?c>", re.DOTALL)
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s>/]")
_VALUE = re.compile(rb"<(?:\w+:)?(?:v|is)\b[^>]*(?<!/)>(?!</)([^<]*)")
_ADDRESS = re.compile(rb'\br="([A-Z]{1,3})(\d{1,9})"')


@dataclass(frozen=True)
class Markup:
    """Why some cells seem blank and, for a closed-up sheet, where its rows and columns were."""

    gaps: dict[tuple[int, int], str] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)


def survey(path: Path, archive: zipfile.ZipFile, content: bytes) -> tuple[bytes, dict[str, Markup]]:
    """Return the workbook with its sparse sheets closed up, and each sheet's markup."""
    markups, rewritten = {}, {}
    for name, member in _members(archive).items():
        xml = archive.read(member)
        letters, digits = set(), set()
        for cell in _FILLED.finditer(xml):
            letters.add(cell[2])
            digits.add(cell[3])
        lines, places = sorted(map(int, digits)), sorted(map(_place, letters))
        if (area := len(lines) * len(places)) > MOST_CELLS:
            raise DataError(
                f"{path} (sheet {name}) spans {area:,} cells, over the limit of {MOST_CELLS:,} for "
                "a sheet. Save the table as CSV or Parquet."
            )
        markups[name] = Markup(_failed(xml))
        if area and lines[-1] * places[-1] > 2 * area + SMALL_AREA:
            rewritten[member] = _closed_up(xml, lines, places)
            markups[name] = Markup(markups[name].gaps, lines, places)
    if not rewritten:
        return content, markups
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
        for member in archive.namelist():
            target.writestr(member, rewritten.get(member) or archive.read(member))
    return copy.getvalue(), markups


def cell_name(line: int, place: int) -> str:
    letters = ""
    while place:
        place, last = divmod(place - 1, 26)
        letters = string.ascii_uppercase[last] + letters
    return f"{letters}{line}"


def _place(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map each sheet's name to its file in the archive. Other formats than .xlsx have none."""
    if "xl/workbook.xml" not in (present := set(archive.namelist())):
        return {}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): PurePosixPath("/xl", link.get("Target", "")) for link in links}
    members = {
        sheet.attrib["name"]: str(targets.get(link, "")).lstrip("/")
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, link in sheet.items()
        if key.endswith("}id")
    }
    return {name: member for name, member in members.items() if member in present}


def _failed(xml: bytes) -> dict[tuple[int, int], str]:
    gaps = {}
    for cell in _CELL.finditer(xml) if b't="e"' in xml or _FORMULA.search(xml) else ():
        attributes, inside = cell.groups()
        value = _VALUE.search(inside)
        if b't="e"' in attributes and not (value and value[1] == b"#N/A"):
            why = "holds an error"
        elif not value and b't="str"' not in attributes and _FORMULA.search(inside):
            why = "is a formula with no stored value"
        else:
            continue
        if address := _ADDRESS.search(attributes):
            gaps[int(address[2]), _place(address[1])] = why
    return gaps


def _closed_up(xml: bytes, lines: list[int], places: list[int]) -> bytes:
    rows = {line: at for at, line in enumerate(lines, 1)}
    columns = {place: at for at, place in enumerate(places, 1)}
    return _FILLED.sub(
        lambda cell: cell[1] + cell_name(rows[int(cell[3])], columns[_place(cell[2])]).encode(), xml
    )
