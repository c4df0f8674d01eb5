"""A client's state folder: its run, what it keeps between rounds, and the final global model."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import Tensor

from fedpareto.core import migrations
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import Join
from fedpareto.core.release import release
from fedpareto.core.storage import (
    blaming,
    file_mode,
    make_folder,
    read_json,
    read_tensors,
    tensor_bytes,
    write_atomic,
    write_json,
)

from .earlier_rows import ROWS
from .round_store import PersonalModel, RoundStore

RECORD, INITIAL, MODEL = "client.json", "initial.safetensors", "model.safetensors"
SCORES, REPORT, DATA = "scores.json", "report.html", "data.json"
_STASH, _STARTED = "sketched.safetensors", "started"
ASKED = "asked.json"
PERSONAL, UPDATE_STATE = "personal", "update-state"
_OTHER_FILES = (INITIAL, SCORES, REPORT, DATA, ROWS, ASKED, f"*{_STASH}", ".*.part")


class StateFolder:
    """What one client keeps on disk for one run. The files of a `fold` begin with its number."""

    def __init__(self, path: Path, name: str, fold: int = 0) -> None:
        self.path = path
        self.name = name
        self._prefix = f"fold-{fold}-" if fold else ""
        self.personal_models = RoundStore(path, self._prefix + PERSONAL)
        self.update_states = RoundStore(path, self._prefix + UPDATE_STATE)

    def of_fold(self, fold: int) -> "StateFolder":
        """Return the state in which a fold's model keeps its vectors from round to round."""
        return StateFolder(self.path, self.name, fold)

    def check_owner(self) -> None:
        if record := self.record():
            if record["name"] != self.name:
                raise self.taken(f"belongs to the client {record['name']}")
        elif not self.is_free():
            raise self.taken(f"already holds a model or a run, and no {RECORD} that says whose")

    def is_free(self) -> bool:
        """A run that failed before its first round leaves the folder free."""
        return not ((self.path / _STARTED).exists() or (self.path / MODEL).exists())

    def bind(self) -> None:
        (self.path / _STARTED).touch(file_mode())

    def record(self) -> dict[str, Any] | None:
        if not (self.path / RECORD).exists():
            return None
        with blaming(self.path / RECORD):
            return migrations.client_record(read_json(self.path / RECORD))

    def remember(self, join: Join, code_folder: Path) -> None:
        """Keep the invitation, for a runtime that starts a new process for every request."""
        vectors = {"parameters": join.parameters, "buffers": join.buffers, "frozen": join.frozen}
        make_folder(self.path)
        write_atomic(self.path / INITIAL, tensor_bytes(vectors, {}))
        write_json(self.path / RECORD, (self.record() or {}) | self._record_of(join, code_folder))

    def recall(self) -> Join | None:
        record = self.record()
        if record is None:
            return None
        fields = {key: value for key, value in record.items() if key in Join.model_fields}
        with blaming(self.path / RECORD):
            return Join.model_validate(fields | read_tensors(self.path / INITIAL)[0])

    def personal(self, round: int) -> PersonalModel | None:
        return self.personal_models.get(round)

    def personal_path(self, round: int) -> Path:
        return self.personal_models.path(round)

    def data_note(self) -> dict[str, Any] | None:
        """Return what was noted of the client's data, once the run has trained on it."""
        noted = (self.path / DATA).exists() and not self.is_free()
        return read_json(self.path / DATA) if noted else None

    def note_data(self, note: dict[str, Any]) -> None:
        make_folder(self.path)
        write_json(self.path / DATA, note)

    def note_rows(self, content: bytes) -> None:
        make_folder(self.path)
        write_atomic(self.path / ROWS, content)

    def stash(self, round: int, updates: Tensor) -> None:
        """Hold a sketched round's whole updates until its second exchange."""
        content = tensor_bytes({"updates": updates}, {"round": round})
        write_atomic(self.path / (self._prefix + _STASH), content, sync=False)

    def stashed(self, round: int) -> Tensor | None:
        file = self.path / (self._prefix + _STASH)
        if not file.exists():
            return None
        tensors, notes = read_tensors(file)
        return tensors["updates"] if notes["round"] == round else None

    def close(self, model: dict[str, Tensor], round: int, notes: Mapping[str, Any]) -> None:
        """Keep the final global model, and note the round of the personal one that goes with it."""
        write_atomic(self.path / MODEL, tensor_bytes(model, {}))
        write_json(self.path / RECORD, (self.record() or {}) | self._closing_record(round, notes))
        for file in self.path.glob(f"*{_STASH}"):
            file.unlink()

    def erase(self) -> None:
        """Delete the run's files. Its record goes last, so that this can be done again."""
        self.personal_models.erase()
        self.update_states.erase()
        for pattern in (*_OTHER_FILES, MODEL, _STARTED, RECORD):
            for path in self.path.glob(pattern):
                path.unlink()

    def _closing_record(self, round: int, notes: Mapping[str, Any]) -> dict[str, Any]:
        when = {"finished": datetime.now(UTC).isoformat(), "version": release()}
        return {"personal_round": round, **when, **notes}

    def _record_of(self, join: Join, code_folder: Path) -> dict[str, Any]:
        return {"name": self.name, "code_folder": str(code_folder), **join.model_dump(mode="json")}

    def taken(self, why: str) -> UserError:
        return UserError(
            f"The state folder {self.path} {why}. It is left as it is; choose another --state."
        )
