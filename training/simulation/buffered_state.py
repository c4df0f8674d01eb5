"""The state folder of a simulated client, which is written only when the run checkpoints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fedpareto.core.protocol.messages import Join
from fedpareto.core.storage import (
    draft_of,
    json_bytes,
    make_folder,
    read_json,
    tensor_bytes,
    write_atomic,
)
from fedpareto.training.earlier_rows import ROWS
from fedpareto.training.state import DATA, MODEL, PERSONAL, RECORD, UPDATE_STATE, StateFolder

from .buffered_store import BufferedStore
from .round_table import RoundTable

MOST_LISTED = 100


class SharedState:
    """What the states of a run's simulated clients have in common.

    `model_files` are the copies of the final model, so that the clients can link to one file.
    """

    def __init__(self, clients: int) -> None:
        self.personal_models = RoundTable(clients)
        self.update_states = RoundTable(clients)
        self.model_files: list[Path] = []
        self.folds: dict[int, SharedState] = defaultdict(lambda: SharedState(clients))


class BufferedState(StateFolder):
    """`place` is the client's own in the `shared` tables."""

    personal_models: BufferedStore
    update_states: BufferedStore

    def __init__(
        self, path: Path, name: str, fold: int = 0, *, shared: SharedState, place: int
    ) -> None:
        super().__init__(path, name, fold)
        self.place = place
        self.personal_models = BufferedStore(
            path, self._prefix + PERSONAL, table=shared.personal_models, place=place
        )
        self.update_states = BufferedStore(
            path, self._prefix + UPDATE_STATE, table=shared.update_states, place=place
        )
        self._shared = shared
        self._folds: list[BufferedState] = []
        self._rows_note: bytes | None = None
        self._model_files = shared.model_files
        self._joined: tuple[Join, Path] | None = None
        self._data_note: dict[str, Any] | None = None
        self._stash: tuple[int, Tensor] | None = None

    def of_fold(self, fold: int) -> "BufferedState":
        shared = self._shared.folds[fold]
        self._folds.append(
            BufferedState(self.path, self.name, fold, shared=shared, place=self.place)
        )
        return self._folds[-1]

    def bind(self) -> None:
        """A simulated client's folder is its run's from the start."""

    def data_note(self) -> dict[str, Any] | None:
        return read_json(self.path / DATA) if (self.path / DATA).exists() else None

    def note_data(self, note: dict[str, Any]) -> None:
        self._data_note = note

    def note_rows(self, content: bytes) -> None:
        self._rows_note = content

    def remember(self, join: Join, code_folder: Path) -> None:
        self._joined = join, code_folder

    def _record_of(self, join: Join, code_folder: Path) -> dict[str, Any]:
        """Many clients are counted, since a list of them in each one's folder would fill a disk."""
        data = join.settings["data"]
        if isinstance(names := data.get("clients"), list) and len(names) > MOST_LISTED:
            settings = join.settings | {"data": data | {"clients": len(names)}}
            join = join.model_copy(update={"settings": settings})
        return super()._record_of(join, code_folder)

    def stash(self, round: int, updates: Tensor) -> None:
        self._stash = round, updates

    def stashed(self, round: int) -> Tensor | None:
        return self._stash[1] if self._stash and self._stash[0] == round else None

    def drop_stash(self) -> None:
        self._stash = None

    def flush(self, rounds: Sequence[int]) -> None:
        """Write what the client has kept of these rounds."""
        self._write_data_note()
        self.personal_models.flush(rounds)
        self.update_states.flush(rounds)
        for fold in self._folds:
            fold.flush(rounds)

    def _write_data_note(self) -> None:
        if self._data_note:
            make_folder(self.path)
            write_atomic(self.path / DATA, json_bytes(self._data_note), sync=False)
            self._data_note = None
        if self._rows_note:
            make_folder(self.path)
            write_atomic(self.path / ROWS, self._rows_note, sync=False)
            self._rows_note = None

    def close(self, model: dict[str, Tensor], round: int, notes: Mapping[str, Any]) -> None:
        assert self._joined is not None
        self._write_data_note()
        make_folder(self.path)
        record = self._record_of(*self._joined) | self._closing_record(round, notes)
        draft = draft_of(self.path / MODEL)
        try:
            draft.hardlink_to(self._model_files[-1])
            draft.replace(self.path / MODEL)
        except (OSError, IndexError):  # not every file system has hard links
            write_atomic(self.path / MODEL, tensor_bytes(model, {}), sync=False)
            self._model_files.append(self.path / MODEL)
        write_atomic(self.path / RECORD, json_bytes(record), sync=False)
