"""The two columns of a time to an event: a time, and whether it ended in an event."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.spelling import normalized_name
from fedpareto.objectives.arrays import Flags, Index

from .table import Table

OUTCOMES = (
    ("0", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("censored", "event"),
    ("alive", "dead"),
)
"""The spellings of censoring and of an event that need no declaration."""
FEW_ROWS, UNEVEN, BEYOND_CHANCE = 5, 0.05, 3.5
_PLAIN = {word: float(side) for pair in OUTCOMES for side, word in enumerate(pair)}


def is_plain_outcome(word: str) -> bool:
    return normalized_name(word) in _PLAIN


def times_and_events(
    table: Table, time: str, event: str, declared: Sequence[str] | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each row's time, and 1 for an event or 0 for censoring. What is unknown is NaN."""
    if time not in table.numbers or event not in table.words:
        return np.full(len(table), np.nan), np.full(len(table), np.nan)
    times, words = table.numbers[time], table.words[event]
    if (times < 0).any():
        table.reading.refuse_cell(
            f"{table.origin}, line {table.lines[(times < 0).argmax()]}, column {time!r}: a time "
            "cannot be negative. Correct it, or add it to data.missing if it is a code."
        )
        times = np.where(times < 0, np.nan, times)
    if declared:
        codes = words.recoded(declared)
        return times, np.where(codes >= 0, codes, np.nan)
    sides = [_PLAIN.get(normalized_name(word), np.nan) for word in words.spellings]
    events = np.array([*sides, np.nan])[words.codes]
    if len(odd := np.flatnonzero(np.isnan(events) & table.known(event))):
        table.reading.refuse_cell(
            f"{table.origin}, line {table.lines[odd[0]]}, column {event!r}: "
            f"{table.reading.quote(words.spellings[words.codes[odd[0]]])} could mean an event or "
            "censoring. List the column's two values in [data.categories], with that for "
            "censoring first."
        )
    return times, events


def uneven_follow_up(has_time: Flags, outcomes: Index, *, time: str, event: str) -> str | None:
    """Say why leaving out the incomplete rows would bias survival, if it would.

    `outcomes` numbers each row's value in the event's column, and is negative where it has none.
    """
    kinds, counts = np.unique(outcomes[outcomes >= 0], return_counts=True)
    blanks = np.count_nonzero(has_time & (outcomes < 0))
    if len(kinds) == 1 and blanks >= max(FEW_ROWS, UNEVEN * counts[0]):
        return (
            f"column {event} has one value, and is blank in {blanks:,} rows with a time. Leaving "
            "those out would bias survival. If a blank means the other outcome, write that."
        )
    if len(kinds) != 2:
        return None
    lost = np.array([np.count_nonzero(~has_time & (outcomes == kind)) for kind in kinds])
    share = lost.sum() / counts.sum()
    error = math.sqrt(share * (1 - share) * (1 / counts).sum())
    if lost.sum() < FEW_ROWS or np.ptp(lost / counts) <= max(UNEVEN, BEYOND_CHANCE * error):
        return None
    fewer, more = sorted(lost / counts)
    return (
        f"column {time} is blank in {more:.0%} of the rows with one value of {event}, and in "
        f"{fewer:.0%} of the others. Leaving them out would bias survival. A censored row needs "
        "its time too: how long it was followed."
    )
