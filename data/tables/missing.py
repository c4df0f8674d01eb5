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

_NINES = [10**digits - 1 for digits in range(1, 9)]
_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/.]*[!?]|err:\d{3}")


def is_error(key: str) -> bool:
    """Whether a cell in lower case is a spreadsheet's error, such as `#DIV/0!` or `#WERT!`."""
    return _ERROR.fullmatch(key) is not None


def suspected_code(values: NDArray[np.float64]) -> float | None:
    """Return a value such as -9 or 999 that lies apart from all the others."""
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if -low in (7, 8, 77, 88, *_NINES) and len(rest := values[values > low]) and rest.min() >= 0:
        return low
    if high in _NINES[1:] and len(rest := values[values < high]) and high > 2 * rest.max() > 0:
        return high
    return None
