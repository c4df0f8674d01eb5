"""Turning a failed validation into one paragraph that names each key and its mend."""

import difflib
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedpareto.core.errors import suggest

from .sections import OpenSection

Path = tuple[str, ...]


def keys_of(schema: type[BaseModel], prefix: Path = ()) -> Iterator[Path]:
    """List every table and key of a schema. `*` stands for a name that the user chooses."""
    for name, field in schema.model_fields.items():
        path = (*prefix, field.alias or name)
        yield path
        inner: Any
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            while typing.get_origin(inner) is typing.Annotated:
                inner = inner.__origin__
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                inner = inner.widened() if issubclass(inner, OpenSection) else inner
                named = typing.get_origin(field.annotation) is dict
                yield from keys_of(inner, (*path, "*") if named else path)


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    known = list(keys_of(schema))
    by_key: dict[Path, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key(detail, known), []).append(detail)
    return " ".join(
        _unknown(key, known) if details[0]["type"] == "extra_forbidden" else _wrong(key, details)
        for key, details in by_key.items()
    )


def _pattern(path: Path) -> Path:
    return (path[0], "*", *path[2:]) if path[0] == "objectives" and path[1:] else path


def _key(detail: ErrorDetails, known: Sequence[Path]) -> Path:
    """Drop the labels that pydantic appends for the members of a union."""
    path = tuple(map(str, detail["loc"]))
    if detail["type"] != "extra_forbidden":
        while path[1:] and _pattern(path) not in [*known, ("objectives", "*")]:
            path = path[:-1]
    return path


def _unknown(key: Path, known: Sequence[Path]) -> str:
    siblings = [path[-1] for path in known if path[:-1] == _pattern(key)[:-1]]
    elsewhere = [".".join(path) for path in known if path[-1] == key[-1]]
    if elsewhere:
        mend = f" Did you mean {' or '.join(elsewhere)}?"
    elif near := difflib.get_close_matches(key[-1], siblings, n=1):
        mend = f" Did you mean {'.'.join((*key[:-1], near[0]))}?"
    else:
        mend = suggest(key[-1], siblings)
    return f"Unknown key {'.'.join(key)}.{mend}"


def _wrong(key: Path, details: Sequence[ErrorDetails]) -> str:
    # In a union, the member that got past the check of types has the telling complaint.
    telling = [d for d in details if not d["type"].endswith("_type")] or details
    value = telling[0]["input"]
    wishes = dict.fromkeys(re.sub(r"^(Value error,|Input) ", "", d["msg"]) for d in telling)
    wish = re.sub(r"^should", "it should", " or ".join(wishes)).replace(" or should be", " or")
    wish = re.sub(r"valid dictionary( or instance of \w+)?", "table", wish)
    choices = re.findall(r"'([^']+)'", wish)
    near = difflib.get_close_matches(value.lower(), choices, 1) if isinstance(value, str) else []
    mend = f" Did you mean {near[0]!r}?" if near else ""
    return f"{'.'.join(key)} cannot be {value!r:.80}: {wish}.{mend}"
