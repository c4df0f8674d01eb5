"""The settings of one run."""

import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedpareto.core.errors import UserError

from . import overrides
from .conflicts import conflicts
from .explain import explain
from .sections import Settings
from .shorthand import expand, merge


class Experiment(Settings):
    """The settings of one run: `Experiment("file.toml")`, keywords, or keywords over a file.

    Args:
        file: An experiment file in TOML. Its paths are relative to its own folder.
        **settings: The file's keys, as docs/experiment-file.md lists them, with a dict for each
            table. Beside a file, a dict changes only the keys that it names. Three also take
            Python objects: `model` a torch module, `data` a dict of torch datasets by client, and
            `objectives` a dict of `Objective`s by name.

    Raises:
        UserError: If a key is unknown, a value is invalid, or two settings cannot hold together.

    An experiment cannot be changed, and its keys can be read as attributes, as in
    `experiment.local.lr`. Only the constructor and the keys are public.

    Example:
        Experiment("experiment.toml", rounds=50, strategy={"rule": "chebyshev"})
    """

    def __init__(self, file: str | os.PathLike[str] | None = None, /, **settings: Any) -> None:
        if file is not None:
            settings = merge(read_settings(Path(file)), settings)
        settings = expand(settings)
        if isinstance(folder := settings.get("base_dir", "."), str):
            settings["base_dir"] = str(Path(folder).absolute())
        where = "" if file is None else f"{file}: "
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(where + explain(error, type(self))) from None
        if problems := list(conflicts(self)):
            raise UserError(where + " ".join(problems[:5]))


def read_settings(file: Path) -> dict[str, Any]:
    """Read an experiment file, and anchor its paths at the file's folder."""
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"Cannot read {file}: {error.strerror}. `fedpareto init` writes an experiment file."
        ) from error
    except ValueError as error:
        raise UserError(f"{file} is not valid TOML in UTF-8: {error}.") from error
    if not settings:
        raise UserError(f"{file} has no settings. `fedpareto init` writes an experiment file.")
    if isinstance(folder := settings.get("base_dir", "."), str):
        settings["base_dir"] = os.path.normpath(file.absolute().parent / folder)
    return settings


def load_experiment(file: Path, assignments: Iterable[str] = ()) -> Experiment:
    """Read an experiment file with the command line's `KEY=VALUE` changes."""
    settings = overrides.apply(read_settings(file), assignments)
    try:
        return Experiment(**settings)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
