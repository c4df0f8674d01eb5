"""A client's state folder: its run, its personal model, and the final global model.

A personal model is stored under the round that made it. The one that the server last accepted
stays until a later one is accepted, so a round that is played twice starts from the same place.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import Tensor

from fedpareto.core import migrations
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import Join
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

RECORD, INITIAL, MODEL = "client.json", "initial.safetensors", "model.safetensors"
SCORES, REPORT, DATA = "scores.json", "report.html", "data.json"
_STASH, _STARTED = "sketched.safetensors", "started"
ASKED, _PERSONAL = "asked.json", "personal-*.safetensors"
_OTHER_FILES = (INITIAL, SCORES, REPORT, DATA, ASKED, _STASH, ".*.part")
_ROUNDS_UNDONE = 2
"""A run that diverges takes back the round that showed it, and the one before."""


@dataclass(frozen=True)
class PersonalModel:
    parameters: Tensor
    buffers: Tensor


class StateFolder:
    """What one client keeps on disk for one run."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name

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
        path = self.personal_path(round)
        return PersonalModel(**read_tensors(path)[0]) if path.exists() else None

    def set_aside(self, has_diverged: Callable[[PersonalModel], bool]) -> None:
        """Move the personal models that have diverged out of the way, so that none is built on."""
        for path in map(self.personal_path, self._stored_rounds()):
            with suppress(UserError):  # a damaged one is named when it is needed
                if has_diverged(PersonalModel(**read_tensors(path)[0])):
                    path.replace(_aside(path, "diverged"))

    def resume_personal(
        self, accepted: int, round: int, size: int
    ) -> tuple[PersonalModel | None, list[str]]:
        """Return the personal model to go on from, if there is one yet, and any warnings.

        If it is not the one that the server names, the newest sound one is stored in its place.
        """
        with suppress(UserError):
            if (model := self.personal(accepted)) and len(model.parameters) == size:
                return model, []
        path = self.personal_path(accepted)
        if path.exists():
            trouble = "is damaged, and was set aside"
            path.replace(_aside(path, "damaged"))
        elif _aside(path, "diverged").exists():
            trouble = "has diverged, and was set aside"
        else:
            trouble = "is missing, as when the server's run folder is an older copy"
        stored = self._stored_rounds()
        if not accepted and max(stored, default=0) <= round + _ROUNDS_UNDONE:
            return None, []
        told = f"its {path.name} {trouble}."
        for other in stored:
            with suppress(UserError):
                if (model := self.personal(other)) and len(model.parameters) == size:
                    self._write_personal(accepted, model, sync=True)
                    return model, [f"{told} It goes on from its personal model of round {other}."]
        return None, [f"{told} It has no other personal model, and starts afresh."]

    def data_note(self) -> dict[str, Any] | None:
        """Return what was noted of the client's data, once the run has trained on it."""
        noted = (self.path / DATA).exists() and not self.is_free()
        return read_json(self.path / DATA) if noted else None

    def note_data(self, note: dict[str, Any]) -> None:
        make_folder(self.path)
        write_json(self.path / DATA, note)

    def keep_personal(self, round: int, model: PersonalModel, older: Sequence[int]) -> None:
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
        write_json(self.path / RECORD, (self.record() or {}) | self._closing_record(round, notes))
        (self.path / _STASH).unlink(missing_ok=True)
        self._prune(round, *keep)

    def erase(self) -> None:
        """Delete the run's files. Its record goes last, so that this can be done again."""
        for pattern in (f"*{_PERSONAL}", *_OTHER_FILES, MODEL, _STARTED, RECORD):
            for path in self.path.glob(pattern):
                path.unlink()

    def _closing_record(self, round: int, notes: Mapping[str, Any]) -> dict[str, Any]:
        return {"personal_round": round, "finished": datetime.now(UTC).isoformat(), **notes}

    def _record_of(self, join: Join, code_folder: Path) -> dict[str, Any]:
        return {"name": self.name, "code_folder": str(code_folder), **join.model_dump(mode="json")}

    def personal_path(self, round: int) -> Path:
        return self.path / f"personal-{round}.safetensors"

    def _write_personal(self, round: int, model: PersonalModel, *, sync: bool) -> None:
        write_atomic(self.personal_path(round), tensor_bytes(vars(model), {}), sync=sync)

    def _prune(self, *kept: int) -> None:
        for round in set(self._stored_rounds()).difference(kept):
            self.personal_path(round).unlink()

    def _stored_rounds(self) -> list[int]:
        """List the personal models' rounds, newest first. An operator's own copies do not count."""
        found = (
            re.fullmatch("personal-(0|[1-9][0-9]*)", p.stem) for p in self.path.glob(_PERSONAL)
        )
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def taken(self, why: str) -> UserError:
        return UserError(
            f"The state folder {self.path} {why}. It is left as it is; choose another --state."
        )


def _aside(path: Path, why: str) -> Path:
    return path.with_name(f"{why}-{path.name}")
