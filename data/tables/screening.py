"""A look at the first rows of a sheet, to find the columns that name people or say nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .arrays import Index
from .cells import Sheet
from .columns import read_words
from .identifiers import (
    holds_places,
    is_coded,
    is_numeric,
    lists_choices,
    reason_to_leave_out,
    repeats_people,
)
from .numbers import parse_number
from .table import FEW_CATEGORIES, Reason, Words

FIRST_ROWS = 20_000
FEW_ROWS = 50
_SOME_FRACTIONS = Words(np.arange(FEW_CATEGORIES), [f"{n}.5" for n in range(FEW_CATEGORIES)])
"""Stands for any column of fractions, since only its name can be a reason to leave one out."""
NAMING_PEOPLE: tuple[Reason, ...] = ("an identifier", "people's names")


@dataclass(frozen=True)
class Screening:
    """Whether a column holds numbers, and what it holds if it is nothing to learn from."""

    is_numeric: bool
    reason: Reason | None


def readable_columns(sheet: Sheet) -> list[int]:
    """Return the places of the columns that have a name and plain cells."""
    named = (at for at, name in enumerate(sheet.header) if name.strip())
    return [at for at in named if sheet.is_readable(at)]


def screen(sheet: Sheet, at: int) -> Screening:
    """Judge one column."""
    return _judged(sheet.header[at], _first_cells(sheet, at, FIRST_ROWS))


def screen_for_draft(sheet: Sheet, columns: Sequence[int]) -> dict[int, Screening]:
    """Also leave out what an experiment may use if it says so, and tell codes from numbers."""
    found = {}
    choices = []
    marks = set()
    for at in columns:
        name, words = sheet.header[at], _first_cells(sheet, at, FIRST_ROWS)
        own = _judged(name, words)
        reason = own.reason
        if reason not in NAMING_PEOPLE:
            reason = _reason_in_draft(sheet, at, words) or reason
        found[at] = Screening(own.is_numeric and not is_coded(name, words), reason)
        if lists_choices(words):
            choices.append(at)
        elif own.is_numeric and not reason:
            numbers = filter(None, map(parse_number, words.spellings[:FEW_ROWS]))
            marks |= {number.mark for number in numbers if not number.two_ways}
    has_commas = "," in marks or sheet.reading.decimal == ","
    if not has_commas and (sheet.delimiter != ";" or "." in marks):
        found |= {at: replace(found[at], is_numeric=False) for at in choices}
    return found


def _reason_in_draft(sheet: Sheet, at: int, words: Words) -> Reason | None:
    if at in sheet.index and len(words.spellings) > FEW_CATEGORIES:
        return "an identifier"
    if at in sheet.hidden:
        return "hidden cells"
    return "places" if holds_places(sheet.header[at], words) else None


def is_plain_measurement(sheet: Sheet, at: int, numbers: NDArray[np.float64] | None) -> bool:
    """Whether a few rows show varied numbers that name nobody, which spares a longer look.

    The column's `numbers`, if they have been read, may spare even that.
    """
    if numbers is not None and (numbers[:FEW_ROWS] % 1 > 0).any():
        return reason_to_leave_out(sheet.header[at], _SOME_FRACTIONS, numeric=True) is None
    words = _first_cells(sheet, at, FEW_ROWS)
    if len(words.spellings) <= FEW_CATEGORIES:
        return False
    return _judged(sheet.header[at], words) == Screening(is_numeric=True, reason=None)


def repeating(identifiers: Mapping[str, Words]) -> dict[str, Index]:
    """Return each row's person, by each of these columns that has some people in several rows.

    A blank cell links its row to no other, so that row counts as a person of its own.
    """
    people = {}
    for name, words in identifiers.items():
        if repeats_people(name, words):
            own_numbers = len(words.spellings) + np.arange(len(words.codes))
            people[name] = np.where(words.codes >= 0, words.codes, own_numbers)
    return people


def _first_cells(sheet: Sheet, at: int, rows: int) -> Words:
    words, _ = read_words(sheet, at, np.arange(min(len(sheet.lines), rows)))
    return words


def _judged(name: str, words: Words) -> Screening:
    numeric = is_numeric(words)
    return Screening(numeric, reason_to_leave_out(name, words, numeric))
