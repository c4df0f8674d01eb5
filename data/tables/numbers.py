"""Numbers as each locale writes them."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedpareto.core.spelling import normalized_name

from .arrays import Flags, Index, as_arrow, bitmap, flags, floats_of, texts, values_of
from .cells import Sheet
from .missing import LIKELY_MISSING, MISSING, is_error, says_unknown
from .threads import for_each

LARGEST, GLANCE = 1e30, 200
BLOCK_BYTES = 2**19  # as many as stay in the cache
OTHER_MARK = {".": ",", ",": "."}
MARK_BESIDE = {",": ".", ";": ","}
"""The decimal mark that goes with a file's delimiter."""

_PLAIN = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
_TWO_WAYS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_ASCII = str.maketrans("−–’٫٬·\xa0\u202f\u2009≤≥，．％", "--'.'.   <>,.%")
_DRESSED = re.compile(
    r"(?P<limit>[<>]=?)? ?(?P<sign>[+-]?)(?P<before>[$€£¥₹]?) ?(?P<late>-?)"
    r"(?P<digits>[\d.,][\d.,' ]*?)(?P<power>e[+-]?\d+)? ?(?P<after>[%$€£¥₹]?)"
)
_NEGATIVE = re.compile(r"([$€£¥₹]?) ?\(([^-()]+)\)|([^-]+)-")
_UNGROUPED = re.compile(r"\d+([.,]?)\d*|([.,])\d+")
_GROUPED = re.compile(
    r"(?!0)(\d{1,3}([.,' ])\d{3}(?:\2\d{3})*|\d{1,2}(?:,\d\d)+,\d{3})(?:([.,])(\d+))?"
)


class Number(NamedTuple):
    """One cell's number. `mark` is the decimal mark that it shows to be in use, if any.

    With `two_ways`, as in `1,234`, the mark may as well set off a thousand, and `value` takes it
    for a decimal mark. A `limit` was written as in `<0.01`.
    """

    value: float
    mark: str = ""
    two_ways: bool = False
    unit: str = ""
    limit: bool = False


def parse_number(cell: str) -> Number | None:
    text = cell.strip().translate(_ASCII).lower()
    if in_accounts := _NEGATIVE.fullmatch(text):
        text = "-" + "".join(filter(None, in_accounts.groups()))
    parts = _DRESSED.fullmatch(text) if len(text) < 400 else None
    if parts is None or (parts["sign"] and parts["late"]) or (parts["before"] and parts["after"]):
        return None
    digits, two_ways = parts["digits"], False
    if plain := _UNGROUPED.fullmatch(digits):
        mark, digits = plain[1] or plain[2] or "", digits.replace(",", ".")
        two_ways = not parts["power"] and re.match(_TWO_WAYS, digits) is not None
    elif (grouped := _GROUPED.fullmatch(digits)) and grouped[3] != (between := grouped[2] or ","):
        mark = grouped[3] or OTHER_MARK.get(between, "")
        digits = f"{grouped[1].replace(between, '')}.{grouped[4] or ''}"
    else:
        return None
    value = float(f"{parts['sign']}{parts['late']}{digits}{parts['power'] or ''}")
    unit = parts["before"] or parts["after"]
    return (
        Number(value, mark, two_ways, unit, bool(parts["limit"])) if abs(value) <= LARGEST else None
    )


@dataclass
class Numbers:
    """One column's numbers, NaN where a cell has none, and what else its cells showed.

    `proven` has the marks that can only be decimal marks. The other fields flag rows: `two_ways`
    by the mark, `units` by the unit, and `odd` by "word", "limit", "error" or a likely blank.
    `assumed` is the decimal mark that was taken where the column itself leaves it open.
    """

    values: NDArray[np.float64]
    proven: set[str] = field(default_factory=set)
    two_ways: dict[str, Flags] = field(default_factory=dict)
    units: dict[str, Flags] = field(default_factory=dict)
    odd: dict[str, Flags] = field(default_factory=dict)
    assumed: str | None = None
    unread: str = ""
    """A warning, if ambiguous cells count as missing."""


def scan(sheet: Sheet, columns: Collection[int]) -> dict[int, Numbers]:
    """Read columns. Plain numbers are converted by pyarrow, and each other spelling once by us."""
    return for_each(columns, partial(_scan, sheet), len(sheet.lines))


def is_moderate(column: Any) -> bool:
    """Whether a column of floats surely has no NaN, and no number that is too large."""
    return bool(pc.sum(pc.abs(column), min_count=0).as_py() <= LARGEST)


