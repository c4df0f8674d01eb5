"""An experiment as plain tables again: for the run folder, or to be changed."""

from collections.abc import Mapping
from typing import Any

import tomli_w

from fedpareto.core.imports import LIVE_OBJECT

from . import sections
from .experiment import Experiment
from .parts import strategy_of
from .relevance import unused_keys
from .shorthand import merge


def given(experiment: sections.Section) -> dict[str, Any]:
    """Return the settings that were spelt out, as the constructor takes them."""
    return as_tables(experiment, only_given=True)


def changed(experiment: Experiment, **changes: Any) -> Experiment:
    return Experiment(**merge(given(experiment), changes))


def filled_in(experiment: Experiment) -> dict[str, Any]:
    """Return every setting that takes effect, defaults included."""
    settings: dict[str, Any] = portable(as_tables(experiment, only_given=False))
    strategy = strategy_of(experiment)
    for part in strategy.with_members():
        settings["strategy"] |= part.derived()
    settings["model"].setdefault("dropout", experiment.model.drops)
    if not experiment.data.files and experiment.client_count:
        settings["data"].setdefault("clients", experiment.client_count)
    if strategy.personal and strategy.trains_global_model:
        settings["personal"] = as_tables(strategy.personal, only_given=False)
    if not experiment.private:
        remove(settings, "privacy.secure_sum")
    for key in unused_keys(experiment):
        remove(settings, key)
    for key, value in flatten(settings).items():
        if value == {}:
            remove(settings, key)
    return settings


def to_toml(experiment: Experiment) -> str:
    return tomli_w.dumps(filled_in(experiment))


def warnings_for(experiment: Experiment) -> list[str]:
    """Name each key that was given and has no effect."""
    keys = flatten(given(experiment))
    return [
        f"{key} has no effect with {cause}."
        for key, cause in unused_keys(experiment).items()
        if key in keys
    ]


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Key the settings by `table.key`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        inner = value if isinstance(value, dict) else {}
        flat |= {f"{key}.{name}": item for name, item in inner.items()} or {key: value}
    return flat


def as_tables(section: sections.Section, only_given: bool) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, sections.Section):
            return as_tables(value, only_given)
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        return value

    return {
        field.alias or name: convert(getattr(section, name))
        for name, field in type(section).model_fields.items()
        if getattr(section, name) is not None
        and (name in section.model_fields_set or not only_given)
    }


def portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    return value if isinstance(value, str | int | float | list) else LIVE_OBJECT


def remove(settings: dict[str, Any], key: str) -> None:
    table, _, name = key.rpartition(".")
    (settings.get(table, {}) if table else settings).pop(name, None)
