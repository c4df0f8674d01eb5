"""The time to an event, as the days between two columns of dates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .cells import Sheet
from .columns import read_words
from .table import Words

SECONDS_IN_A_DAY = 86_400
_CLEAR_FORMATS = ("%d.%m.%Y", "%Y/%m/%d", "%d%b%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", ":%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_EITHER_WAY = re.compile(r"(\d\d?)[/-](\d\d?)[/-]\d{4}\b.*")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")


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
        begun, ended = (_seconds(sheet, at, dates[at], formats, warnings) for at in (first, last))
        days = (ended - begun) / SECONDS_IN_A_DAY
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


def _seconds(
    sheet: Sheet, at: int, dates: Words, formats: Sequence[str], warnings: list[str]
) -> NDArray[np.float64]:
    parsed = [_moment(cell, formats) for cell in dates.spellings]
    seconds: NDArray[np.float64] = np.array([*parsed, np.nan])[dates.codes]
    unread = np.isnan(seconds) & (dates.codes >= 0)
    if unread.any():
        text = (
            f"{sheet.place(at, int(unread.argmax()))} is no date, or could be read in two ways. "
            "Write dates as in 2021-04-25."
        )
        warnings.append(sheet.reading.refuse_cell(text))
    return seconds


def _moment(cell: str, formats: Sequence[str]) -> float:
    """Count the seconds since 1970, or return NaN."""
    for form in ("", *formats):
        with suppress(ValueError):
            moment = datetime.strptime(cell, form) if form else datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan
