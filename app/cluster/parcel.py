"""An experiment, with the user's code and objects, as it travels to a worker. Data files stay."""

import io
import marshal
import os
import pickle
import re
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import given
from fedpareto.core.stored_settings import started_from
from fedpareto.data.sources import Access

from .own_code import SourceFile, install, own_modules

_REFERENCE = re.compile(r"(\w+(?:\.\w+)*):\w+(?:\.\w+)*")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the `modules` that what it pickles comes from."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # with its file's name, which an error message gives
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType):
            self.modules.add(value.__module__ or "")
        return super().reducer_override(value)


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """`earlier_runs` are the folders of `start_from` that the worker will read."""

    settings: bytes
    modules: Mapping[str, SourceFile]
    earlier_runs: list[Path]
    working_folder: Path

    @classmethod
    def of(cls, experiment: Experiment, *, whole_run: bool) -> Self:
        """Pack for a worker that plays the `whole_run`, or else only some of its clients."""
        settings = given(experiment)
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        with blamed_on("Pickling the experiment's Python objects for the cluster"):
            pickler.dump(settings)
        names = [*pickler.modules, *_modules_named_in(settings)]
        reads_earlier_runs = whole_run or experiment.data.is_table
        return cls(
            settings=buffer.getvalue(),
            modules=own_modules(names, Path(experiment.base_dir)),
            earlier_runs=started_from(experiment) if reads_earlier_runs else [],
            working_folder=Path.cwd(),
        )

    def open(self, clients: Collection[str] | None = None) -> Experiment:
        """On the worker, return the experiment. Raise if some, or any, clients' data is absent."""
        install(self.modules)
        with suppress(OSError):  # it only serves the relative paths in the user's own code
            os.chdir(self.working_folder)
        with blamed_on(f"Unpickling the experiment's Python objects on {socket.gethostname()}"):
            settings = pickle.loads(self.settings)
        experiment = Experiment(**settings)
        access = Access.granted_by(experiment)
        files = [file for name, file in access.files.items() if clients is None or name in clients]
        for path in filter(None, [access.path, *files]):
            _require_here(path, "Data files do")
        for path in self.earlier_runs:
            _require_here(path, "The runs of start_from do")
        return experiment


def _modules_named_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for value in settings.values():
        if isinstance(value, dict):
            yield from _modules_named_in(value)
        elif isinstance(value, str):
            reference = _REFERENCE.fullmatch(value)
            if reference:
                yield reference[1]


def _require_here(path: Path, subject: str) -> None:
    if not path.exists():
        raise UserError(
            f"The worker on {socket.gethostname()} has no {path}. {subject} not travel to a "
            "cluster: put a copy at the same path on every machine, or use a shared disk."
        )
