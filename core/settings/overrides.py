"""Reading `KEY=VALUE` from the command line."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedpareto.core.errors import UserError


def parse_value(text: str) -> Any:
    """Read a TOML value; anything else is a bare word, and so a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def split_assignment(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise UserError(f"{assignment!r} should be KEY=VALUE, as in local.lr=0.05.")
    return key.strip(), value


def split_values(text: str) -> list[str]:
    """Split at the commas that stand outside brackets and quotes."""
    values, depth, quote = [""], 0, ""
    for char in text:
        if quote:
            quote = "" if char == quote else quote
        elif char in "\"'":
            quote = char
        elif char == "," and not depth:
            values.append("")
            continue
        else:
            depth += (char in "[{") - (char in "]}")
        values[-1] += char
    return [value.strip() for value in values]


def apply(settings: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return the settings with each dotted `KEY=VALUE` put in place."""
    pairs = map(split_assignment, assignments)
    return with_values(settings, ((key, parse_value(text)) for key, text in pairs))


def with_values(settings: Mapping[str, Any], values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the settings with each value put under its dotted key."""
    changed = dict(settings)
    for key, value in values:
        *path, last = key.split(".")
        table = changed
        for part in path:
            inner = table.get(part, {})
            if path[0] == "objectives" and isinstance(inner, str):
                inner = {"kind": inner}
            if not isinstance(inner, dict):
                raise UserError(f"Cannot set {key}: {part} is a value and has no keys.")
            table[part] = table = dict(inner)
        table[last] = value
        is_path = key in ("start_from", "data.path") or path == ["data", "files"]
        if is_path and isinstance(value, str) and Path(value).exists():
            table[last] = str(Path(value).absolute())  # a path typed in a shell starts from there
    return changed
