"""Regular expressions, in RE2's syntax, for the spellings that `core.spelling` takes as equal."""

import re
import unicodedata
from collections.abc import Sequence

from fedpareto.core.spelling import TYPESET, class_key, normalized_name, tidy

_SPACE = r"[\s\x{b}\x{1c}-\x{1f}\x{85}\p{Z}]"
_PLAIN_NUMBER = re.compile(r"(-?)(\d{1,30})(?:\.(\d{1,30}))?", re.ASCII)


def pattern_of(category: str, categories: Sequence[str] = ()) -> str:
    """Match a category in any letter case, with stray spaces, and a number in any plain form.

    A number that the `categories` have in several spellings, as `452` and `0452`, keeps its zeros.
    """
    key = normalized_name(category)
    if number := _PLAIN_NUMBER.fullmatch(key):
        body = _number(*number.groups(""))
        if sum(normalized_name(other) == key for other in categories) > 1:
            is_whole = class_key(category) == key and "." not in key
            body = class_key(category).replace(".", "[.,]") + "(?:[.,]0*)?" * is_whole
    else:
        spellings = {
            unicodedata.normalize(form, text)
            for form in ("NFC", "NFD")
            for text in (tidy(category), normalized_name(category))
        }
        body = "|".join("".join(map(_character, text)) for text in sorted(spellings))
    return f"(?i){_SPACE}*(?:{body}){_SPACE}*"


def _number(sign: str, whole: str, fraction: str) -> str:
    if whole == "0" and not fraction:
        return "[+-]?(?:0+(?:[.,]0*)?|[.,]0+)"
    ending = f"[.,]{fraction}0*" if fraction else "(?:[.,]0*)?"
    return f"{sign or '[+]?'}0*{whole.lstrip('0')}{ending}"


def _character(character: str) -> str:
    if character in TYPESET:
        return f"[{character}{TYPESET[character]}]"
    return f"{_SPACE}+" if character == " " else f"\\x{{{ord(character):x}}}"
