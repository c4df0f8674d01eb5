"""A table as every kind of file gives it: a header above columns of cells."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpareto.core.errors import DataError, suggest
from fedpareto.core.spelling import normalized_name, tidy

from .arrays import Flags, Index, as_arrow, flags, values_of
from .reading import Reading

MAX_BYTES = 2**30
MOST_COLUMNS, LONGEST_CELL = 100_000, 1_000_000
MOST_TYPED_CELLS = 250_000_000
BATCH_CELLS = 200_000

Row = tuple[int, list[str]]
"""A line's number in the file, and its cells."""


@dataclass(frozen=True)
class Sheet:
    """A table with one Arrow column for each name in its header, and each row's line in the file.

    `typed` flags the cells of a column that a workbook stores as numbers. `gaps` says why some
    cells of a column only seem blank. `notes` and `warnings` are as in a `Table`. With
    `only_data`, no row is taken for a total or a note. `marks` has the decimal mark of each column
    that was converted while its text was read; that of whole numbers is "".

    The last three are what the file states of some columns: which are `hidden`, which are pandas'
    `index`, and the `value_labels` of their codes.
    """

    origin: str
    header: list[str]
    lines: Index
    columns: list[Any]
    reading: Reading = field(default_factory=Reading)
    delimiter: str = ","
    typed: dict[int, Flags] = field(default_factory=dict)
    gaps: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    only_data: bool = False
    marks: dict[int, str] = field(default_factory=dict)
    hidden: frozenset[int] = frozenset()
    index: frozenset[int] = frozenset()
    value_labels: dict[int, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def of_rows(cls, origin: str, header: list[str], rows: Iterable[Row], reading: Reading) -> Self:
        rows, lines, chunks = iter(rows), list[int](), [list[Any]() for _ in header]
        while batch := list(itertools.islice(rows, max(BATCH_CELLS // len(header), 100))):
            lines += [line for line, _ in batch]
            columns = itertools.zip_longest(*(cells for _, cells in batch), fillvalue="")
            padded = itertools.chain(columns, itertools.repeat([""] * len(batch)))
            for parts, cells in zip(chunks, padded, strict=False):
                parts.append(pa.array(cells, pa.string()))
        whole = [pa.chunked_array(parts, pa.string()) for parts in chunks]
        return cls(origin, header, np.array(lines, np.int64), whole, reading)

    def find(self, name: str) -> int | None:
        """Return a column's position. Letter case counts only where it tells two columns apart."""
        found = self._positions.get(normalized_name(name), [])
        if len(found) > 1:
            found = [at for at in found if tidy(self.header[at]) == tidy(name)] or found
        if len(found) > 1:
            raise DataError(f"{self.origin} has {len(found)} columns named {name!r}; keep one.")
        return found[0] if found else None

    def missing_marks(self, at: int) -> list[str]:
        """Return what `data.missing` says stands for a missing value in a column."""
        return [*self.reading.missing, *self._missing_by_place.get(at, ())]

    def declared_categories(self, at: int) -> Sequence[str]:
        return self._categories_by_place.get(at, ())

    def require(self, name: str) -> int:
        if (position := self.find(name)) is None:
            raise DataError(f"{self.origin} has no column {name!r}.{suggest(name, self.header)}")
        return position

    def text(self, at: int, rows: Index | None = None) -> Any:
        """Return a column, or some rows of it, as one Arrow array of text without nulls."""
        column = self.columns[at] if rows is None else self.columns[at].take(as_arrow(rows))
        try:
            text = _as_text(column)
        except pa.ArrowException as error:
            raise DataError(
                f"{self.origin}, column {self.header[at]!r}: it holds {column.type}, which is "
                "neither numbers nor text."
            ) from error
        return (text.fill_null("") if text.null_count else text).combine_chunks()

    def stored_numbers(self, at: int) -> Flags:
        """Flag the cells that the file stores as numbers, whose point is always a decimal point."""
        kind = self.columns[at].type
        numeric = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        return self.typed.get(at, np.full(len(self.lines), numeric))

    def rows(self) -> Iterator[list[str]]:
        step = max(BATCH_CELLS // len(self.header), 100)
        readable = [self.is_readable(at) for at in range(len(self.header))]
        for start in range(0, len(self.lines), step):
            part = replace(self, columns=[column.slice(start, step) for column in self.columns])
            blank = [""] * len(part.columns[0])
            cells = (part.text(at).to_pylist() if own else blank for at, own in enumerate(readable))
            yield from map(list, zip(*cells, strict=True))

    def blank_rows(self, columns: Iterable[int]) -> Index:
        """Return the rows that have nothing in any of these columns."""
        rows = np.arange(len(self.lines))
        for at in sorted(columns, key=lambda at: at not in self.marks):  # the quickest first
            if not len(rows):
                break
            if at in self.marks:
                rows = rows[flags(self.columns[at].is_null().combine_chunks())[rows]]
            else:
                text = pc.utf8_trim_whitespace(
                    self.text(at, rows if len(rows) < len(self.lines) else None)
                )
                rows = rows[values_of(pc.binary_length(text), np.int64) == 0]
        return rows

    def without_empty_rows(self) -> "Sheet":
        if not len(empty := self.blank_rows(range(len(self.header)))):
            return self
        kept = np.ones(len(self.lines), bool)
        kept[empty] = False
        return self.select(kept)

    def select(self, kept: Flags) -> "Sheet":
        mask = pa.array(kept)
        return replace(
            self,
            lines=self.lines[kept],
            columns=[column.filter(mask) for column in self.columns],
            typed={at: typed[kept] for at, typed in self.typed.items()},
        )

    def place(self, at: int, row: int) -> str:
        """Name a cell and quote it, for a message that stays on this machine."""
        cell = self.text(at, np.array([row]))[0].as_py()
        shown = self.reading.quote(cell)
        return f"{self.origin}, line {self.lines[row]}, column {self.header[at]!r}: {shown}"

    def is_readable(self, at: int) -> bool:
        column = self.columns[at]
        return _is_plain(column.type) and not has_other_bytes(column)

    @cached_property
    def _missing_by_place(self) -> dict[int, list[str]]:
        return self._by_place(self.reading.missing_by_column)

    @cached_property
    def _categories_by_place(self) -> dict[int, list[str]]:
        return self._by_place(self.reading.categories)

    def _by_place(self, by_name: Mapping[str, Sequence[str]]) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for name, values in by_name.items():
            if (at := self.find(name)) is not None:
                found.setdefault(at, []).extend(values)
        return found

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            positions.setdefault(normalized_name(name), []).append(at)
        return positions


def has_other_bytes(column: Any) -> bool:
    """Whether a binary column has a cell that is not UTF-8."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if "binary" not in str(kind) or not _is_plain(kind):
        return False
    try:
        column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return True
    return False


def _is_plain(kind: Any) -> bool:
    """An extension, such as pandas' periods, stores numbers that mean something else."""
    return not kind.num_fields and not isinstance(kind, pa.BaseExtensionType)


def _as_text(column: Any) -> Any:
    """A whole number is written in full, as it would be in a column of integers."""
    if not _is_plain(column.type):
        raise pa.ArrowTypeError
    text = column.cast(pa.large_string())
    if pa.types.is_decimal(column.type):
        return pc.replace_substring_regex(text, r"^0E.*", "0")
    if column.type not in (pa.float32(), pa.float64()):
        return text
    is_exact = pc.less(pc.abs(column), 2.0**53)
    is_whole = pc.and_(pc.equal(pc.floor(column), column), is_exact)
    is_long = pc.and_(pc.and_not(is_exact, is_whole), pc.greater(pc.abs(column), 1e10))
    if pc.any(is_long).as_py():  # pyarrow writes these with an exponent, and Python does not
        in_full = [None if own is None else repr(own) for own in column.to_pylist()]
        text = pc.if_else(is_long, pa.array(in_full, text.type), text)
    return pc.if_else(is_whole, column.cast(pa.int64(), safe=False).cast(text.type), text)


def refuse_if_many_cells(origin: object, rows: int, columns: int) -> None:
    refuse_if_wide(origin, columns)
    if rows * columns > MOST_TYPED_CELLS:
        raise DataError(
            f"{origin} holds {rows * columns:,} cells, over the limit of {MOST_TYPED_CELLS:,}. "
            "Leave out unused columns, or load it through data.factory."
        )


def refuse_if_large(origin: object, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{origin} holds {size:,} bytes, over the limit of 1 GiB for a table. Leave out unused "
            "columns, or load it through data.factory."
        )


def refuse_if_wide(origin: object, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"{origin} has {columns:,} columns, over the limit of {MOST_COLUMNS:,}. Leave out "
            "unused ones."
        )
