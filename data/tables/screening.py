"""A look at the first rows of a sheet, to find the columns that name people or say nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .arrays import Index
from .cells import Sheet
from .columns import Reason, Words, read_words
from .identifiers import SAMPLE, is_numeric, reason_to_leave_out, repeats_people

FIRST_ROWS = 20_000
FEW_ROWS = 50
"""Enough to judge a column of fractions, which can be left out for its name alone."""
NAMING_PEOPLE: tuple[Reason, ...] = ("an identifier", "people's names")


@dataclass(frozen=True)
class Screening:
    """Whether a column holds numbers, and what it holds if it is nothing to learn from."""

    is_numeric: bool
    reason: Reason | None


def readable_columns(sheet: Sheet) -> list[int]:
    """Return the places of the columns that have a name and plain cells."""
    named = (at for at, name in enumerate(sheet.header) if name.strip())
    return [at for at in named if not sheet.columns[at].type.num_fields]


def screen(sheet: Sheet, at: int, numbers: NDArray[np.float64] | None = None) -> Screening:
    """Judge one column. Its `numbers`, if they have been read, only make that quicker."""
    has_fractions = numbers is not None and bool((numbers[:SAMPLE] % 1 > 0).any())
    rows = np.arange(min(len(sheet.lines), FEW_ROWS if has_fractions else FIRST_ROWS))
    words, _ = read_words(sheet, at, rows)
    numeric = has_fractions or is_numeric(words)
    return Screening(numeric, reason_to_leave_out(sheet.header[at], words, numeric))


def repeating(identifiers: Mapping[str, Words]) -> dict[str, Index]:
    """Return each row's person, by each of these columns that has some people in several rows."""
    return {name: words.codes for name, words in identifiers.items() if repeats_people(name, words)}
