"""An experiment whose runs a study varies, and the values that it tries."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import tomlkit

from fedpareto.core.errors import UserError
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.experiment import read_settings
from fedpareto.core.settings.export import given
from fedpareto.core.settings.overrides import (
    parse_value,
    split_assignment,
    split_values,
    with_values,
)

Assignments = Mapping[str, Any] | Iterable[str] | str | None
"""A repeatable option: values by key, or else `KEY=TEXT` as on the command line."""
Choices = dict[str, Any]
"""A key's values, each under the text that names it in tables and folders."""


class Text(str):
    """A value as it was typed on the command line."""


@dataclass(frozen=True)
class Template:
    """Settings as they were spelt out. `origin` leads a message about them."""

    settings: Mapping[str, Any]
    origin: str = ""

    @classmethod
    def of(cls, experiment: Experiment | str | os.PathLike[str], changes: Assignments) -> Self:
        if isinstance(experiment, Experiment):
            template = cls(given(experiment))
        else:
            template = cls(read_settings(Path(experiment)), f"{experiment}: ")
        return template.changed((key, value_of(own)) for key, own in pairs_of(changes))

    def changed(self, values: Iterable[tuple[str, Any]]) -> Self:
        return replace(self, settings=with_values(self.settings, values))

    def experiment(self) -> Experiment:
        try:
            return Experiment(**self.settings)
        except UserError as error:
            raise UserError(f"{self.origin}{error}") from None


def pairs_of(assignments: Assignments) -> list[tuple[str, Any]]:
    if isinstance(assignments, Mapping):
        return list(assignments.items())
    texts = [assignments] if isinstance(assignments, str) else assignments or ()
    return [(key, Text(text)) for key, text in map(split_assignment, texts)]


def require_count(name: str, count: object, least: int, most: int) -> None:
    if not isinstance(count, int | np.integer) or not least <= count <= most:
        raise UserError(f"{name} should be a whole number from {least} to {most:,}, not {count!r}.")


def value_of(given: Any) -> Any:
    return parse_value(given) if isinstance(given, Text) else given


def choices_of(key: str, listed: Any) -> Choices:
    """Read `A,B`, or a list of values. A value that is listed twice counts once."""
    if isinstance(listed, str):
        choices = {text: parse_value(text) for text in split_values(listed)}
    elif isinstance(listed, Iterable) and not isinstance(listed, Mapping):
        choices = _named(listed.tolist() if hasattr(listed, "tolist") else listed)
    else:
        choices = {}
    if not choices or not all(choices):
        raise UserError(f"Give {key} a list of values; on the command line, between commas.")
    return choices


def text_of(value: Any) -> str:
    """Write a value as the command line would take it. An object goes by its name."""
    if isinstance(value, str):
        return value
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    holder = tomlkit.array()
    try:
        holder.append(value)
    except (TypeError, ValueError):
        return repr(value)
    return holder.as_string()[1:-1]


def _named(values: Iterable[Any]) -> Choices:
    choices: Choices = {}
    objects: Counter[str] = Counter()
    for value in values:
        value = value.item() if isinstance(value, np.generic) else value
        text = text_of(value)
        objects[text] += callable(value)
        choices[f"{text}-{objects[text]}" if objects[text] > 1 else text] = value
    return choices
