"""Which of two classes is the one to find, as far as their names tell."""

import re
from collections.abc import Sequence

from fedpareto.core.spelling import normalized_name

_POSITIVE = re.compile(
    r"yes|y|true|t|positive|pos|\+|cases?|event|present|detected|abnormal|malignant|dead|died|death"
    r"|deceased|expired|sick|ill|diseased?|affected|infected|fail(ed|ure)?|default(ed)?|fraud|spam"
    r"|bad|poor|high|severe|readmitted|relapsed?|recurr(ence|ed)|progress(ion|ed)|ja|oui|s[ií]|sim"
)
_NEGATIVE = re.compile(
    r"no|n|false|f|negative|neg|-|controls?|censored|absent|none|normal|benign|alive|living"
    r"|surviv(ed|or)|remission|recovered|\w+[ -]?free"
    r"|healthy|well|ok|ham|good|low|mild|nein|nee|non|não"
)
_SEXES = ["f", "m"]
_NEGATION = re.compile(r"(non|not|no|un|without|never)[\s_-]*(.+)")
_CODE_BEFORE = re.compile(r"^\d ?[:=.-] ?(?=\D)")
"""As in `1:DECEASED`."""
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def positive_class(classes: Sequence[str]) -> str | None:
    """Return the class that means yes, or None if the names leave that open.

    Of two numbers it is the larger.
    """
    if len(classes) != 2:
        return None
    names = list(map(normalized_name, classes))
    if all(map(_NUMBER.fullmatch, names)):
        return classes[float(names[1]) > float(names[0])]
    names = [_CODE_BEFORE.sub("", name) for name in names]
    if sorted(names) == _SEXES:
        return None
    first, second = (_leaning(name, other) for name, other in (names, names[::-1]))
    return None if first == second else classes[second > first]


def _leaning(name: str, other: str) -> int:
    negated = _NEGATION.fullmatch(name)
    if _NEGATIVE.fullmatch(name):
        return -1
    if negated and _NEGATIVE.fullmatch(negated[2]):  # as in "non-survivor"
        return 1
    if negated and (negated[2] == other or re.match(r"(no|not)[\s_-]", name)):
        return -1
    return int(bool(_POSITIVE.fullmatch(name)))
