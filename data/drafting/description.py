"""What a site tells about its file, so that an experiment can be drafted without the file."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import Field, FiniteFloat

from fedpareto.core import migrations
from fedpareto.core.errors import UserError, listing
from fedpareto.core.record import Record
from fedpareto.core.schema import MOST_CATEGORIES
from fedpareto.core.spelling import normalized_name, rank, tidy
from fedpareto.data.tables.arrays import Flags, Index
from fedpareto.data.tables.cells import Sheet
from fedpareto.data.tables.columns import data_rows, read_words
from fedpareto.data.tables.giveaways import sample_of
from fedpareto.data.tables.identifiers import could_number_rows
from fedpareto.data.tables.missing import says_unknown, suspected_code
from fedpareto.data.tables.numbers import Numbers, scan, settle
from fedpareto.data.tables.profile import ColumnProfile, Cover
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.screening import (
    NAMING_PEOPLE,
    readable_columns,
    repeating,
    screen_for_draft,
)
from fedpareto.data.tables.sheets import open_sheet
from fedpareto.data.tables.table import FEW_CATEGORIES, Reason, Table, Words

FORMAT = 2
MIN_COUNT = 5
FEW_CLASSES = 10
Values = Literal["one", "two", "counts", "few", "many"]
Option = Literal["decimal", "missing", "encoding", "sheet", "hidden_rows"]
OPTIONS: tuple[Option, ...] = get_args(Option)
Count = Annotated[int, Field(ge=0, le=2**40)]
_VALUES_IN_WORDS: dict[Values, str] = {
    "one": "one value",
    "two": "two values",
    "counts": "a few counts from 0 up",
    "few": "a few values",
    "many": "many values",
}


class Spread(Record):
    count: Count
    mean: Annotated[float, Field(ge=-2e30, le=2e30)]
    spread: Annotated[float, Field(ge=0, le=2e30)]

    @property
    def squares(self) -> float:
        return self.count * self.spread**2


class Column(Record):
    """One column of one site: its kind, and its common categories.

    `values` is "counts" for a few whole numbers from 0 up, and "few" for any other few classes.
    A `serial` column could be numbering the rows. An identifier that `repeats` names about so many
    `people`. `unknown` has the file's value labels that say that there is no value, and `values`
    does not count those.

    The last three fields stay on the machine that has the file, and are never written. Among them,
    `code` could stand for a missing value.
    """

    name: str
    kind: Literal["number", "category", "empty"]
    values: Values = "one"
    left_out: Reason | None = None
    repeats: bool = False
    people: Count = 0
    serial: bool = False
    categories: list[str] = Field(default_factory=list)
    unknown: list[str] = Field(default_factory=list)
    numbers: Spread | None = Field(default=None, exclude=True)
    code: FiniteFloat | None = Field(default=None, exclude=True)
    seen: list[str] = Field(default_factory=list, exclude=True)


class TableDescription(Record):
    """One site's table. Its `rows` are rounded when it is written.

    `decimal` is the one decimal mark that its numbers show, if any. `assumed` has the decimal marks
    that were taken for columns that leave theirs open.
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
    return examine_file(file, reading, min_count=min_count, labels=labels, group=group)[0]


