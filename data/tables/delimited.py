"""CSV and its kin. pyarrow reads the rows; Python's reader takes those that it cannot."""

import codecs
import csv
import io
import itertools
import re
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name

from .cells import LONGEST_CELL, Reading, Row, Sheet, refuse_if_large
from .conversion import Conversion, conversions
from .headers import HEADER_WITHIN, Header, Wanted, find_header, require_header

DELIMITERS = ",;\t|"
BLOCK_BYTES, LARGE_BYTES = 2**21, 2**22
RELEASE_SECONDS = 1
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")
_UNCLOSED = 'a quotation mark (") is not closed properly.'
_TOO_LONG = f"a cell is longer than the limit of {LONGEST_CELL:,} characters."


class _Broken(list[str]):
    """Stands for the cells of a record that cannot be read. Above the header that is harmless."""

    def __init__(self, fault: str) -> None:
        self.fault = fault


def _counts(cells: list[str]) -> bool:
    return isinstance(cells, _Broken) or any(map(str.strip, cells))


def read_delimited(path: Path, wanted: Wanted, reading: Reading, numeric: Collection[str]) -> Sheet:
    refuse_if_large(path, path.stat().st_size)
    doubts: list[str] = []
    origin, (content, notes) = str(path), _as_utf_8(path, reading, doubts)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    delimiter, top, header = _layout(origin, content, wanted)
    require_header(origin, header, wanted)
    below = [row for row in top[header.at + 1 :] if _counts(row[1])]
    names = header.cells
    if _has_row_names(content, names, below):
        names = ["", *names]
    tries: list[Conversion] = []
    if below and len(content) > LARGE_BYTES and not reading.strict:
        places = [
            at
            for at, name in enumerate(names[: len(below[0][1])])
            if normalized_name(name) in numeric
        ]
        tries += conversions(content, [cells for _, cells in below], places, reading)
    for conversion in [*tries, Conversion()]:
        if below and (sheet := _by_arrow(origin, content, delimiter, names, below[0], conversion)):
            break
    else:
        records: Iterator[Row] = itertools.islice(_records(content, delimiter), header.at + 1, None)
        if reading.forgives:
            records = _fitting(origin, names, records, doubts)
        sheet = Sheet.of_rows(origin, names, _even(origin, names, records), reading)
    return replace(sheet, reading=reading, delimiter=delimiter, notes=notes, doubts=tuple(doubts))


def _as_utf_8(path: Path, reading: Reading, doubts: list[str]) -> tuple[bytes, tuple[str, ...]]:
    content, encoding = path.read_bytes(), reading.encoding
    if not (reading.strict and encoding) and b"\0" not in content and _is_utf_8(content):
        return content.removeprefix(codecs.BOM_UTF8), ()
    if encoding or reading.strict:
        try:
            text: str | None = content.decode(encoding or "utf-8")
        except UnicodeError as error:
            line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            fault = (
                f"{path}, line {line}: this is not {encoding or 'UTF-8'}. Name the file's encoding "
                "in data.encoding, or save it as UTF-8."
            )
            doubts.append(reading.refuse_cell(fault, "Such cells count as missing."))
            text = content.decode(encoding or "utf-8", "replace")
        note = f"It is read as {encoding}, as data.encoding says."
    else:
        from bs4.dammit import UnicodeDammit

        found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
        text = found.unicode_markup
        note = f"It is read as {found.original_encoding}. If letters look wrong, set data.encoding."
    if text is None or "\0" in text:
        raise DataError(f"{path} is no text table. Save it as CSV in UTF-8, or as .xlsx.")
    return text.removeprefix("\ufeff").encode(), (note,)


def _is_utf_8(content: bytes) -> bool:
    try:
        return content.isascii() or bool(content.decode())
    except UnicodeDecodeError:
        return False


def _layout(origin: str, content: bytes, wanted: Wanted) -> tuple[str, list[Row], Header]:
    """Return the delimiter, the first rows and the header. Spaces are the last resort."""

    def attempt(delimiter: str) -> tuple[str, list[Row], Header]:
        top = list(itertools.islice(_records(content, delimiter), HEADER_WITHIN + 1))
        return delimiter, top, find_header(origin, top[:HEADER_WITHIN], wanted)

    best = max(map(attempt, DELIMITERS), key=lambda found: found[2].merit)
    if len(best[2].cells) < 2 and not best[2].complete:
        return max(best, attempt(" "), key=lambda found: found[2].merit)
    return best


def _has_row_names(content: bytes, header: list[str], below: list[Row]) -> bool:
    """R's `write.table` quotes the header, and leaves the column of row names out of it."""
    longer = all(len(cells) == len(header) + 1 for _, cells in below)
    return (
        longer
        and len({cells[0] for _, cells in below}) == len(below)
        and re.match(rb'"[^\r\n]*[\r\n]+"', content) is not None
        and any(cells[-1] for _, cells in below)
    )


