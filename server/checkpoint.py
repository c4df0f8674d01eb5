"""What `--resume` needs. Each file is replaced in one step, so a kill leaves the old or the new."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedpareto.core.layout import ModelState
from fedpareto.core.storage import read_json, read_tensors, tensor_bytes, write_atomic, write_json
from fedpareto.core.task import Task
from fedpareto.strategies.state import ClientInfo, RunSetup, ServerState

from .folder import TASK, RunFolder

INITIAL, STATE = "initial.safetensors", "state.safetensors"
_VECTORS = ("parameters", "buffers")


@dataclass(frozen=True)
class Checkpoint:
    """A run as it was saved. `best` is the state that `keep = "best"` has chosen so far."""

    setup: RunSetup
    state: ServerState
    best: ServerState | None
    warnings: list[str]


class Checkpoints:
    """The stored state of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._saved_clients: dict[str, ClientInfo] | None = None

    def load(self) -> Checkpoint | None:
        """Return the run as last saved; None if it never opened."""
        place = self._folder.checkpoint
        if not (place / STATE).exists():
            return None
        stored = read_json(self._folder.path / TASK)
        clients = {
            name: ClientInfo.model_validate(client) for name, client in stored["clients"].items()
        }
        initial = ModelState(**read_tensors(place / INITIAL)[0])
        setup = RunSetup(Task.model_validate(stored["task"]), initial, clients, stored["reach"])
        self._saved_clients = dict(clients)
        tensors, notes = read_tensors(place / STATE)
        best = _unpack("best", tensors, notes) if "best" in notes else None
        return Checkpoint(setup, _unpack("progress", tensors, notes), best, notes["warnings"])

    def save(self, checkpoint: Checkpoint) -> None:
        setup = checkpoint.setup
        place = self._folder.checkpoint
        if self._saved_clients is None:
            write_atomic(place / INITIAL, tensor_bytes(vars(setup.initial), {}))
        if self._saved_clients != setup.clients:
            self._saved_clients = dict(setup.clients)
            clients = {name: client.model_dump() for name, client in setup.clients.items()}
            task = setup.task.model_dump(mode="json")
            write_json(
                self._folder.path / TASK, {"task": task, "clients": clients, "reach": setup.reach}
            )
        tensors: dict[str, Tensor] = {}
        notes: dict[str, Any] = {"warnings": checkpoint.warnings}
        for role, state in (("progress", checkpoint.state), ("best", checkpoint.best)):
            if state is not None:
                notes[role] = fields = dict(vars(state))
                vectors = {name: fields.pop(name) for name in _VECTORS} | fields.pop("moments")
                tensors |= {_prefix(role) + name: vector for name, vector in vectors.items()}
        write_atomic(place / STATE, tensor_bytes(tensors, notes))


def _prefix(role: str) -> str:
    return "" if role == "progress" else f"{role}/"


def _unpack(role: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> ServerState:
    names = (name.rpartition("/") for name in tensors)
    moments = {last: tensors[a + b + last] for a, b, last in names if a + b == _prefix(role)}
    vectors = {name: moments.pop(name) for name in _VECTORS}
    return ServerState(**notes[role] | vectors, moments=moments)


def saved_warnings(folder: RunFolder) -> list[str]:
    """Return the warnings of a run in progress, as of its last checkpoint."""
    file = folder.checkpoint / STATE
    return list(read_tensors(file)[1]["warnings"]) if file.exists() else []