def examine_file(
    file: Path,
    reading: Reading,
    *,
    min_count: int = MIN_COUNT,
    labels: tuple[str, ...] = (),
    group: str | None = None,
) -> tuple[TableDescription, Table]:
    """Return a table's description, and a sample of its rows, which must stay on this machine."""
    sheet = open_sheet(file, [], reading, labels)
    counts = Counter(tidy(name) for name in sheet.header if name.strip())
    screenings = screen_for_draft(sheet, readable_columns(sheet))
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
    notes += [
        f"Column {name!r} holds {sheet.columns[at].type}, which is neither numbers nor text."
        for at, name in enumerate(sheet.header)
        if not sheet.is_readable(at)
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
    picked = sample_of(rows)
    sample = Table(sheet.origin, sheet.lines[picked], numbers={}, words={})
    for at in named:
        name = tidy(sheet.header[at])
        if at in scanned:
            sample.numbers[name] = scanned[at].values[picked]
        elif not reasons[at]:
            sample.words[name], _ = read_words(sheet, at, picked)
        if at in scanned:
            column = _of_numbers(sheet, at, scanned[at], rows=rows, cover=cover)
        elif at in numeric:
            column = Column(name=name, kind="number", values="many", left_out=reasons[at])
        else:
            column = _of_words(sheet, at, rows=rows, cover=cover, reason=reasons[at])
        if reasons[at] == "an identifier" and sheet.header[at] in people:
            count = rough(len(np.unique(people[sheet.header[at]])))
            column = column.model_copy(update={"repeats": True, "people": count})
        columns.append(column)
    marks = {mark for column in scanned.values() for mark in column.proven}
    given = {key: getattr(reading, key) for key in OPTIONS}
    description = TableDescription(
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
    return description, sample


def rough(count: int) -> int:
    """Round a size to one digit, so that it says next to nothing of any one row."""
    return int(float(f"{count:.1g}"))


def in_words(column: Column) -> str:
    """Say all that a description has of a column, beside its name and its kind."""
    parts = [f"it holds {column.left_out}"] if column.left_out else []
    if column.kind != "empty":
        parts.append(_VALUES_IN_WORDS[column.values])
    if column.repeats:
        parts.append(f"some rows have the same, and there are about {column.people:,}")
    if column.serial:
        parts.append("no value repeats")
    if column.categories:
        parts.append(listing(column.categories, len(column.categories)))
    if column.unknown:
        parts.append(f"labelled as unknown: {listing(column.unknown, len(column.unknown))}")
    return "; ".join(parts) or "nothing"


def about_the_file(description: TableDescription) -> str:
    """Say all that a description has beside its columns."""
    parts = [f"the file's name, {description.file}"]
    parts.append(f"a size of about {rough(description.rows):,} rows")
    marks = {*description.assumed, *filter(None, [description.decimal])}
    parts += [f"the decimal mark {mark!r}" for mark in sorted(marks)]
    parts.append(f"--min-count {description.min_count}")
    parts += [f"--{key.replace('_', '-')} {value}" for key, value in description.settings.items()]
    return "; ".join(parts)


def write_description(description: TableDescription, out: Path) -> None:
    """Only an earlier description is replaced."""
    if out.suffix.lower() != ".json":
        raise UserError(f"A description is JSON; name it {out.with_suffix('.json')}.")
    if out.exists():
        try:
            read_description(out)
        except UserError:
            raise UserError(f"{out} exists and is no description. Choose another --out.") from None
    told = description.model_dump(exclude_defaults=True) | {"rows": rough(description.rows)}
    content = json.dumps(told, indent=1, ensure_ascii=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(content + "\n", encoding="utf-8")


def read_description(path: Path) -> TableDescription:
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and type(at := content.get("format")) is int and at > FORMAT:
            raise UserError(f"{path} was written by a later release. Upgrade fedpareto.")
        return TableDescription.model_validate_json(json.dumps(migrations.description(content)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(
            f"{path} is no description. A site writes one with `fedpareto describe FILE`."
        ) from error


def _stray_words(sheet: Sheet, scanned: dict[int, Numbers], kept: Flags) -> Iterator[str]:
    for at, column in scanned.items():
        if (stray := column.odd.get("word", False) & kept).any():
            place = sheet.place(at, int(stray.argmax())).removeprefix(f"{sheet.origin}, ")
            yield f"{place} is no number. Correct it, or pass it as --missing."


def _of_words(
    sheet: Sheet, at: int, *, rows: Index, cover: Cover, reason: Reason | None = None
) -> Column:
    name, (words, _) = tidy(sheet.header[at]), read_words(sheet, at, rows)
    profile = ColumnProfile.of(np.flatnonzero(words.codes >= 0), cover, words=words, reason=reason)
    if not profile.is_covered:
        return Column(name=name, kind="empty", left_out=reason)
    unknown = [] if reason else _labelled_unknown(sheet.value_labels.get(at, {}), words)
    return Column(
        name=name,
        kind="category",
        values=_how_many(max(len(other_than(unknown, words.spellings)), 1)),
        unknown=unknown,
        left_out=reason,
        categories=[value for value in profile.categories if value.isprintable()],
        seen=sorted(words.spellings[:MOST_CATEGORIES], key=rank),
    )


def other_than(marks: Iterable[str], values: Iterable[str]) -> list[str]:
    keys = set(map(normalized_name, marks))
    return [value for value in values if normalized_name(value) not in keys]


def _labelled_unknown(labels: Mapping[str, str], words: Words) -> list[str]:
    """One of only two classes is meant as a class, as `declined` is. So is a sign such as `-`."""
    worded = (tidy(own) for own in labels.values() if any(map(str.isalpha, own)))
    unknown = list(filter(says_unknown, worded))
    others = (other_than(unknown, values) for values in (labels.values(), words.spellings))
    return unknown if unknown and max(map(len, others)) > 1 else []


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
        told = dict(_of_words(sheet, at, rows=rows, cover=cover))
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
    }
    return Column.model_validate(told)


def _short(value: float) -> float:
    return float(f"{value:.6g}")
