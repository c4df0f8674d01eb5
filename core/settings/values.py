"""The types of the values that an experiment file may hold."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedpareto.core.imports import LIVE_OBJECT
from fedpareto.core.names import valid_name
from fedpareto.core.objective import Objective

MOST_FOLDS = 50


def _reference(value: Any) -> Any:
    if isinstance(value, str):
        if value == LIVE_OBJECT or re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
            return value
    elif value is None or callable(value) or isinstance(value, Objective):
        return value
    raise ValueError('it should be an import path, "module:name"')


def one_of(names: Collection[str], *, or_code: bool = False) -> BeforeValidator:
    """Accept a name from a table and, with `or_code`, the user's own function."""

    def check(value: Any) -> Any:
        if isinstance(value, str) and value in names:
            return value
        if or_code and (callable(value) or ":" in str(value) or value == LIVE_OBJECT):
            return _reference(value)
        also = ', or an import path, "module:name"' * or_code
        raise ValueError(f"it should be one of {', '.join(map(repr, names))}{also}")

    return BeforeValidator(check)


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise ValueError("it should be 'auto', 'cpu', 'cuda' or a card such as 'cuda:1'")
    return value


def _rising(ends: list[float]) -> list[float]:
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise ValueError("each range should be [lowest, highest]")
    return ends


def _folds(value: Any) -> Any:
    if value == "sites" or (type(value) is int and (value == 0 or 2 <= value <= MOST_FOLDS)):
        return value
    raise ValueError(f'it should be a number from 2 to {MOST_FOLDS}, or "sites", or 0 for none')


def _as_text(value: Any) -> Any:
    """A code or a mark may be written as a number."""
    return str(value) if type(value) in (int, float) else value


def _text_encoding(name: str) -> str:
    try:
        b"x".decode(name, "replace")
    except LookupError:
        raise ValueError('it should name an encoding, such as "utf-8" or "cp1250"') from None
    return name


Code = Annotated[Any, BeforeValidator(_reference)]
Name = Annotated[str, AfterValidator(valid_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
NotNegative = Annotated[float, Field(ge=0, le=1e30)]
Share = Annotated[float, Field(ge=0, lt=1)]
Cell = Annotated[str, BeforeValidator(_as_text)]
Folds = Annotated[int | Literal["sites"], BeforeValidator(_folds)]
Range = Annotated[list[Annotated[float, Field(ge=-1e30, le=1e30)]], AfterValidator(_rising)]
Fingerprint = Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
Device = Annotated[str, AfterValidator(_device)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
