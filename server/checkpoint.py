"""What `--resume` needs. Each file is replaced in one step, so a kill leaves the old or the new."""

from fedpareto.core.layout import ModelState
from fedpareto.core.storage import read_json, read_tensors, tensor_bytes, write_atomic, write_json
from fedpareto.core.task import Task
from fedpareto.strategies.state import ClientInfo, RunSetup, ServerState

from .folder import TASK, RunFolder

INITIAL, STATE = "initial.safetensors", "state.safetensors"


class Checkpoints:
    """The stored state of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._saved_clients: dict[str, ClientInfo] | None = None

    def load(self) -> tuple[RunSetup, ServerState, list[str]] | None:
        """Return the run as last saved, with its warnings; None if it never opened."""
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
        return setup, ServerState(**notes["progress"] | tensors), notes["warnings"]

    def save(self, setup: RunSetup, state: ServerState, warnings: list[str]) -> None:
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
        fields = dict(vars(state))
        tensors = {name: fields.pop(name) for name in ("parameters", "buffers")}
        write_atomic(
            place / STATE, tensor_bytes(tensors, {"progress": fields, "warnings": warnings})
        )


def saved_warnings(folder: RunFolder) -> list[str]:
    """Return the warnings of a run in progress, as of its last checkpoint."""
    file = folder.checkpoint / STATE
    return list(read_tensors(file)[1]["warnings"]) if file.exists() else []
