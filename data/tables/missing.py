"""The marks that people and their programs write for a missing value."""

import re
import string

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(
    [
        *("", "?", "na", "n/a", "nan", "null", "\\n"),
        *("<na>", "na_real_", "na_integer_", "na_character_"),  # R and pandas
        *(".", "._", *(f".{letter}" for letter in string.ascii_lowercase)),  # SAS and Stata
        *(",", "#null!", "$sysmis"),  # SPSS
        *("#n/a", "#nv", "#n/d", "#n/b", "#i/t", "#н/д", "#yok"),  # Excel, in several languages
    ]
)
"""In lower case. These are missing in every column."""

LIKELY_MISSING = frozenset(
    ["-", "--", "---", "–", "—", "..", "...", "n.a.", "n.a", "none", "missing", "unknown"]
)
"""These may be categories. Among numbers they count as missing, with a warning."""

_CODES = [
    code
    for ones in (int("1" * digits) for digits in range(1, 9))
    for code in (7 * ones, 8 * ones, 9 * ones - 2, 9 * ones - 1, 9 * ones)
]
"""Surveys tell the reasons for a gap apart, as in 997, 998 and 999."""
_NO_VALUE = (
    r"unknown|(system[ -])?missing( (data|values?))?|refus(al|ed?)( to answer)?|inapplicable"
    r"|dk|n/?a|declined( to (answer|say|state))?|(don.?t|do not|doesn.?t|does not) know"
    r"|no (answer|response|data)"
    r"|not (applicable|available|asked|answered|known|measured|recorded|reported|done|stated)"
)
_UNKNOWN = re.compile(
    rf"([(\[]?-?\d+[\s)\]:=.-]+)?({_NO_VALUE})(( ?[/,;] ?| or | - )({_NO_VALUE}))*\.?( \(-?\d+\))?"
)
"""A whole label, such as `9 = don't know / refused`. Equal labels are told apart by a last code."""
_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/.]*[!?]|err:\d{3}")


def says_unknown(label: str) -> bool:
    """Whether a code's label, in a file of a statistics package, says that there is no value."""
    text = " ".join(label.casefold().split())
    return text in MISSING | LIKELY_MISSING - {"none"} or bool(_UNKNOWN.fullmatch(text))


def is_error(key: str) -> bool:
    """Whether a cell in lower case is a spreadsheet's error, such as `#DIV/0!` or `#WERT!`."""
    return _ERROR.fullmatch(key) is not None


def suspected_code(values: NDArray[np.float64]) -> float | None:
    """Return a value such as -9 or 999 that lies apart from all others but its like."""
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if (
        -low in _CODES
        and len(rest := values[~np.isin(-values, _CODES)])
        and np.nanmin(rest, initial=1) >= 0
    ):
        return low
    if high > 9 and high in _CODES:
        rest = values[~np.isin(values, _CODES) | (values < high / 2)]
        return high if high > 2 * np.nanmax(rest, initial=0) > 0 else None
    return None
