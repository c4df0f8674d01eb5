"""What a client asks of a data source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedpareto.core.errors import UserError, listing
from fedpareto.core.names import CLIENTS
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Counts, Description
from fedpareto.core.schema import Schema
from fedpareto.core.seeds import generator
from fedpareto.core.settings.sections import Settings
from fedpareto.core.stored_settings import started_from
from fedpareto.data.corruption import corrupt_labels
from fedpareto.data.policy import DataPolicy
from fedpareto.data.reader import Reader
from fedpareto.data.rows import ClientData
from fedpareto.objectives.arrays import Floats


@dataclass(frozen=True)
class Access:
    """The files and the code that the machine's operator has handed over.

    `read_ahead` holds a table that was read to name the clients, until the run's source takes it.
    `earlier` has the folders in which earlier runs noted the rows that they trained on.
    """

    path: Path | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    factory: Callable[[str], Any] | None = None
    reader: Reader = "site"
    read_ahead: dict[str, Any] = field(default_factory=dict, compare=False)
    earlier: Sequence[Path] = ()

    @classmethod
    def granted_by(cls, experiment: Settings) -> "Access":
        files = {name: experiment.locate(path) for name, path in experiment.data.files.items()}
        path = experiment.locate(experiment.data.path) if experiment.data.path else None
        earlier = [folder / CLIENTS for folder in started_from(experiment)]
        return cls(path, files, reader="owner", earlier=earlier)

    def file_of(self, name: str = "") -> Path:
        if path := self.files.get(name, self.path):
            return path
        raise UserError(
            "This source reads your own files, and none is named. Give a client --data, or for "
            "a run on one machine set data.path or [data.files]."
        )


class Source(ABC):
    """Serves any client of one run. A process has one, so simulated clients share its memory."""

    def __init__(self, job: ClientJob, access: Access) -> None:
        self.job = job
        self.access = access
        self.policy = DataPolicy.of(job)

    @abstractmethod
    def describe(self, name: str) -> Description:
        """Say what the server needs in order to fix the task."""

    @abstractmethod
    def load(self, name: str, schema: Schema) -> ClientData:
        """Return a client's rows in the agreed form."""

    def count(self, name: str, schema: Schema) -> Counts:
        raise UserError(f"Source {self.job.data.source} has no columns to count.")

    def binned(self, name: str, edges: list[list[float]]) -> Floats:
        """Count a client's rows for a private opening."""
        raise UserError(f"Source {self.job.data.source} has no columns to count.")

    def load_corrupt(self, name: str, schema: Schema) -> ClientData:
        """Return the rows of an attacker that corrupts its own data."""
        data = self.load(name, schema)
        rng = generator(self.job.seed, "corrupt", name)
        train = corrupt_labels(data.train, schema, rng, by_row=self.policy.isolates_rows)
        return replace(data, train=train)

    def clients(self) -> int | list[str]:
        """Return the clients that the data holds, for an experiment that names none."""
        raise UserError("Name each client's file in [data.files], or set data.path and split_by.")

    def place_of(self, name: str) -> int:
        if name not in self._places:
            raise UserError(
                f"The experiment has no client {name!r}; its clients are {listing(self._places)}. "
                "Use one of these names, or list yours in data.clients."
            )
        return self._places[name]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.job.client_names or ())}


class FixedSchema(Source):
    """A source whose inputs and objectives need no agreeing."""

    @abstractmethod
    def schema(self, name: str) -> Schema: ...

    def describe(self, name: str) -> Description:
        return Description(name=name, known=self.schema(name))
