"""What `--resume` needs. Each file is replaced in one step, so a kill leaves the old or the new."""

from fedpareto.core.layout import ModelState
from fedpareto.core.storage import read_json, read_tensors, tensor_bytes, write_atomic, write_json
from fedpareto.core.task import Task
from fedpareto.strategies.federation import Charter, Seat
from fedpareto.strategies.progress import Progress

from .folder import TASK, RunFolder

INITIAL, STATE = "initial.safetensors", "state.safetensors"


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._saved_seats: dict[str, Seat] | None = None

    def load(self) -> tuple[Charter, Progress, list[str]] | None:
        """Return the run as last saved, with its warnings; None if it never opened."""
        place = self._folder.checkpoint
        if not (place / STATE).exists():
            return None
        stored = read_json(self._folder.path / TASK)
        seats = {name: Seat.model_validate(seat) for name, seat in stored["clients"].items()}
        initial = ModelState(**read_tensors(place / INITIAL)[0])
        charter = Charter(Task.model_validate(stored["task"]), initial, seats, stored["reach"])
        self._saved_seats = dict(seats)
        tensors, notes = read_tensors(place / STATE)
        return charter, Progress(**notes["progress"] | tensors), notes["warnings"]

    def save(self, charter: Charter, progress: Progress, warnings: list[str]) -> None:
        place = self._folder.checkpoint
        if self._saved_seats is None:
            write_atomic(place / INITIAL, tensor_bytes(vars(charter.initial), {}))
        if self._saved_seats != charter.seats:
            self._saved_seats = dict(charter.seats)
            clients = {name: seat.model_dump() for name, seat in charter.seats.items()}
            task = charter.task.model_dump(mode="json")
            write_json(
                self._folder.path / TASK, {"task": task, "clients": clients, "reach": charter.reach}
            )
        fields = dict(vars(progress))
        tensors = {name: fields.pop(name) for name in ("parameters", "buffers")}
        write_atomic(
            place / STATE, tensor_bytes(tensors, {"progress": fields, "warnings": warnings})
        )


def saved_warnings(folder: RunFolder) -> list[str]:
    """Return the warnings of a run in progress, as of its last checkpoint."""
    file = folder.checkpoint / STATE
    return list(read_tensors(file)[1]["warnings"]) if file.exists() else []
