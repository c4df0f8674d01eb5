"""CSV and its kin. pyarrow reads the rows; Python's reader takes those that it cannot."""

import codecs
import csv
import io
import itertools
import re
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name, rank

from .cells import LONGEST_CELL, Row, Sheet, refuse_if_large
from .conversion import Conversion, conversions
from .headers import HEADER_WITHIN, Header, Wanted, find_header, require_header
from .identifiers import names_a_key
from .reading import Reading

DELIMITERS = ",;\t|"
BLOCK_BYTES = 2**21
LARGE_BYTES = 2**22
RELEASE_SECONDS = 1
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")
_UNCLOSED = 'a quotation mark (") is not closed properly.'
_TOO_LONG = f"a cell is longer than the limit of {LONGEST_CELL:,} characters."
_SET_ENCODING = "Name the file's encoding in data.encoding, or save it as CSV in UTF-8."


@dataclass(frozen=True)
class _Text:
    """A file's text in UTF-8, with the notes and warnings about how it was decoded."""

    content: bytes
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Top:
    """A file's first rows as one delimiter splits them, and the header among them."""

    delimiter: str
    rows: list[Row]
    header: Header


@dataclass(frozen=True)
class _Body:
    """What lies below the header. `sample` holds its first rows that are not empty."""

    origin: str
    content: bytes
    delimiter: str
    names: list[str]
    sample: list[Row]


class _Broken(list[str]):
    """Stands for the cells of a record that cannot be read. Above the header that is harmless."""

    def __init__(self, fault: str) -> None:
        self.fault = fault


def read_delimited(path: Path, wanted: Wanted, reading: Reading, numeric: Collection[str]) -> Sheet:
    """Read a text table. `numeric` has the normalized names of columns read only as numbers."""
    refuse_if_large(path, path.stat().st_size)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    origin = str(path)
    text = _decode_as_declared(path, reading) if reading.strict else _decode(path, reading)
    top = _best_top(origin, text.content, wanted)
    require_header(origin, top.header, wanted, text.notes)
    body = _body_below(top, origin, text.content)

    warnings = list(text.warnings)
    if _may_have_row_names(body):
        doubt = (
            f"{origin}: each row has one more cell than the header, and the last is blank. If the "
            "first holds row names, as R writes them, give that column a name in the header. If "
            "not, add a separator at the header's end."
        )
        warnings.append(reading.refuse_rows(doubt))
    sheet = _fastest_reading(body, reading, numeric)
    if sheet is None:
        records = _records(text.content, top.delimiter, width=len(body.names))
        rows: Iterator[Row] = itertools.islice(records, top.header.at + 1, None)
        if reading.forgives:
            rows = _without_bad_rows(body, rows, warnings)
        sheet = Sheet.of_rows(origin, body.names, _checked_rows(body, rows), reading)
    return replace(
        sheet, reading=reading, delimiter=top.delimiter, notes=text.notes, warnings=tuple(warnings)
    )


def _decode(path: Path, reading: Reading) -> _Text:
    """Decode by the byte-order mark, or else as UTF-8, or else as `data.encoding`.

    UTF-8 comes first because all sites share that key, and only some may need it.
    """
    from bs4.dammit import UnicodeDammit

    if not path.stat().st_size:
        return _Text(b"")
    other = codecs.lookup(reading.encoding or "cp1252").name
    # UTF-16 without a byte-order mark can pass for UTF-8.
    encodings = [other] if other.endswith(("-le", "-be")) else ["utf-8", other]
    found = UnicodeDammit(path.read_bytes(), user_encodings=encodings)

    if found.detector.sniffed_encoding:
        encodings = [found.detector.sniffed_encoding]
    # Where none of these fits, the library goes on to guess.
    if found.original_encoding not in encodings or found.contains_replacement_characters:
        raise DataError(f"{path} is no text table in {' or '.join(encodings)}. {_SET_ENCODING}")
    text = found.unicode_markup or ""
    _refuse_binary(path, text)
    if found.original_encoding == "utf-8":
        return _Text(found.markup)
    note = f"It is read as {found.original_encoding}. If letters look wrong, set data.encoding."
    return _Text(text.encode(), notes=(note,))


def _decode_as_declared(path: Path, reading: Reading) -> _Text:
    """Decode as `data.encoding` says, so that no row decides how the others are read."""
    encoding = reading.encoding or "UTF-8"
    try:
        text = path.read_bytes().decode(encoding, "replace" if reading.forgives else "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: this is not {encoding}. {_SET_ENCODING}") from None

    warnings = []
    if not reading.forgives:
        _refuse_binary(path, text)
    else:
        unreadable = re.search("[\0\ufffd]", text)
        if unreadable:
            line = text.count("\n", 0, unreadable.start()) + 1
            warnings.append(f"{path}, line {line}: this is not {encoding}. {_SET_ENCODING}")
    notes = []
    if reading.encoding:
        notes.append(f"It is read as {encoding}, as data.encoding says.")
    return _Text(text.removeprefix("\ufeff").encode(), tuple(notes), tuple(warnings))


def _refuse_binary(path: Path, text: str) -> None:
    if "\0" in text:
        raise DataError(f"{path} is no text table. {_SET_ENCODING}")


def _best_top(origin: str, content: bytes, wanted: Wanted) -> _Top:
    """Choose the delimiter that gives the best header. Spaces are the last resort."""

    def split_by(delimiter: str) -> _Top:
        rows = list(itertools.islice(_records(content, delimiter), HEADER_WITHIN + 1))
        return _Top(delimiter, rows, find_header(origin, rows[:HEADER_WITHIN], wanted))

    best = max(map(split_by, DELIMITERS), key=lambda top: top.header.merit)
    if len(best.header.cells) < 2 and not best.header.complete:
        return max(best, split_by(" "), key=lambda top: top.header.merit)
    return best


def _body_below(top: _Top, origin: str, content: bytes) -> _Body:
    below = top.rows[top.header.at + 1 :]
    sample = [
        (line, cells) for line, cells in below if isinstance(cells, _Broken) or _has_text(cells)
    ]
    names = top.header.cells
    if _has_row_names(content, names, sample):
        names = ["", *names]
    return _Body(
        origin=origin, content=content, delimiter=top.delimiter, names=names, sample=sample
    )


def _has_row_names(content: bytes, names: list[str], sample: list[Row]) -> bool:
    """R's `write.table` quotes the header, and leaves the column of row names out of it."""
    longer = [cells for _, cells in sample if len(cells) == len(names) + 1]
    keys = len({cells[0] for cells in longer})
    odd_rows = len(sample) - keys  # ragged, or with another's name
    return (
        odd_rows < keys
        and odd_rows <= 1 + len(sample) // 10
        and _is_quoted_as_in_r(content)
        and any(cells[-1] for cells in longer)
    )


def _may_have_row_names(body: _Body) -> bool:
    """Row names and a blank last column look just like a separator at the end of each row."""
    if len(body.sample) < 2 or not _has_one_more_key(body.names, body.sample):
        return False
    if any(cells[-1] for _, cells in body.sample) or names_a_key(body.names[0]):
        return False
    firsts = [cells[0] for _, cells in body.sample]
    count_up = all(map(str.isdecimal, firsts)) and firsts == sorted(firsts, key=rank)
    return count_up or _is_quoted_as_in_r(body.content)


def _has_one_more_key(names: list[str], sample: list[Row]) -> bool:
    """Whether each row has one more cell than the header, and no two begin alike."""
    is_longer = all(len(cells) == len(names) + 1 for _, cells in sample)
    return is_longer and len({cells[0] for _, cells in sample}) == len(sample)


def _is_quoted_as_in_r(content: bytes) -> bool:
    return re.match(rb'"[^\r\n]*[\r\n]+"', content) is not None


def _has_text(cells: list[str]) -> bool:
    """Whether any cell holds more than white space."""
    return any(map(str.strip, cells))


def _records(content: bytes, delimiter: str, width: int = 0) -> Iterator[Row]:
    """Yield each record. A broken one takes only its first line, so that it swallows no others.

    Two stray quotation marks look like one cell of many lines. They show by a line between them
    that has a row's `width`.
    """
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    given_back: deque[str] = deque()
    taken: list[str] = []

    def take_line() -> str:
        taken.append(given_back.popleft() if given_back else lines.readline())
        return taken[-1]

    line = 1
    while True:
        source = iter(take_line, "")
        try:
            for cells in csv.reader(
                source, delimiter=delimiter, strict=True, skipinitialspace=True
            ):
                if width > 1 and any(own.count(delimiter) == width - 1 for own in taken[1:-1]):
                    raise csv.Error(_UNCLOSED)
                yield line, cells
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            too_long = "field limit" in str(error) and len(taken) == 1
            yield line, _Broken(_TOO_LONG if too_long else _UNCLOSED)
            line += 1
            given_back.extendleft(reversed(taken[1:]))
            taken.clear()
        else:
            return


def _is_ragged(cells: list[str], names: list[str]) -> bool:
    """Whether a row lacks a named column, or has a value beyond the last column."""
    return _has_text(names[len(cells) :]) or any(cells[len(names) :])


def _without_bad_rows(body: _Body, rows: Iterator[Row], warnings: list[str]) -> Iterator[Row]:
    """Leave out each broken or ragged row, judged by itself, and warn of it."""
    width = len(body.names)
    bad = []
    for line, cells in rows:
        if isinstance(cells, _Broken):
            bad.append(line)
        elif not _has_text(cells):
            continue
        elif _is_ragged(cells, body.names):
            bad.append(line)
        else:
            padded = cells + [""] * width
            yield line, padded[:width]
    if bad:
        warnings.append(
            f"{body.origin}, line {listing(bad, 3)}: the row has too many or too few cells, an "
            "unclosed quotation mark or too long a cell, and is left out."
        )


def _checked_rows(body: _Body, rows: Iterator[Row]) -> Iterator[Row]:
    """Skip empty rows, and refuse broken and ragged ones."""
    first: Row | None = None
    for line, cells in rows:
        if isinstance(cells, _Broken):
            raise DataError(f"{body.origin}, line {line}: {cells.fault}")
        if not _has_text(cells):
            continue
        first = first or (line, cells)
        # A separator at the end of every row is harmless; one more in a single row shifts cells.
        if _is_ragged(cells, body.names) or len(cells) != len(first[1]):
            culprit = first if len(cells) == len(body.names) else (line, cells)
            raise _ragged_row_error(body, culprit)
        yield line, cells


def _ragged_row_error(body: _Body, row: Row) -> DataError:
    line, cells = row
    column = min(len(cells), len(body.names)) + 1
    return DataError(
        f"{body.origin}, line {line}, column {column}: the row has {len(cells)} cells and the "
        f"header has {len(body.names)}. Mend the row, or delete it if it is a note or a footer."
    )


def _fastest_reading(body: _Body, reading: Reading, numeric: Collection[str]) -> Sheet | None:
    """Read with pyarrow, converting as many numbers on the way as it can. None if it cannot."""
    if not body.sample:
        return None
    attempts: list[Conversion] = []
    if len(body.content) > LARGE_BYTES and not reading.strict:
        rows = [cells for _, cells in body.sample]
        names = body.names[: len(rows[0])]
        places = [at for at, name in enumerate(names) if normalized_name(name) in numeric]
        attempts += conversions(body.content, rows=rows, numeric=places, reading=reading)
    for conversion in [*attempts, Conversion()]:
        sheet = _by_arrow(body, conversion)
        if sheet is not None:
            return sheet
    return None


