"""The time to an event, as the days between two columns of dates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time

import numpy as np
import pyarrow as pa

from .cells import Sheet
from .columns import read_words
from .table import Words

SECONDS_IN_A_DAY = 86_400
_CLEAR_FORMATS = ("%d.%m.%Y", "%Y/%m/%d", "%d%b%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", ":%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_EITHER_WAY = re.compile(r"(\d\d?)[/-](\d\d?)[/-]\d{4}\b.*")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_REAL_YEARS = range(1754, 2250)
"""Some studies hide their dates by moving them up to two centuries ahead."""
_PLACEHOLDERS = {
    *("1800-01-01", "1840-12-31", "1841-01-01", "1858-11-17", "1899-12-30", "1899-12-31"),
    *("1900-01-01", "1901-01-01", "1904-01-01", "2079-06-06", "2099-01-01", "2099-12-31"),
}
"""The first and last days of programs' calendars, and what people write for "never"."""


def with_follow_up(sheet: Sheet, starts: Mapping[str, str]) -> Sheet:
    """Replace each column of last dates by the days since its column in `starts`.

    Without that first column, the sheet has no such time.
    """
    header, columns, warnings = list(sheet.header), list(sheet.columns), list(sheet.warnings)
    rows = np.arange(len(sheet.lines))
    ends = []
    for end, start in starts.items():
        first, last = sheet.find(start), sheet.find(end)
        if last is None:
            continue
        if first is None:
            header[last] = ""
            warnings.append(f"it has no column {start!r}, so {end} gives no time.")
            continue
        dates = {at: read_words(sheet, at, rows)[0] for at in (first, last)}
        formats = _formats(list(dates.values()), by_other_rows=not sheet.reading.strict)
        begun, ended = (_moments(sheet, at, dates[at], formats, warnings) for at in (first, last))
        days = np.array(list(map(_days_between, begun, ended)), np.float64)
        if (days < 0).any():
            text = (
                f"{sheet.place(last, int((days < 0).argmax()))} is before its start, in column "
                f"{start!r}. Correct one of the two."
            )
            warnings.append(sheet.reading.refuse_cell(text))
            days[days < 0] = np.nan
        columns[last] = pa.chunked_array([pa.array(days, from_pandas=True)])
        ends.append(last)
    typed = {at: own for at, own in sheet.typed.items() if at not in ends}
    return replace(sheet, header=header, columns=columns, typed=typed, warnings=tuple(warnings))


def _formats(columns: Sequence[Words], *, by_other_rows: bool) -> list[str]:
    """A date such as 03/04/2021 is read only if another, such as 25/04/2021, shows the order."""
    cells = (cell for words in columns for cell in words.spellings)
    doubtful = list(filter(None, map(_EITHER_WAY.fullmatch, cells))) if by_other_rows else []
    day_first = any(int(parts[1]) > 12 for parts in doubtful)
    month_first = any(int(parts[2]) > 12 for parts in doubtful)
    shown = () if day_first == month_first else _DAY_FIRST if day_first else _MONTH_FIRST
    return [day + clock for clock in _CLOCKS for day in (*shown, *_CLEAR_FORMATS)]


def _moments(
    sheet: Sheet, at: int, dates: Words, formats: Sequence[str], warnings: list[str]
) -> list[datetime | None]:
    """Return each row's date, or None where it has none."""

    def refuse(odd: list[bool], fault: str) -> None:
        rows = np.array([*odd, False])[dates.codes]
        if rows.any():
            place = sheet.place(at, int(rows.argmax()))
            warnings.append(sheet.reading.refuse_cell(f"{place} {fault}"))

    parsed = [_moment(cell, formats) for cell in dates.spellings]
    refuse(
        [own is None for own in parsed],
        "is no date, or could be read in two ways. Write dates as in 2021-04-25.",
    )
    marks = (_moment(mark, formats) for mark in sheet.missing_marks(at))
    listed = {mark.date() for mark in marks if mark}
    parsed = [None if own and own.date() in listed else own for own in parsed]
    refuse(
        list(map(_is_placeholder, parsed)),
        "is a placeholder, and no real date. Write the real one, or add it to data.missing.",
    )
    real = [*(None if _is_placeholder(own) else own for own in parsed), None]
    return [real[code] for code in dates.codes.tolist()]


def _moment(cell: str, formats: Sequence[str]) -> datetime | None:
    for form in ("", *formats):
        with suppress(ValueError):
            moment = datetime.strptime(cell, form) if form else datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None


def _is_placeholder(moment: datetime | None) -> bool:
    if moment is None:
        return False
    return moment.year not in _REAL_YEARS or moment.date().isoformat() in _PLACEHOLDERS


def _days_between(start: datetime | None, end: datetime | None) -> float:
    """A bare date is read as midnight, but may mean any time of its day."""
    if start is None or end is None:
        return np.nan
    if end.time() == time() and end.date() == start.date():
        return 0
    return (end - start).total_seconds() / SECONDS_IN_A_DAY
