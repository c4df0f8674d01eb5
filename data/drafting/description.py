"""What a site tells about its file, so that an experiment can be drafted without the file."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, ValidationError

from fedpareto.core.errors import UserError, listing
from fedpareto.core.record import Record
from fedpareto.core.spelling import rank, tidy
from fedpareto.data.tables.arrays import Flags, Index
from fedpareto.data.tables.cells import Reading, Sheet
from fedpareto.data.tables.columns import FEW_CATEGORIES, Words, data_rows, read_words
from fedpareto.data.tables.identifiers import (
    Reason,
    could_number_rows,
    is_numeric,
    reason_to_leave_out,
    repeats_people,
)
from fedpareto.data.tables.missing import suspected_code
from fedpareto.data.tables.numbers import Numbers, scan, settle
from fedpareto.data.tables.sheets import open_sheet
from fedpareto.objectives.averages import rows_to_average

FORMAT, MIN_COUNT = 1, 5
FEW_CLASSES, SAMPLE_ROWS, MOST_VALUES, LONGEST_VALUE = 10, 20_000, 1000, 500
Values = Literal["one", "two", "counts", "few", "many"]
Option = Literal["decimal", "missing", "encoding", "sheet"]
OPTIONS: tuple[Option, ...] = get_args(Option)
Count = Annotated[int, Field(ge=0, le=2**40)]


class Spread(Record):
    count: Count
    mean: Annotated[float, Field(ge=-2e30, le=2e30)]
    spread: Annotated[float, Field(ge=0, le=2e30)]


class Column(Record):
    """One column of one site. It holds no value that fewer than `min_count` people share.

    `values` is "counts" for a few whole numbers from 0 up, and "few" for any other few classes.
    A `serial` column could be numbering the rows, and `code` could stand for a missing value.
    `seen` and `ends` stay on the machine that has the file: they are never written.
    """

    name: str
    kind: Literal["number", "category", "empty"]
    values: Values = "one"
    left_out: Reason | None = None
    repeats: bool = False
    numbers: Spread | None = None
    serial: bool = False
    signed: bool = False
    code: FiniteFloat | None = None
    categories: list[str] = Field(default_factory=list)
    seen: list[str] = Field(default_factory=list, exclude=True)
    ends: tuple[float, float] | None = Field(default=None, exclude=True)


class Description(Record):
    """One site's table. `decimal` is the one decimal mark that its numbers show, if any.

    `assumed` has the decimal marks that were taken for columns that leave theirs open.
    """

    format: int
    file: str
    rows: Annotated[Count, Field(ge=1)]
    min_count: Count
    decimal: Literal[".", ","] | None = None
    assumed: list[str] = []
    settings: dict[Option, str | list[str]] = {}
    columns: list[Column]
    notes: list[str] = Field(default_factory=list, exclude=True)


def describe_file(
    file: Path,
    reading: Reading,
    min_count: int = MIN_COUNT,
    labels: tuple[str, ...] = (),
    group: str | None = None,
) -> Description:
    """Describe a table. `labels` help to find it in a workbook, and `group` names each person."""
    sheet = open_sheet(file, [], reading, labels)
    named = [at for at, name in enumerate(sheet.header) if name.strip()]
    counts = Counter(tidy(sheet.header[at]) for at in named)
    named = [at for at in named if not _is_nested(sheet, at) and counts[tidy(sheet.header[at])] < 2]
    first = np.arange(min(len(sheet.lines), SAMPLE_ROWS))
    glance = {at: read_words(sheet, at, first)[0] for at in named}
    numeric = {at for at in named if is_numeric(glance[at])}
    reasons = {at: reason_to_leave_out(sheet.header[at], glance[at], at in numeric) for at in named}
    person = None if group is None else sheet.require(group)
    if person is not None:
        reasons[person] = "an identifier"
    scanned = scan(sheet, [at for at in named if at in numeric and not reasons[at]])
    notes = [*sheet.notes, *sheet.doubts, *settle(sheet, scanned)]
    kept, left_out = data_rows(sheet, scanned)
    notes += left_out
    notes += [
        f"{n} columns are named {name!r}, so they are left out."
        for name, n in counts.items()
        if n > 1
    ]
    notes += _stray_words(sheet, scanned, kept)
    rows = np.flatnonzero(kept)
    personal = (at for at, why in reasons.items() if why in ("an identifier", "people's names"))
    people = {
        at: words.codes
        for at, words in ((at, read_words(sheet, at, rows)[0]) for at in personal)
        if at == person or repeats_people(sheet.header[at], words)
    }
    repeated = [at for at in people if reasons[at] == "an identifier"]
    cover = _Cover(list(people.values()), min_count)
    notes += [
        f"Column {sheet.header[at]!r} names fewer than {min_count} people, so nothing is told of "
        "any column. Rename it if it does not name people."
        for at, codes in people.items()
        if len(np.unique(codes[codes >= 0])) < min_count
    ]
    columns = []
    for at in named:
        name = tidy(sheet.header[at])
        if at in scanned:
            columns.append(_of_numbers(name, sheet, at, scanned[at], rows, cover))
        elif reasons[at] and at in numeric:
            column = Column(name=name, kind="number", values="many", left_out=reasons[at])
            columns.append(column.model_copy(update={"repeats": at in repeated}))
        else:
            column = _of_words(name, read_words(sheet, at, rows)[0], cover, reasons[at])
            columns.append(column.model_copy(update={"repeats": at in repeated}))
    marks = {mark for column in scanned.values() for mark in column.proven}
    given = {key: getattr(reading, key) for key in OPTIONS}
    return Description(
        format=FORMAT,
        file=file.name,
        rows=len(rows),
        min_count=min_count,
        decimal="." if marks == {"."} else "," if marks == {","} else None,
        assumed=sorted({column.assumed for column in scanned.values() if column.assumed}),
        settings={key: value for key, value in given.items() if value},
        columns=columns,
        notes=notes,
    )


def in_words(column: Column) -> str:
    if column.left_out:
        return f"nothing, as it holds {column.left_out}"
    parts = [listing(column.categories, 30)] if column.categories else []
    if told := column.numbers:
        parts.append(f"{told.count:,} values, mean {told.mean:g}, spread {told.spread:g}")
    if column.code is not None:
        parts.append(f"{column.code:.0f} may be a code")
    return "; ".join(parts) or "nothing"


def write_description(description: Description, out: Path) -> None:
    """Only an earlier description is replaced."""
    if out.suffix.lower() != ".json":
        raise UserError(f"A description is JSON; name it {out.with_suffix('.json')}.")
    if out.exists():
        try:
            read_description(out)
        except UserError:
            raise UserError(f"{out} exists and is no description. Choose another --out.") from None
    content = json.dumps(
        description.model_dump(exclude_defaults=True), indent=1, ensure_ascii=False
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(content + "\n", encoding="utf-8")


def read_description(path: Path) -> Description:
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and type(at := content.get("format")) is int and at > FORMAT:
            raise UserError(f"{path} was written by a later release. Upgrade fedpareto.")
        return Description.model_validate_json(json.dumps(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, ValidationError) as error:
        raise UserError(
            f"{path} is no description. A site writes one with `fedpareto describe FILE`."
        ) from error


class _Cover:
    """Tells whether some rows cover enough people, by every identifier that repeats."""

    def __init__(self, people: list[Index], least: int) -> None:
        self._people, self.least = people, least

    def __call__(self, rows: Flags) -> bool:
        counts = (len(np.unique(codes[rows & (codes >= 0)])) for codes in self._people)
        return int(rows.sum()) >= self.least and all(count >= self.least for count in counts)


def _stray_words(sheet: Sheet, scanned: dict[int, Numbers], kept: Flags) -> Iterator[str]:
    for at, column in scanned.items():
        if (stray := column.odd.get("word", False) & kept).any():
            place = sheet.place(at, int(stray.argmax())).removeprefix(f"{sheet.origin}, ")
            yield f"{place} is no number. Correct it, or pass it as --missing."


def _is_nested(sheet: Sheet, at: int) -> bool:
    return bool(sheet.columns[at].type.num_fields)


def _of_words(name: str, words: Words, cover: _Cover, left_out: Reason | None) -> Column:
    if not cover(words.codes >= 0):
        return Column(name=name, kind="empty", left_out=left_out)
    count = len(words.spellings)
    shown = [] if left_out or count > MOST_VALUES else words.spellings
    shown = [
        value if value.isprintable() and len(value) <= LONGEST_VALUE else "" for value in shown
    ]
    common = [value for code, value in enumerate(shown) if value and cover(words.codes == code)]
    more: Values = "few" if count <= FEW_CATEGORIES else "many"
    return Column(
        name=name,
        kind="category",
        values="one" if count == 1 else "two" if count == 2 else more,
        left_out=left_out,
        categories=sorted(common, key=rank),
        seen=sorted(words.spellings[:MOST_VALUES], key=rank),
    )


def _of_numbers(
    name: str, sheet: Sheet, at: int, column: Numbers, rows: Index, cover: _Cover
) -> Column:
    values = column.values[rows]
    if not cover(filled := ~np.isnan(values)):
        return Column(name=name, kind="empty")
    known = values[filled]
    distinct = np.unique(known)
    whole = len(distinct) <= FEW_CLASSES and bool((distinct == distinct.round()).all())
    told: dict[str, object] = {"values": "many"}
    if whole or len(distinct) <= 2:
        told = _of_words(name, read_words(sheet, at, rows)[0], cover, None).__dict__
        if told["values"] == "few" and distinct.tolist() == list(range(len(distinct))):
            told = told | {"values": "counts"}
    code = suspected_code(distinct)
    return Column.model_validate(
        told
        | {
            "name": name,
            "kind": "number",
            "numbers": _spread(values, cover),
            "serial": not column.units and not column.two_ways and could_number_rows(known),
            "signed": cover(values < 0),
            "code": code if code is not None and cover(values == code) else None,
            "ends": (float(distinct[0]), float(distinct[-1])),
        }
    )


def _spread(values: NDArray[np.float64], cover: _Cover) -> Spread | None:
    counted = rows_to_average(values, cover.least, cover)
    if counted is None:
        return None
    known, filled = values[counted], ~np.isnan(values)
    return Spread(count=int(filled.sum()), mean=_short(known.mean()), spread=_short(known.std()))


def _short(value: float) -> float:
    return float(f"{value:.6g}")