def _by_arrow(body: _Body, conversion: Conversion) -> Sheet | None:
    """Read the rows, or return None where they are not all plain and of one width."""
    first_line, first_cells = body.sample[0]
    width = len(first_cells)
    if body.delimiter == " " or not width or _has_text(body.names[width:]):
        return None
    span = _span_from(first_line, body.content)
    quoted = body.content.find(b'"', span.start) >= 0
    if quoted and not _is_well_quoted(pa.py_buffer(body.content)[span], body.delimiter):
        return None

    options = _arrow_options(conversion, width=width, delimiter=body.delimiter, quoted=quoted)
    columns = _parse(body.content, span, options)
    if not columns:
        return None
    marks = conversion.marks
    texts = {at: column for at, column in enumerate(columns) if at not in marks}
    for at, column in texts.items():
        limit = LONGEST_CELL if at < len(body.names) else 0
        if pc.max(pc.binary_length(column)).as_py() > limit:
            return None

    count = len(columns[0])
    lines_per_row = np.ones(count, np.int64)
    if quoted and _line_breaks(body.content, span) >= count:
        other = rf"[^{body.delimiter}\r\n]*"
        whole_row = rf"[\r\n]{other}([{body.delimiter}]{other}){{{min(width - 1, 1000)},}}[\r\n]"
        for column in texts.values():
            if pc.any(pc.match_substring_regex(column, whole_row)).as_py():
                return None
            lines_per_row += pc.count_substring_regex(column, r"\r\n|\r|\n").to_numpy()
    columns += [pa.chunked_array([pa.repeat("", count)]) for _ in body.names[width:]]
    sheet = Sheet(
        origin=body.origin,
        header=body.names,
        lines=first_line + lines_per_row.cumsum() - lines_per_row,
        columns=columns[: len(body.names)],
        marks=marks,
    )
    return sheet.without_empty_rows() if conversion.kept_all_of(sheet) else None


def _span_from(line: int, content: bytes) -> slice:
    """Return where the text from a line on lies, without the line breaks at its end."""
    start = next(itertools.islice(_LINE.finditer(content), line - 1, None)).start()
    tail = content[-4096:]
    trailing_breaks = len(tail) - len(tail.rstrip(b"\r\n"))
    return slice(start, len(content) - trailing_breaks)


def _arrow_options(
    conversion: Conversion, *, width: int, delimiter: str, quoted: bool
) -> dict[str, Any]:
    types = conversion.types(width)
    return {
        "read_options": pyarrow.csv.ReadOptions(column_names=list(types), block_size=BLOCK_BYTES),
        "parse_options": pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=quoted, ignore_empty_lines=False
        ),
        "convert_options": pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            decimal_point=conversion.mark,
            null_values=conversion.blanks,
        ),
    }


def _parse(content: bytes, span: slice, options: Mapping[str, Any]) -> list[Any]:
    """Return the columns, or none if pyarrow cannot read them.

    Its threads let go of the bytes only after it returns, and if Python is exiting by then, the
    process aborts. So this waits for them.
    """
    view = memoryview(content)[span]
    released = threading.Event()
    weakref.finalize(view, released.set)
    try:
        return list(pyarrow.csv.read_csv(pa.BufferReader(pa.py_buffer(view)), **options).columns)
    except pa.ArrowInvalid:
        return []
    finally:
        del view
        released.wait(RELEASE_SECONDS)


def _line_breaks(content: bytes, span: slice) -> int:
    feeds = content.count(b"\n", span.start, span.stop)
    returns = content.count(b"\r", span.start, span.stop)
    if not returns:
        return feeds
    return feeds + returns - content.count(b"\r\n", span.start, span.stop)


def _is_well_quoted(text: pa.Buffer, delimiter: str) -> bool:
    """pyarrow lets a stray quotation mark swallow the rows after it, without a word."""
    ends = rf"{delimiter}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
    offsets = pa.py_buffer(np.array([0, text.size], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, text])
    return bool(pc.match_substring_regex(whole, rf"^{cell}(?:[{ends}]{cell})*$")[0].as_py())