def _records(content: bytes, delimiter: str) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except csv.Error as error:
            too_long = "field limit" in str(error) and reader.line_num == line
            yield line, _Broken(_TOO_LONG if too_long else _UNCLOSED)
        except StopIteration:
            return


def _fitting(
    origin: str, header: list[str], rows: Iterator[Row], doubts: list[str]
) -> Iterator[Row]:
    """Leave out each row whose cells do not fit the header, judged by itself, and say so."""
    misfits = []
    for line, cells in rows:
        if isinstance(cells, _Broken) or not any(map(str.strip, cells)):
            yield line, cells
        elif any(map(str.strip, header[len(cells) :])) or any(cells[len(header) :]):
            misfits.append(line)
        else:
            yield line, [*cells, *[""] * len(header)][: len(header)]
    if misfits:
        doubts.append(
            f"{origin}, line {listing(misfits, 3)}: the row has too many or too few cells, and is "
            "left out."
        )


def _even(origin: str, header: list[str], rows: Iterator[Row]) -> Iterator[Row]:
    """Skip empty rows, and refuse broken and ragged ones."""
    first: Row | None = None
    for line, cells in rows:
        if isinstance(cells, _Broken):
            raise DataError(f"{origin}, line {line}: {cells.fault}")
        if not any(map(str.strip, cells)):
            continue
        first = first or (line, cells)
        # A separator at the end of every row is harmless; one more in a single row shifts cells.
        short = any(map(str.strip, header[len(cells) :]))
        if short or len(cells) != len(first[1]) or any(cells[len(header) :]):
            odd = first if len(cells) == len(header) else (line, cells)
            raise DataError(
                f"{origin}, line {odd[0]}, column {min(len(odd[1]), len(header)) + 1}: the row has "
                f"{len(odd[1])} cells and the header has {len(header)}. Mend the row, or delete "
                "it if it is a note or a footer."
            )
        yield line, cells


def _by_arrow(
    origin: str,
    content: bytes,
    delimiter: str,
    header: list[str],
    first: Row,
    conversion: Conversion,
) -> Sheet | None:
    """Read the rows from `first` on, or return None where they are not all plain and even."""
    line, width = first[0], len(first[1])
    if delimiter == " " or not width or any(map(str.strip, header[width:])):
        return None
    start = next(itertools.islice(_LINE.finditer(content), line - 1, None)).start()
    stop = len(content) - (len(end := content[-4096:]) - len(end.rstrip(b"\r\n")))
    body, quoted = pa.py_buffer(content)[start:stop], content.find(b'"', start) >= 0
    if quoted and not _is_well_quoted(body, delimiter):
        return None
    marks, kinds = conversion.marks, conversion.types(width)
    options = (
        pyarrow.csv.ReadOptions(column_names=list(kinds), block_size=BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=quoted, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=kinds,
            decimal_point=conversion.mark,
            null_values=conversion.blanks,
        ),
    )
    if not (columns := _parse(content, slice(start, stop), options)):
        return None
    texts = {at: column for at, column in enumerate(columns) if at not in marks}
    longest = {at: pc.max(pc.binary_length(column)).as_py() for at, column in texts.items()}
    if any(length > (LONGEST_CELL if at < len(header) else 0) for at, length in longest.items()):
        return None
    spans = np.ones(count := len(columns[0]), np.int64)
    if quoted and _line_breaks(content, start, stop) >= count:
        for column in texts.values():
            spans += pc.count_substring_regex(column, r"\r\n|\r|\n").to_numpy()
    columns += [pa.chunked_array([pa.repeat("", count)]) for _ in header[width:]]
    sheet = Sheet(
        origin, header, line + spans.cumsum() - spans, columns[: len(header)], marks=marks
    )
    return sheet.without_empty_rows() if conversion.kept_all_of(sheet) else None


def _parse(content: bytes, part: slice, options: Sequence[Any]) -> list[Any]:
    """Return the columns, or none if pyarrow cannot read them.

    Its threads let go of the bytes only after it returns, and if Python is exiting by then, the
    process aborts. So this waits for them.
    """
    view, released = memoryview(content)[part], threading.Event()
    weakref.finalize(view, released.set)
    try:
        return list(pyarrow.csv.read_csv(pa.BufferReader(pa.py_buffer(view)), *options).columns)
    except pa.ArrowInvalid:
        return []
    finally:
        del view
        released.wait(RELEASE_SECONDS)


def _line_breaks(content: bytes, start: int, stop: int) -> int:
    feeds, returns = content.count(b"\n", start, stop), content.count(b"\r", start, stop)
    return feeds + returns - (returns and content.count(b"\r\n", start, stop))


def _is_well_quoted(body: pa.Buffer, delimiter: str) -> bool:
    """pyarrow lets a stray quotation mark swallow the rows after it, without a word."""
    ends = rf"{delimiter}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
    offsets = pa.py_buffer(np.array([0, body.size], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body])
    return bool(pc.match_substring_regex(whole, rf"^{cell}(?:[{ends}]{cell})*$")[0].as_py())
