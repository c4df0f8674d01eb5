"""When two spellings in a table mean the same column or the same class."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", re.ASCII)
_CODE = re.compile(r"0\d+([.,]\d+)?|\d+[.,]\d*[1-9]0+|\d+,\d*[1-9]", re.ASCII)
"""As a class, `0452` may differ from `452`, and `250.10` from `250.1`."""
TYPESET = {"'": "‘’", '"': "“”", "-": "–—"}
"""What a word processor or a spreadsheet may make of a plain character as it is typed."""
_PLAINLY = {ord(mark): plain for plain, marks in TYPESET.items() for mark in marks}


def as_written(text: str) -> str:
    """Drop stray spaces, and shorten a number unless its zeros or its comma may be a code's."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text if _CODE.fullmatch(text) else tidy(text)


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


def class_key(text: str) -> str:
    """Like `normalized_name`, but it keeps the zeros by which two codes may differ."""
    code = text.strip()
    return code.replace(",", ".") if _CODE.fullmatch(code) else normalized_name(text)


def spelt(classes: Sequence[str]) -> list[str]:
    """Shorten each class that is a number, unless that would make it another of these."""
    alike = Counter(map(normalized_name, classes))
    return [as_written(own) if alike[normalized_name(own)] > 1 else tidy(own) for own in classes]


def places_among(values: Iterable[str], classes: Sequence[str]) -> list[int | None]:
    """Find each value's class. `03` is `3`, unless the classes tell such spellings apart."""
    exact = {class_key(name): at for at, name in enumerate(classes)}
    alike = Counter(map(normalized_name, classes))
    loose = {normalized_name(name): at for at, name in enumerate(classes)}
    loose = {key: at for key, at in loose.items() if alike[key] == 1}
    return [exact.get(class_key(own), loose.get(normalized_name(own))) for own in values]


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
    return (float(key) if _NUMBER.fullmatch(key) else float("inf"), class_key(text))
