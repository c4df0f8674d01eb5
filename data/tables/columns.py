"""Reading a sheet's columns, as numbers or as categories."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from fedpareto.core.errors import listing
from fedpareto.core.settings.sections import Data
from fedpareto.core.spelling import (
    as_written,
    class_key,
    matching,
    normalized_name,
    tidy,
)

from .arrays import Flags, Index, values_of
from .cells import Sheet
from .missing import LIKELY_MISSING, MISSING, is_error
from .numbers import Numbers, parse_number, scan, settle
from .table import ABSENT, Table, Words
from .threads import for_each
from .totals import summary_rows

MOST_TITLE_ROWS = 4
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")


def read_columns(sheet: Sheet, numeric: Sequence[str], categorical: Sequence[str]) -> Table:
    """Read the named columns, without any rows of totals. An optional one may be absent."""
    names = [*numeric, *categorical]
    absent = {n for n in matching(sheet.reading.optional, names) if sheet.find(n) is None}
    positions = {name: sheet.require(name) for name in names if name not in absent}
    scanned = scan(sheet, [positions[name] for name in numeric if name in positions])
    notes, warnings = [*sheet.notes, *settle(sheet, scanned)], list(sheet.warnings)
    kept, left_out = data_rows(sheet, scanned)
    rows, numbers, words = np.flatnonzero(kept), {}, {}
    lines = sheet.lines[rows]
    for at, column in scanned.items():
        warnings += _refuse_other_cells(sheet, at, column, kept)
        odd = {kind: flagged[rows] for kind, flagged in column.odd.items()}
        warnings += _warnings(sheet, at, odd, lines)
        if "limit" in odd:
            notes.append(
                f"In column {sheet.header[at]!r}, {odd['limit'].sum():,} of the values are written "
                "with < or >. Each counts as its limit."
            )
    for name in numeric:
        values = np.full(len(kept), np.nan) if name in absent else scanned[positions[name]].values
        numbers[name] = values if len(rows) == len(kept) else values[rows]
    present = [name for name in categorical if name not in absent]
    read = for_each(present, lambda name: read_words(sheet, positions[name], rows), len(rows))
    for name in categorical:
        if name in absent:
            words[name] = Words(np.full(len(rows), ABSENT), [])
        else:
            words[name], odd = read[name]
            warnings += _warnings(sheet, positions[name], odd, lines)
            if odd["respelt"].any():
                notes.append(
                    f"In column {name!r}, {odd['respelt'].sum():,} of the values differ from an "
                    "earlier one only in letter case, spaces or the like. Each counts as that one."
                )
    told = tuple(dict.fromkeys(warnings + left_out))
    return Table(
        sheet.origin, lines, numbers, words, told, tuple(notes), frozenset(absent), sheet.reading
    )


def read_words(sheet: Sheet, at: int, rows: Index) -> tuple[Words, dict[str, Flags]]:
    """Number the values in some rows of a column as they come, and flag odd cells as `scan` does.

    A value's first spelling stands for all. A declared category is never taken for a blank.
    """
    encoded = sheet.text(at, rows if len(rows) < len(sheet.lines) else None).dictionary_encode()
    cells, indices = encoded.dictionary.to_pylist(), values_of(encoded.indices, np.int32)
    if pa.types.is_floating(sheet.columns[at].type):
        cells = [f"{Decimal(cell):f}" if "e" in cell else cell for cell in cells]
    declared = set(map(normalized_name, sheet.declared_categories(at)))
    blanks = (MISSING - declared) | set(map(normalized_name, sheet.missing_marks(at)))
    labels = sheet.value_labels.get(at, {})
    known: dict[str, int] = {}
    spellings, codes, errors, respelt = list[str](), np.full(len(cells), ABSENT), [], []
    for index, cell in enumerate(cells):
        if labels and normalized_name(cell) not in declared | blanks:
            cell = labels.get(tidy(cell), cell)
        name = normalized_name(cell)
        if name in blanks:
            continue
        if name[0] in "#e" and is_error(name) and name not in declared:
            errors.append(index)
            continue
        codes[index] = known.setdefault(class_key(cell), len(spellings))
        if codes[index] < len(spellings):
            respelt.append(index)
        else:
            spellings.append(as_written(cell))
    words = Words(codes[indices], spellings)
    odd = {"error": np.isin(indices, errors), "respelt": np.isin(indices, respelt)}
    marks = [mark for mark in LIKELY_MISSING - declared if mark in known]
    others = [spelling for spelling in spellings if normalized_name(spelling) not in marks]
    if len(marks) == 1 and len(others) > 1 and all(map(parse_number, others)):
        odd["category"] = words.codes == known[marks[0]]
    return words, odd


def read_groupings(sheet: Sheet, lines: Index, columns: Sequence[str], data: Data) -> Table:
    """Read those of the columns that a sheet has: as words, and as numbers where all are that."""
    rows = np.flatnonzero(np.isin(sheet.lines, lines))
    found = Table(sheet.origin, lines, numbers={}, words={})
    for column in columns:
        at = sheet.find(column)
        if at is None:
            continue
        found.words[column], _ = read_words(sheet, at, rows)
        spellings = found.words[column].spellings
        if not matching([column], data.categorical) and all(map(parse_number, spellings)):
            scanned = scan(sheet, [at])
            list(settle(sheet, scanned))
            found.numbers[column] = scanned[at].values[rows]
    return found


def data_rows(sheet: Sheet, columns: Mapping[int, Numbers]) -> tuple[Flags, list[str]]:
    """Flag the rows of data, and say why each other one is left out.

    Those are a row of units below the header, and totals at the top or the foot. Any other footer
    is refused.
    """
    kept = np.ones(count := len(sheet.lines), bool)
    if sheet.only_data or not count:
        return kept, []
    totals = summary_rows([column.values for column in columns.values()])
    outermost = totals in ([0], list(range(count - len(totals), count)))
    others = dict.fromkeys(totals, "sums up other rows")
    titles = [top for top in range(1, min(count, MOST_TITLE_ROWS + 1)) if _has_units(columns, top)]
    others |= dict.fromkeys(
        range(max(titles, default=0)), "has units or titles in place of numbers"
    )
    told = []
    for row, why in others.items():
        if sheet.reading.strict or not outermost:
            text = (
                f"{sheet.origin}, line {sheet.lines[row]}: this row {why}. Delete it, and any "
                "others of its kind."
            )
            told.append(sheet.reading.refuse_rows(text))
        else:
            kept[row] = False
            told.append(f"line {sheet.lines[row]} {why}, and is left out.")
    if _is_footer(sheet, last := int(np.flatnonzero(kept)[-1])):
        text = f"{sheet.place(0, last)} looks like a footer. Delete that row."
        told.append(sheet.reading.refuse_rows(text))
    return kept, told


def _has_units(columns: Mapping[int, Numbers], top: int) -> bool:
    """Whether the `top` rows have no number, and in several columns words that no other row has."""
    lone = [
        rows[top - 1] and not rows[top:].any()
        for column in columns.values()
        for kind, rows in column.odd.items()
        if kind != "error"
    ]
    return sum(lone) > 1 and all(np.isnan(own.values[:top]).all() for own in columns.values())


def _is_footer(sheet: Sheet, row: int) -> bool:
    if any(own.type != "string" and at not in sheet.marks for at, own in enumerate(sheet.columns)):
        return False  # a typed file has no room for notes
    cells = (column[row].as_py() for column in sheet.columns)
    lead, *rest = ("" if cell is None else str(cell) for cell in cells)
    is_note = any(map(str.strip, sheet.header[2:])) and not "".join(rest).strip()
    return (is_note and any(map(str.isalpha, lead))) or bool(
        _TOTAL.fullmatch(normalized_name(lead))
    )


def _refuse_other_cells(sheet: Sheet, at: int, column: Numbers, kept: Flags) -> Iterator[str]:
    """Refuse a word among numbers, and numbers of which only some have a unit."""
    if column.unread:
        yield column.unread
    if "word" in column.odd and (words := column.odd["word"] & kept).any():
        yield sheet.reading.refuse_cell(
            f"{sheet.place(at, int(words.argmax()))} is not a plain number. Correct it, add it to "
            "data.missing if it marks a missing value, or list the column in data.categorical if "
            "it holds words."
        )
    if column.units:
        unit, rows = max(column.units.items(), key=lambda pair: pair[1].sum())
        others = kept & ~rows & (np.abs(column.values) > 0)
        if others.any() and (rows := rows & kept).any():
            odd = others if others.sum() <= rows.sum() else rows
            yield sheet.reading.refuse_rows(
                f"{sheet.place(at, int(odd.argmax()))} is ambiguous, since only some numbers in "
                f"this column have {unit!r}. Write them all alike."
            )


def _warnings(sheet: Sheet, at: int, odd: Mapping[str, Flags], lines: Index) -> Iterator[str]:
    column = f"column {tidy(sheet.header[at])}"
    if at in sheet.hidden:
        yield f"{column} is hidden in the workbook, and is read all the same."
    if at in sheet.gaps:
        yield f"{column}: {sheet.gaps[at]}. Such a cell counts as missing."
    for kind, rows in odd.items():
        if kind in ("word", "limit", "respelt") or not rows.any():
            continue
        place = f"{column}, line {listing(lines[rows], 3)}"
        if kind == "error":
            yield f"{place}: a spreadsheet's error counts as missing."
        elif kind == "category":
            yield (
                f"{place}: a mark among numbers counts as a category of its own. If it stands for "
                "a missing value, add it to data.missing."
            )
        else:
            yield f"{place}: {kind!r} counts as missing. If that is right, add it to data.missing."
