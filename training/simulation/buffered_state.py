"""The state folder of a simulated client, which is written only when the run checkpoints."""

from collections.abc import Collection, Mapping, Sequence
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
from fedpareto.training.state import DATA, MODEL, RECORD, PersonalModel, StateFolder

from .personal_models import PersonalModels

MOST_LISTED = 100


class BufferedState(StateFolder):
    """`originals` is shared by a run's clients, so that their final models can be one file.

    The client's personal models are on its `shelf` in `models`.
    """

    def __init__(
        self, path: Path, name: str, originals: list[Path], models: PersonalModels, shelf: int
    ) -> None:
        super().__init__(path, name)
        self._originals = originals
        self._joined: tuple[Join, Path] | None = None
        self._models = models
        self.shelf = shelf
        self._written: Collection[int] = ()
        self._checkpointed: Collection[int] | None = None
        self._data_note: dict[str, Any] | None = None
        self._stash: tuple[int, Tensor] | None = None

    def resume_personal(
        self, accepted: int, round: int, size: int
    ) -> tuple[PersonalModel | None, list[str]]:
        return super().resume_personal(accepted, round, size) if accepted else (None, [])

    def bind(self) -> None:
        """A simulated client's folder is its run's from the start."""

    def data_note(self) -> dict[str, Any] | None:
        return read_json(self.path / DATA) if (self.path / DATA).exists() else None

    def note_data(self, note: dict[str, Any]) -> None:
        self._data_note = note

    def remember(self, join: Join, code_folder: Path) -> None:
        self._joined = join, code_folder

    def _record_of(self, join: Join, code_folder: Path) -> dict[str, Any]:
        """Many clients are counted, since a list of them in each one's folder would fill a disk."""
        data = join.settings["data"]
        if isinstance(names := data.get("clients"), list) and len(names) > MOST_LISTED:
            settings = join.settings | {"data": data | {"clients": len(names)}}
            join = join.model_copy(update={"settings": settings})
        return super()._record_of(join, code_folder)

    def personal(self, round: int) -> PersonalModel | None:
        return self._models.get(self.shelf, round) or super().personal(round)

    def keep_personal(self, round: int, model: PersonalModel, older: Sequence[int]) -> None:
        self._models.put(self.shelf, round, model, list(older))

    def stash(self, round: int, updates: Tensor) -> None:
        self._stash = round, updates

    def stashed(self, round: int) -> Tensor | None:
        return self._stash[1] if self._stash and self._stash[0] == round else None

    def drop_stash(self) -> None:
        self._stash = None

    def flush(self, rounds: Collection[int]) -> None:
        """Write these rounds' personal models, beside those that the last checkpoint names."""
        if note := self._data_note:
            self._data_note = None
            make_folder(self.path)
            write_atomic(self.path / DATA, json_bytes(note), sync=False)
        found = {round: self._models.get(self.shelf, round) for round in rounds}
        unsaved = {at: model for at, model in found.items() if model and at not in self._written}
        for round, model in unsaved.items():
            make_folder(self.path)
            self._write_personal(round, model, sync=False)
        self._written = [round for round, model in found.items() if model]
        if unsaved and self._checkpointed is not None:
            self._prune(*rounds, *self._checkpointed)
        self._checkpointed = rounds

    def close(
        self, model: dict[str, Tensor], round: int, keep: Sequence[int], notes: Mapping[str, Any]
    ) -> None:
        assert self._joined is not None
        self.flush([round, *keep])
        make_folder(self.path)
        record = self._record_of(*self._joined) | self._closing_record(round, notes)
        draft = draft_of(self.path / MODEL)
        try:
            draft.hardlink_to(self._originals[-1])
            draft.replace(self.path / MODEL)
        except (OSError, IndexError):  # not every file system has hard links
            write_atomic(self.path / MODEL, tensor_bytes(model, {}), sync=False)
            self._originals.append(self.path / MODEL)
        write_atomic(self.path / RECORD, json_bytes(record), sync=False)
        self._prune(round, *keep)
