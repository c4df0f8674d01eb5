"""Columns that name people or say nothing, told by their names and by their values."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.spelling import tidy

from .numbers import parse_number
from .table import FEW_CATEGORIES, Reason, Words

FEW_NAMES, FEW_BANDS, SAMPLE = 10, 10, 200

_KEY_WORDS = {
    "id",
    "mrn",
    "uuid",
    "guid",
    "ssn",
    "nhs",
    "bsn",
    "pesel",
    "cpr",
    "seqn",
    "ipp",
    "eid",
}
_ROW_NUMBERS = ("subject", "unnamed0", "index", "level0", "indexlevel0")
_ICD = {"icd", "icd9", "icd10"}
_CODE_WORDS = {"concept", "type", "category", "status", "source"}
_PERSON = "pat(ient(en)?)?|pt|subj(ect)?|usubj|participant|person"
_WHO = f"{_PERSON}|record|case|study|sample|fall|row"
_KIN = "family|household|mother|father|parent|child|twin|sibling|couple|donor|member"
_PLACE_OR_KIND = re.compile(
    r"ward|(care)?site|hospital|clinic|(care)?unit|department|dept|cent(re|er)|facility|practice"
    r"|institution|lab|laboratory|region|district|county|state|country|specialty|speciality"
    r"|kind|class|arm|stage|grade|race|ethnicity|gender|sex"
)
_KEY = re.compile(rf"(rand|p|{_WHO})id|({_WHO}|hospital|chart)(no|nr|num|number|nummer|key|code)")
_NAME = re.compile(
    r"(sur|fore|first|last|given|family|maiden|middle|full|patient|nach|vor|familien)name"
    r"|(achter|voor)naam|pr[eé]nom|nom|apellidos?|cognome|nazwisko|initials"
)
_CONTACT = re.compile(r"e?mail(address)?|(tele|mobile|cell)?phone(no|number)?|tel|telefon|address")
_SHAPES: dict[str, Reason] = {
    r"[^@\s]+@[^@\s]+\.\w+": "contact details",
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2})([ T]\d.*)?": "dates",
    r"\d\d?[- ]?[^\W\d]{3}[- ]?(\d\d){1,2}([ :]\d.*)?": "dates",
    r"(\+\d|\(?0\d)[\d ()/-]{7,}|\(?\d{3}\)?[ -]\d{3}[ -]\d{4}": "contact details",
}
_POSTCODE = re.compile(r"zip(code|\d)|post(al)?code|postleitzahl|codepostal")
_COORDINATES = {"lat", "latitude", "lon", "long", "lng", "longitude"}
_PLACE = r"[A-Z]{1,2}\d[A-Z\d]? \d[A-Z][A-Z\d]|\d{5}-\d{4}|-?\d\d?\.\d{3,}, ?-?\d{1,3}\.\d{3,}"
_LETTERED_CODE = re.compile(r"[A-Z]\d\d+(\.\d+)?")
"""As ICD-9 has among its numbers."""
_WITH_UNIT = r"[+-]?\d[\d.,]* ?[^\d\s,.-][^\d]{0,8}"
_PACKED_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_SERIAL = r"[^\W\d]{0,8}[-_ ]?\d[\d-]*|[0-9a-f-]{16,}"


def reason_to_leave_out(name: str, words: Words, numeric: bool) -> Reason | None:
    """Say what a column holds, if it is nothing to learn from. `words` has its cells as text."""
    values, filled = words.spellings, int((words.codes >= 0).sum())
    parts = name_parts(name)
    joined, many = "".join(parts), len(values) > FEW_NAMES
    if is_coded(name, words):
        return None
    if {"id", "mrn"} & set(parts) or parts == ["patient"]:
        return "an identifier"
    whole = all(map(str.isdigit, values[:SAMPLE]))
    named = _KEY_WORDS & set(parts) or _KEY.fullmatch(joined) or joined in _ROW_NUMBERS
    if many and named and (whole or not numeric):
        return "an identifier"
    if not numeric and (_NAME.fullmatch(joined) or (many and "name" in parts)):
        return "people's names"
    if many and _CONTACT.fullmatch(joined):
        return "contact details"
    if numeric and _most_match(_PACKED_DATE, values):
        return "dates"
    if numeric:
        return "an identifier" if whole and _numbers_people(words, filled) else None
    for shape, reason in _SHAPES.items():
        if _most_match(shape, values):
            return reason
    if len(values) <= max(FEW_CATEGORIES, math.sqrt(filled)):
        return None
    if _most_match(_SERIAL, values):
        return "an identifier"
    return "numbers with units" if _most_match(_WITH_UNIT, values) else "free text"


def is_numeric(words: Words) -> bool:
    """A stray word among numbers leaves a column numeric, so that `check` points it out."""
    sample = words.spellings[:: len(words.spellings) // 500 + 1]
    numbers = [number for number in map(parse_number, sample) if number]
    bands = len(sample) <= FEW_BANDS and 3 * sum(n.limit for n in numbers) >= len(sample)
    padded = [own for own in words.spellings if own[0] == "0" and own[1:2].isdigit()]
    are_codes = bool(padded) and not set(map(tidy, padded)).isdisjoint(words.spellings)
    are_codes |= any(map(_LETTERED_CODE.fullmatch, sample))
    are_codes |= bool(padded) and _are_few_of_one_width(words.spellings)
    return 2 * len(numbers) > len(sample) and not bands and not are_codes


def is_coded(name: str, words: Words) -> bool:
    """Whether a column such as `sex_concept_id` has too few values to be naming people."""
    parts = name_parts(name)
    filled = int((words.codes >= 0).sum())
    if not {"id", *_ICD} & set(parts) or "mrn" in parts or names_a_person(name):
        return False
    if (_CODE_WORDS | _ICD) & set(parts) or _names_a_place_or_kind(parts):
        return len(words.spellings) <= min(max(FEW_CATEGORIES, math.sqrt(filled)), filled / 2)
    is_personal = any(re.fullmatch(_WHO, part) for part in parts)
    return not is_personal and len(words.spellings) <= min(FEW_NAMES, filled / 2)


def holds_places(name: str, words: Words) -> bool:
    """Whether a column has many postcodes or coordinates, which come close to an address."""
    values = words.spellings
    if len(values) <= FEW_NAMES:
        return False
    parts = name_parts(name)
    if _POSTCODE.search("".join(parts)) or {"zip", "plz", "cep"} & set(parts):
        return True
    if _COORDINATES & set(parts) and _most_match(r"-?\d{1,3}[.,]\d{2,}", values):
        return True
    return _most_match(_PLACE, values)


def lists_choices(words: Words) -> bool:
    """Whether the cells may be answers such as `1,3`, to "select all that apply"."""
    if not all(re.fullmatch(r"(0|[1-9]\d?)(, ?[1-9]\d?)*", own) for own in words.spellings):
        return False
    lists = [list(map(int, own.split(","))) for own in words.spellings if "," in own]
    return bool(lists) and all(len(set(own)) == len(own) for own in lists)


def names_a_key(name: str) -> bool:
    parts = name_parts(name)
    return bool({"no", "nr", "number", *_KEY_WORDS} & set(parts) or _KEY.fullmatch("".join(parts)))


def name_parts(name: str) -> list[str]:
    return re.sub(r"[\W_]|(?<=[a-z])(?=[A-Z])", " ", name).casefold().split()


def names_a_person(name: str) -> bool:
    joined = "".join(name_parts(name))
    return joined in ("id", "mrn", "patient") or bool(re.fullmatch(rf"(p|{_PERSON})id", joined))


def repeats_people(name: str, words: Words) -> bool:
    """Whether an identifier has some people in several rows. A few values may be wards or sites."""
    least = 1 if names_a_person(name) else FEW_NAMES + 1
    return bool(least <= len(words.spellings) < (words.codes >= 0).sum())


def could_number_rows(values: NDArray[np.float64]) -> bool:
    """Whole numbers that never repeat, unless they are in no order and skewed as amounts are."""
    if len(np.unique(values)) < len(values) or (values < 0).any() or (values % 1).any():
        return False
    low, middle, high = np.quantile(values, [0, 0.5, 1])
    one_length = len(f"{low:.0f}") == len(f"{high:.0f}")
    dense = np.median(np.diff(np.sort(values))) < 10 if len(values) > 1 else True
    return bool(
        one_length or dense or (np.diff(values) > 0).all() or 4 * (middle - low) > high - low
    )


def _names_a_place_or_kind(parts: Sequence[str]) -> bool:
    """The last word decides, so `ward_id` does and `ward_stay_id` does not."""
    words = [part for part in parts if part != "id"]
    is_personal = any(re.fullmatch(f"{_WHO}|{_KIN}", word) for word in words)
    return not is_personal and any(map(_PLACE_OR_KIND.fullmatch, words[-1:]))


def _are_few_of_one_width(values: Sequence[str]) -> bool:
    is_few = len(values) <= FEW_CATEGORIES
    return is_few and all(map(str.isdecimal, values)) and len(set(map(len, values))) == 1


def _most_match(shape: str, values: Sequence[str]) -> bool:
    sample = values[:SAMPLE]
    return sum(re.fullmatch(shape, value) is not None for value in sample) > 0.8 * len(sample)


def _numbers_people(words: Words, filled: int) -> bool:
    """Whole numbers that are long and of one length, or that count people off."""
    values = words.spellings
    if len(values) <= FEW_CATEGORIES or not all(map(str.isdecimal, values)):
        return False
    if len(values[0]) >= 8 and len(set(map(len, values))) == 1:
        return sum(value.endswith("00") for value in values) < len(values) / 2
    in_runs = np.count_nonzero(np.diff(words.codes)) == len(values) - 1
    counted = list(map(tidy, values)) == list(map(str, range(1, len(values) + 1)))
    return bool(in_runs and counted and filled == len(words.codes))
