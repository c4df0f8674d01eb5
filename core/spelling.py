"""When two spellings in a table mean the same column or the same class."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", re.ASCII)
TYPESET = {"'": "‘’", '"': "“”", "-": "–—"}
"""What a word processor or a spreadsheet may make of a plain character as it is typed."""
_PLAINLY = {ord(mark): plain for plain, marks in TYPESET.items() for mark in marks}


def tidy(text: str) -> str:
    """Drop stray spaces, and write a number in its shortest form: `3.0` is `3`."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not _NUMBER.fullmatch(text):
        return text
    number = Decimal(text.replace(",", "."))
    plain = f"{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def caseless(text: str) -> str:
    return tidy(text).casefold()


@functools.lru_cache(2**17)
def normalized_name(text: str) -> str:
    """Return what all spellings of one name or class have in common."""
    return caseless(text).translate(_PLAINLY)


def matching(names: Iterable[str], columns: Sequence[str]) -> set[str]:
    """Return the columns that the names stand for. Case counts only where it tells two apart."""
    exact = {tidy(column): column for column in columns}
    loose = {normalized_name(column): column for column in columns}
    found = (exact.get(tidy(name), loose.get(normalized_name(name))) for name in names)
    return {column for column in found if column is not None}


def times_of_events(time: str, event: str) -> str:
    """Name the summary of a time column over the rows that had an event."""
    return f"{time} of events in {event}"


def rank(text: str) -> tuple[float, str]:
    """Sort numbers by value, and words after them."""
    key = normalized_name(text)
    return (float(key) if _NUMBER.fullmatch(key) else float("inf"), key)