def _scan(sheet: Sheet, at: int) -> Numbers:
    column = sheet.columns[at]
    if at in sheet.marks or (column.type == pa.float64() and is_moderate(column)):
        floats = pa.concat_arrays(column.chunks).cast(pa.float64(), safe=False)
        return Numbers(floats_of(floats), set(sheet.marks.get(at, "")))
    text, own = sheet.text(at), sheet.missing_marks(at)
    if _holds(text, " "):
        text = pc.utf8_trim_whitespace(text)
    ends = _ends(text)
    filled = ends[1:] > ends[:-1]
    if own:
        filled &= ~flags(pc.is_in(text, texts(own)))
    last = _letters(text)[ends[1:] - 1]
    plain = filled & (last >= ord("0")) & (last <= ord("9"))
    try:
        values = _converted(text, plain)
    except pa.ArrowInvalid:
        plain &= flags(pc.match_substring_regex(text, _PLAIN))
        values = _converted(text, plain)
    plain &= (values >= -LARGEST) & (values <= LARGEST)
    found = Numbers(values)
    _read_others(found, text, np.flatnonzero(filled & ~plain), set(map(normalized_name, own)))
    written = plain & ~sheet.stored_numbers(at)
    marks = [mark for mark in ".," if written.any() and _holds(text, mark)]
    _weigh(found, text, written, marks, thorough=sheet.reading.strict)
    return found


def _letters(text: Any) -> NDArray[np.uint8]:
    """Return a view of all cells' bytes, end to end."""
    return np.frombuffer(text.buffers()[2] or b"\0", np.uint8)


def _holds(text: Any, letter: str) -> bool:
    letters = _letters(text)
    blocks = (letters[at : at + BLOCK_BYTES] for at in range(0, len(letters), BLOCK_BYTES))
    return any((block == ord(letter)).any() for block in blocks)


def _ends(text: Any) -> Index:
    """Return 0, and then where each cell ends among the letters."""
    return np.frombuffer(text.buffers()[1], np.int64, len(text) + 1)


def _converted(text: Any, chosen: Flags) -> NDArray[np.float64]:
    """Convert the chosen cells, with either decimal mark."""
    pointed = letters = _letters(text)
    if _holds(text, ","):
        pointed = (letters == ord(",")).view(np.uint8)
        pointed *= ord(".") - ord(",")
        pointed += letters
    buffers = [bitmap(chosen), text.buffers()[1], pa.py_buffer(pointed)]
    return floats_of(pa.Array.from_buffers(text.type, len(text), buffers).cast(pa.float64()))


def _weigh(found: Numbers, text: Any, written: Flags, marks: list[str], *, thorough: bool) -> None:
    """Note what the plain cells say of the decimal mark. A glance at the first ones often does."""
    for mark in marks:
        hurried = len(marks) == 1 and not (thorough or found.proven - {mark})
        for count in (GLANCE, len(text)) if hurried else (len(text),):
            marked = flags(pc.match_substring(text[:count], mark)) & written[:count]
            two_ways = _reads_two_ways(text[:count], mark) & marked
            if (marked & ~two_ways).any():
                found.proven.add(mark)
                if hurried:
                    break
        else:
            if two_ways.any():
                found.two_ways[mark] = two_ways | found.two_ways.get(mark, False)


def _reads_two_ways(text: Any, mark: str) -> Flags:
    """Flag the plain numbers that match `_TWO_WAYS`, in a third of the time that matching takes."""
    letter = partial(_letters(text).take, mode="clip")
    starts, stops = _ends(text)[:-1], _ends(text)[1:]
    found: Flags = letter(stops - 4) == ord(mark)
    if found.any():
        first = letter(starts)
        starts = starts + ((first == ord("+")) | (first == ord("-")))
        length = stops - starts
        found &= (
            (length >= len("1,234")) & (length <= len("123,456")) & (letter(starts) != ord("0"))
        )
        found &= np.maximum(letter(stops - 3), letter(stops - 2)) <= ord("9")  # no exponent
    return found


