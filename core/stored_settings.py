"""A run folder's experiment.toml, and what a resumed run takes over from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpareto.core.settings.experiment import read_settings
from fedpareto.core.settings.export import filled_in, flatten, given, to_toml

from . import migrations
from .errors import UserError
from .settings import Experiment
from .settings.sections import Settings
from .storage import FORMAT, checksum, require_known_format, unreadable

EXPERIMENT = "experiment.toml"
_SEAL = re.compile(r"# fedpareto format (\d+), (sha256:[0-9a-f]{64})")


def stored_bytes(experiment: Experiment) -> bytes:
    """Return every value that takes effect, under a comment with the version and the checksum."""
    body = to_toml(experiment)
    return f"# fedpareto format {FORMAT}, {checksum(body.encode())}\n{body}".encode()


def read_stored(folder: Path) -> Experiment:
    """Return the settings that a run folder's run last had."""
    file = folder / EXPERIMENT
    try:
        version = _checked_version(file)
        tables = read_settings(file)
        if "rounds" not in tables or "data" not in tables:
            raise ValueError("it is incomplete")
        return Experiment(**migrations.run_settings(tables, version, folder))
    except (OSError, LookupError, ValueError) as error:
        raise unreadable(file, error) from error
    except UserError as error:
        raise UserError(f"{file}: {str(error).removeprefix(f'{file} ')}") from error


def started_from(experiment: Settings) -> list[Path]:
    """Follow `start_from` back from run to run, as far as their folders are still there."""
    folders: list[Path] = []
    while experiment.start_from:
        folder = experiment.locate(experiment.start_from)
        if folder in folders or not (folder / EXPERIMENT).is_file():
            break
        folders.append(folder)
        experiment = read_stored(folder)
    return folders


def _checked_version(file: Path) -> int:
    first, _, body = file.read_text("utf-8").partition("\n")
    if "fedpareto format" not in first and "sha256:" not in first:
        return 1
    seal = _SEAL.fullmatch(first)
    if seal is None or seal[2] != checksum(body.encode()):
        raise ValueError("its checksum is wrong; if you edited it, delete its first line")
    require_known_format(file, int(seal[1]))
    return int(seal[1])


def with_stored(experiment: Experiment, stored: Mapping[str, Any]) -> Experiment:
    """Give each key that the experiment leaves out its `stored` value. Those are by dotted key."""
    tables, in_force = given(experiment), flatten(filled_in(experiment))
    spelt_out = flatten(tables)
    for key, value in stored.items():
        table, _, name = key.partition(".")
        if table == "objectives":
            if name in experiment.objectives:
                tables[table][name] = value | tables[table][name]
        elif key not in spelt_out and in_force.get(key) != value:
            (tables.setdefault(table, {}) if name else tables)[name or key] = value
    if tables == given(experiment):
        return experiment
    try:
        return Experiment(**tables)
    except UserError:
        return experiment  # what it does spell out differs, and the caller will name that
