"""When two spellings in a table mean the same column or the same class."""

import re
import unicodedata
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", re.ASCII)


def tidy(text: str) -> str:
    """Drop stray spaces, and write a number in its shortest form: `3.0` is `3`."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not _NUMBER.fullmatch(text):
        return text
    number = Decimal(text.replace(",", "."))
    plain = f"{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def identity(text: str) -> str:
    """Return what all spellings of one name or class have in common."""
    return tidy(text).casefold()


def rank(text: str) -> tuple[float, str]:
    """Sort numbers by value, and words after them."""
    key = identity(text)
    return (float(key) if _NUMBER.fullmatch(key) else float("inf"), key)
