"""A client's state folder: its run, its personal model, and the final global model.

A personal model is stored under the round that made it. The one that the server last accepted
stays until a later one is accepted, so a round that is played twice starts from the same place.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import Join
from fedpareto.core.storage import (
    read_json,
    read_tensors,
    tensor_bytes,
    write_atomic,
    write_json,
)

RECORD, INITIAL, MODEL = "client.json", "initial.safetensors", "model.safetensors"
_STASH, _STARTED = "sketched.safetensors", "started"


@dataclass(frozen=True)
class Personal:
    parameters: Tensor
    buffers: Tensor


class StateFolder:
    """What one client keeps on disk for one run."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other processes out, which would push this client off the server."""
        self.check_usable()
        try:
            lock = FileLock(self.path / "lock", timeout=0).acquire()
        except Timeout:
            raise UserError(f"Another client is already running in {self.path}.") from None
        with lock:
            yield

    def check_usable(self) -> None:
        """Raise unless the folder can be written, and is empty or this client's own."""
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UserError(
                f"The state folder {self.path} cannot be written ({error.strerror})."
            ) from error
        if record := self.record():
            if record["name"] != self.name:
                raise self._taken(f"belongs to the client {record['name']}")
        elif (self.path / MODEL).exists():
            raise self._taken("already holds a model")

    def check_run(self, run: str) -> None:
        """A run that failed before its first round leaves the folder free."""
        bound = (self.path / _STARTED).exists() or (self.path / MODEL).exists()
        if bound and (record := self.record()) and record["run"] != run:
            raise self._taken("belongs to another run")

    def bind(self) -> None:
        (self.path / _STARTED).touch()

    def record(self) -> dict[str, Any] | None:
        return read_json(self.path / RECORD) if (self.path / RECORD).exists() else None

    def remember(self, join: Join, code_folder: Path) -> None:
        """Keep the invitation, for a runtime that starts a new process for every request."""
        vectors = {"parameters": join.parameters, "buffers": join.buffers, "frozen": join.frozen}
        write_atomic(self.path / INITIAL, tensor_bytes(vectors, {}))
        write_json(self.path / RECORD, (self.record() or {}) | self._record_of(join, code_folder))

    def recall(self) -> Join | None:
        if record := self.record():
            return Join.model_validate(record | read_tensors(self.path / INITIAL)[0])
        return None

    def personal(self, round: int) -> Personal | None:
        path = self._personal_path(round)
        return Personal(**read_tensors(path)[0]) if path.exists() else None

    def keep_personal(self, round: int, model: Personal, older: Sequence[int]) -> None:
        """Store a round's personal model, and keep only these older rounds' beside it."""
        self._write_personal(round, model, sync=True)
        self._prune(round, *older)

    def stash(self, round: int, updates: Tensor) -> None:
        """Hold a sketched round's whole updates until its second exchange."""
        content = tensor_bytes({"updates": updates}, {"round": round})
        write_atomic(self.path / _STASH, content, sync=False)

    def stashed(self, round: int) -> Tensor | None:
        if not (self.path / _STASH).exists():
            return None
        tensors, notes = read_tensors(self.path / _STASH)
        return tensors["updates"] if notes["round"] == round else None

    def close(
        self, model: dict[str, Tensor], round: int, keep: Sequence[int], notes: Mapping[str, Any]
    ) -> None:
        """Keep the final global model, the personal model of this round, and those of `keep`."""
        write_atomic(self.path / MODEL, tensor_bytes(model, {}))
        write_json(self.path / RECORD, (self.record() or {}) | {"personal_round": round, **notes})
        (self.path / _STASH).unlink(missing_ok=True)
        self._prune(round, *keep)

    def _record_of(self, join: Join, code_folder: Path) -> dict[str, Any]:
        return {"name": self.name, "code_folder": str(code_folder), **join.model_dump(mode="json")}

    def _personal_path(self, round: int) -> Path:
        return self.path / f"personal-{round}.safetensors"

    def _write_personal(self, round: int, model: Personal, *, sync: bool) -> None:
        write_atomic(self._personal_path(round), tensor_bytes(vars(model), {}), sync=sync)

    def _prune(self, *kept: int) -> None:
        for path in set(self.path.glob("personal-*")) - set(map(self._personal_path, kept)):
            path.unlink()

    def _taken(self, why: str) -> UserError:
        return UserError(
            f"The state folder {self.path} {why}. It is left as it is; choose another --state."
        )
