"""The settings of one run."""

import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from ..errors import UserError
from . import overrides, sections
from .conflicts import conflicts
from .explain import explain
from .sections import MULTI_GRADIENT, Count, Positive
from .shorthand import expand, merge

DEFAULT_CLIENTS = 10
MNIST_WRITERS = 539


class Experiment(sections.Section):
    """The settings of one run: `Experiment("file.toml")`, keywords, or keywords over a file.

    The keywords are the file's keys, with a dict for each table. `model` also takes a torch
    module, `data` a dict of torch datasets by client, and `objectives` a dict of `Objective`s.
    Only the constructor and the keys are public.
    """

    rounds: Count = 100
    seed: Annotated[int, Field(ge=0)] = 0
    evaluate_every: Count = 10
    clients_per_round: Count | None = None
    sampling: sections.Sampling = "uniform"
    timeout: Annotated[float, Field(gt=0, le=30 * 86400)] = 600.0
    min_clients: Count | None = None
    start_from: str | None = None
    stop_below: Positive | None = None
    device: sections.Device = "auto"
    tensorboard: bool = False
    base_dir: str = "."

    data: sections.Data = sections.Data()
    objectives: dict[str, sections.ObjectiveSettings] = Field(default_factory=dict)
    model: sections.Model = sections.Model()
    local: sections.Local = sections.Local()
    strategy: sections.Strategy = sections.Strategy()
    personal: sections.Personal | None = None
    attack: sections.Attack | None = None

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

    @property
    def client_names(self) -> list[str] | None:
        """The expected clients, or None where only the data or the clients can say."""
        data = self.data
        if isinstance(data.clients, list):
            return data.clients
        if data.source == "table":
            return list(data.files) or None
        if data.clients is None and data.source == "leaf":
            return None
        by_writer = data.source == "mnist" and data.partition == "natural"
        count = data.clients or (MNIST_WRITERS if by_writer else DEFAULT_CLIENTS)
        return [f"client-{index}" for index in range(count)]

    @property
    def client_count(self) -> int | None:
        if names := self.client_names:
            return len(names)
        return self.data.clients if isinstance(self.data.clients, int) else None

    @property
    def local_steps(self) -> int:
        return 1 if self.strategy.name in ("mgda", "smgda") else self.local.steps

    @property
    def server_lr(self) -> float:
        if self.strategy.name == "mgda":  # the line search sets the step, for own heads too
            return self.local.lr
        return self.strategy.lr or (self.local.lr if self.strategy.name in MULTI_GRADIENT else 1.0)

    @property
    def weighs_by_length(self) -> bool:
        """Whether the rule is min-norm or the user's. The others aim at the losses as they are."""
        return self.strategy.rule == "min-norm" or self.strategy.rule not in sections.RULES

    @property
    def normalizes(self) -> bool:
        return self.strategy.normalize and self.weighs_by_length

    @property
    def averages_by_rows(self) -> bool:
        strategy = self.strategy
        plain_mean = strategy.aggregator == "mean" and strategy.name not in ("local", "fedmgda+")
        return strategy.average == "rows" and plain_mean

    @property
    def assumed_corrupt(self) -> float:
        if self.strategy.assumed_corrupt is not None:
            return self.strategy.assumed_corrupt
        return self.attack.fraction if self.attack and self.attack.fraction else 0.2

    @property
    def ditto_lambdas(self) -> tuple[float, ...]:
        """The values of Ditto's lambda to choose among; none without personal models."""
        if self.strategy.name == "local":
            return (0.0,)
        if self.personal is None:
            return (sections.DEFAULT_LAMBDA,) if self.strategy.name == "ditto" else ()
        chosen = self.personal.lambda_
        return tuple(self.personal.candidates) if chosen == "auto" else (chosen,)

    @property
    def client_code(self) -> dict[str, Any]:
        """The user's code that clients run, by the key that names it."""
        code = {"model.factory": self.model.factory, "data.factory": self.data.factory}
        code |= {f"objectives.{name}": own.factory for name, own in self.objectives.items()}
        return {key: reference for key, reference in code.items() if reference is not None}

    def locate(self, path: str) -> Path:
        return Path(self.base_dir) / Path(path).expanduser()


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