def _read_others(found: Numbers, text: Any, rows: Index, own_marks: Collection[str]) -> None:
    encoded = text.take(as_arrow(rows)).dictionary_encode()
    codes, cells = values_of(encoded.indices, np.int32), encoded.dictionary.to_pylist()
    values, kinds = np.full(len(cells), np.nan), dict[tuple[str, str], list[int]]()
    for code, cell in enumerate(cells):
        key = normalized_name(cell) if own_marks else cell.strip().casefold()
        if key in MISSING or key in own_marks:
            continue
        if (number := parse_number(cell)) is None:
            kind = key if key in LIKELY_MISSING else "error" if is_error(key) else "word"
            kinds.setdefault(("odd", kind), []).append(code)
            continue
        values[code] = number.value
        if number.two_ways:
            kinds.setdefault(("two_ways", number.mark), []).append(code)
        elif number.mark:
            found.proven.add(number.mark)
        if number.unit:
            kinds.setdefault(("units", number.unit), []).append(code)
        if number.limit:
            kinds.setdefault(("odd", "limit"), []).append(code)
    found.values[rows] = values[codes]
    for (part, kind), members in kinds.items():
        getattr(found, part)[kind] = marked = np.zeros(len(text), bool)
        marked[rows[np.isin(codes, members)]] = True


def settle(sheet: Sheet, columns: dict[int, Numbers]) -> Iterator[str]:
    """Decide the cells that can be read two ways, and blank the codes of `data.missing`.

    Yields a note for each column whose marks are taken to set off thousands, or are in doubt.
    """
    proven = {mark for column in columns.values() for mark in column.proven}
    for at, column in columns.items():
        for mark, rows in column.two_ways.items():
            decimal = _decimal_mark(sheet, at, column, mark, proven)
            if decimal is None:
                column.unread = sheet.reading.refuse_cell(
                    f"{sheet.place(at, int(rows.argmax()))} is ambiguous: it may be a decimal or a "
                    f'thousand. Set data.decimal = "{mark}" if it is a decimal, or '
                    f'"{OTHER_MARK[mark]}" if it is a thousand. For `describe` and `init`, that is '
                    "--decimal."
                )
                column.values[rows] = math.nan
                continue
            column.assumed = None if column.proven == {mark} else decimal
            if decimal != mark:
                column.values[rows] = np.round(column.values[rows] * 1000)
                yield f"In column {sheet.header[at]!r}, {mark!r} sets off thousands."
            elif column.assumed not in (
                None,
                sheet.reading.decimal,
                MARK_BESIDE.get(sheet.delimiter),
            ):
                yield f"In column {sheet.header[at]!r}, {mark!r} is taken for a decimal mark."
        labels = sheet.value_labels.get(at, {})
        unknown = [code for code, label in labels.items() if says_unknown(label)]
        if count := np.isin(column.values, _codes(unknown)).sum():
            yield (
                f"In column {sheet.header[at]!r}, {count:,} of the values are labelled as unknown, "
                "and count as missing."
            )
        codes = _codes([*sheet.missing_marks(at), *unknown])
        if codes:
            column.values[np.isin(column.values, codes)] = math.nan


def _codes(marks: Sequence[str]) -> list[float]:
    return [number.value for number in map(parse_number, marks) if number and not number.limit]


def _decimal_mark(
    sheet: Sheet, at: int, column: Numbers, mark: str, in_file: set[str]
) -> str | None:
    """Return the decimal mark for a column's cells such as `1,234`, or None if it is in doubt."""
    declared, other = sheet.reading.decimal, OTHER_MARK[mark]
    usual = "." if mark == "." and sheet.delimiter != ";" else None
    shown = column.proven or in_file
    fitting = MARK_BESIDE.get(sheet.delimiter)
    if sheet.reading.strict:
        alone = declared or usual or (mark if mark == fitting else None)
        if declared:
            doubtful = declared != mark and shown == {mark}
        else:
            doubtful = other in in_file or not (in_file or usual)
        return None if doubtful and sheet.reading.compares_rows else alone
    if column.proven == {mark}:
        return mark
    if declared:
        return mark if shown == {mark} == {fitting} else declared
    if shown and shown != {mark}:  # whoever sets off thousands does so in the whole column
        ungrouped = pc.match_substring_regex(sheet.text(at), r"^[^0-9.,]*[1-9][0-9]{3}")
        grouping = not (flags(ungrouped) & ~sheet.stored_numbers(at)).any()
        return other if shown == {other} and grouping else None
    rest = np.abs(column.values[~column.two_ways[mark]])
    # Beside 950, the cell 1.200 is more likely a thousand than a decimal with its zeros kept.
    ends_in_zero = np.round(column.values[column.two_ways[mark]] * 1000) % 10 == 0
    if (rest >= 100).any() and (ends_in_zero.any() or mark != fitting):
        return None
    return mark if shown else usual
