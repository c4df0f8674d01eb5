"""What a site tells about its file, so that an experiment can be drafted without the file."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import Field, FiniteFloat, ValidationError

from fedpareto.core.errors import UserError, listing
from fedpareto.core.record import Record
from fedpareto.core.schema import MOST_CATEGORIES
from fedpareto.core.spelling import rank, tidy
from fedpareto.data.tables.arrays import Flags, Index
from fedpareto.data.tables.cells import Reading, Sheet
from fedpareto.data.tables.columns import FEW_CATEGORIES, Reason, Words, data_rows, read_words
from fedpareto.data.tables.identifiers import could_number_rows
from fedpareto.data.tables.missing import suspected_code
from fedpareto.data.tables.numbers import Numbers, scan, settle
from fedpareto.data.tables.profile import ColumnProfile, Cover
from fedpareto.data.tables.screening import NAMING_PEOPLE, readable_columns, repeating, screen
from fedpareto.data.tables.sheets import open_sheet

FORMAT = 1
MIN_COUNT = 5
FEW_CLASSES = 10
Values = Literal["one", "two", "counts", "few", "many"]
Option = Literal["decimal", "missing", "encoding", "sheet"]
OPTIONS: tuple[Option, ...] = get_args(Option)
Count = Annotated[int, Field(ge=0, le=2**40)]


class Spread(Record):
    count: Count
    mean: Annotated[float, Field(ge=-2e30, le=2e30)]
    spread: Annotated[float, Field(ge=0, le=2e30)]

    @property
    def squares(self) -> float:
        return self.count * self.spread**2


class Column(Record):
    """One column of one site: its `ColumnProfile`, rounded, and hints at its kind.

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


class TableDescription(Record):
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
) -> TableDescription:
    """Describe a table. `labels` help to find it in a workbook, and `group` names each person."""
    sheet = open_sheet(file, [], reading, labels)
    counts = Counter(tidy(name) for name in sheet.header if name.strip())
    screenings = {at: screen(sheet, at) for at in readable_columns(sheet)}
    named = [at for at in screenings if counts[tidy(sheet.header[at])] < 2]
    numeric = {at for at in named if screenings[at].is_numeric}
    reasons = {at: screening.reason for at, screening in screenings.items()}
    person = None if group is None else sheet.require(group)
    if person is not None:
        reasons[person] = "an identifier"
    scanned = scan(sheet, [at for at in named if at in numeric and not reasons[at]])
    notes = [*sheet.notes, *sheet.warnings, *settle(sheet, scanned)]
    kept, left_out = data_rows(sheet, scanned)
    notes += left_out
    notes += [
        f"{n} columns are named {name!r}, so they are left out."
        for name, n in counts.items()
        if n > 1
    ]
    notes += _stray_words(sheet, scanned, kept)
    rows = np.flatnonzero(kept)
    identifiers = {
        sheet.header[at]: read_words(sheet, at, rows)[0]
        for at, reason in reasons.items()
        if reason in NAMING_PEOPLE
    }
    people = repeating(identifiers)
    if person is not None:
        people[sheet.header[person]] = identifiers[sheet.header[person]].codes
    cover = Cover(min_count, list(people.values()))
    notes += [
        f"Column {name!r} names fewer than {min_count} people, so nothing is told of any column. "
        "Rename it if it does not name people."
        for name, codes in people.items()
        if len(np.unique(codes[codes >= 0])) < min_count
    ]
    columns = []
    for at in named:
        name = tidy(sheet.header[at])
        if at in scanned:
            column = _of_numbers(sheet, at, scanned[at], rows=rows, cover=cover)
        elif at in numeric:
            column = Column(name=name, kind="number", values="many", left_out=reasons[at])
        else:
            column = _of_words(name, read_words(sheet, at, rows)[0], cover, reason=reasons[at])
        repeats = reasons[at] == "an identifier" and sheet.header[at] in people
        columns.append(column.model_copy(update={"repeats": repeats}))
    marks = {mark for column in scanned.values() for mark in column.proven}
    given = {key: getattr(reading, key) for key in OPTIONS}
    return TableDescription(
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


def write_description(description: TableDescription, out: Path) -> None:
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


def read_description(path: Path) -> TableDescription:
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and type(at := content.get("format")) is int and at > FORMAT:
            raise UserError(f"{path} was written by a later release. Upgrade fedpareto.")
        return TableDescription.model_validate_json(json.dumps(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, ValidationError) as error:
        raise UserError(
            f"{path} is no description. A site writes one with `fedpareto describe FILE`."
        ) from error


def _stray_words(sheet: Sheet, scanned: dict[int, Numbers], kept: Flags) -> Iterator[str]:
    for at, column in scanned.items():
        if (stray := column.odd.get("word", False) & kept).any():
            place = sheet.place(at, int(stray.argmax())).removeprefix(f"{sheet.origin}, ")
            yield f"{place} is no number. Correct it, or pass it as --missing."


def _of_words(name: str, words: Words, cover: Cover, *, reason: Reason | None = None) -> Column:
    profile = ColumnProfile.of(np.flatnonzero(words.codes >= 0), cover, words=words, reason=reason)
    if not profile.is_covered:
        return Column(name=name, kind="empty", left_out=reason)
    return Column(
        name=name,
        kind="category",
        values=_how_many(len(words.spellings)),
        left_out=reason,
        categories=[value for value in profile.categories if value.isprintable()],
        seen=sorted(words.spellings[:MOST_CATEGORIES], key=rank),
    )


def _how_many(values: int) -> Values:
    if values == 1:
        return "one"
    if values == 2:
        return "two"
    return "few" if values <= FEW_CATEGORIES else "many"


def _of_numbers(sheet: Sheet, at: int, column: Numbers, *, rows: Index, cover: Cover) -> Column:
    name = tidy(sheet.header[at])
    values = column.values[rows]
    filled = np.flatnonzero(~np.isnan(values))
    profile = ColumnProfile.of(filled, cover, numbers=values)
    if not profile.is_covered:
        return Column(name=name, kind="empty")
    distinct = np.unique(values[filled])
    are_codes = len(distinct) <= FEW_CLASSES and bool((distinct == distinct.round()).all())
    told: dict[str, object] = {"values": "many"}
    if are_codes or len(distinct) <= 2:
        told = dict(_of_words(name, read_words(sheet, at, rows)[0], cover))
        if told["values"] == "few" and distinct.tolist() == list(range(len(distinct))):
            told["values"] = "counts"
    if profile.moments:
        told["numbers"] = Spread(
            count=profile.moments.count,
            mean=_short(profile.moments.mean),
            spread=_short(profile.moments.spread),
        )
    code = suspected_code(distinct)
    if code is not None and cover(np.flatnonzero(values == code)):
        told["code"] = code
    is_plain = not column.units and not column.two_ways
    told |= {
        "name": name,
        "kind": "number",
        "serial": is_plain and could_number_rows(values[filled]),
        "signed": cover(np.flatnonzero(values < 0)),
        "ends": (float(distinct[0]), float(distinct[-1])),
    }
    return Column.model_validate(told)


def _short(value: float) -> float:
    return float(f"{value:.6g}")
