"""What `--resume` needs. Each file is replaced in one step, so a kill leaves the old or the new."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from fedpareto.core import migrations
from fedpareto.core.errors import UserError
from fedpareto.core.layout import ModelState
from fedpareto.core.settings import Experiment
from fedpareto.core.storage import (
    blaming,
    read_json,
    read_notes,
    read_tensors,
    tensor_bytes,
    write_atomic,
    write_json,
)
from fedpareto.core.task import Task
from fedpareto.data.declared import own_objective
from fedpareto.federation.state import ClientInfo, Origin, RunSetup, ServerState

from .folder import INITIAL, MODEL, STATE, TASK, RunFolder

_VECTORS = ("parameters", "buffers")


@dataclass
class Checkpoint:
    """A run as it is saved.

    `proven` is the latest state whose losses were seen to be sound, and `best` the one that
    `keep = "best"` has chosen so far. `traffic` counts the bytes from each client.
    """

    setup: RunSetup
    state: ServerState
    proven: ServerState
    best: ServerState | None = None
    warnings: list[str] = field(default_factory=list)
    traffic: dict[str, int] = field(default_factory=dict)


class Checkpoints:
    """The stored state of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._saved_clients: dict[str, ClientInfo] | None = None

    def load(self, experiment: Experiment) -> Checkpoint | None:
        """Return the run as last saved; None if it never opened."""
        place = self._folder.checkpoint
        if not (place / STATE).exists():
            return None
        with blaming(place / INITIAL):
            initial = ModelState(**read_tensors(place / INITIAL)[0])
        with blaming(task := self._folder.path / TASK):
            stored = migrations.run_setup(read_json(task))
            clients = {name: ClientInfo.model_validate(c) for name, c in stored["clients"].items()}
            describe = partial(own_objective, experiment)
            agreed = migrations.task(Task.model_validate(stored["task"]), describe)
            setup = RunSetup(
                task=agreed,
                initial=initial,
                clients=clients,
                reach=stored["reach"],
                statistics=stored["statistics"],
                origin=Origin.model_validate(stored["origin"]),
            )
        self._saved_clients = dict(clients)
        tensors, notes = read_tensors(place / STATE)
        with blaming(place / STATE):
            state, proven, best = (
                unpack(role, tensors, notes) for role in ("progress", "proven", "best")
            )
        assert state is not None
        if (
            not len(state.parameters)
            == len(initial.parameters)
            == setup.task.layout.parameters.size
        ):
            raise UserError(
                f"{task}, {place / INITIAL} and {place / STATE} are not of one model. Restore them "
                "from one copy of this run's folder."
            )
        if migrations.holds_diverged_state(notes, self._folder.summary()):
            tensors, kept = read_tensors(self._folder.path / MODEL)
            model = setup.task.layout.flatten(tensors)
            state = migrations.state_of_model(state, model, kept["round"])
        notes = migrations.checkpoint_notes(notes)
        return Checkpoint(setup, state, proven or state, best, notes["warnings"], notes["traffic"])

    def save(self, checkpoint: Checkpoint, metrics: str) -> None:
        """`metrics` is the checksum of the lines of metrics, up to the state's round."""
        setup, place = checkpoint.setup, self._folder.checkpoint
        if self._saved_clients is None:
            write_atomic(place / INITIAL, tensor_bytes(vars(setup.initial), {}))
        if self._saved_clients != setup.clients:
            self._saved_clients = dict(setup.clients)
            clients = {name: client.model_dump() for name, client in setup.clients.items()}
            task = setup.task.model_dump(mode="json")
            opened = {"clients": clients, "reach": setup.reach, "statistics": setup.statistics}
            opened["origin"] = setup.origin.model_dump()
            write_json(self._folder.path / TASK, {"task": task, **opened})
        proven = None if checkpoint.proven is checkpoint.state else checkpoint.proven
        states = {"progress": checkpoint.state, "proven": proven, "best": checkpoint.best}
        tensors, notes = pack(states)
        notes |= {
            "warnings": checkpoint.warnings,
            "traffic": checkpoint.traffic,
            "metrics": metrics,
        }
        write_atomic(place / STATE, tensor_bytes(tensors, notes))


def pack(states: Mapping[str, ServerState | None]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split some states, by their roles, into tensors and what fits JSON."""
    tensors: dict[str, Tensor] = {}
    notes: dict[str, Any] = {}
    for role, state in states.items():
        if state is not None:
            notes[role] = fields = dict(vars(state))
            vectors = {name: fields.pop(name) for name in _VECTORS} | fields.pop("moments")
            tensors |= {_prefix(role) + name: vector for name, vector in vectors.items()}
            folds = {_fold_role(role, own.fold): own for own in fields.pop("folds")}
            fold_tensors, fold_notes = pack(folds)
            tensors |= fold_tensors
            notes |= fold_notes
    return tensors, notes


def _prefix(role: str) -> str:
    return "" if role == "progress" else f"{role}/"


def _fold_role(role: str, fold: int) -> str:
    return f"{role} fold {fold}"


def unpack(
    role: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]
) -> ServerState | None:
    if role not in notes:
        return None
    names = (name.rpartition("/") for name in tensors)
    moments = {last: tensors[a + b + last] for a, b, last in names if a + b == _prefix(role)}
    vectors = {name: moments.pop(name) for name in _VECTORS}
    stored = (unpack(_fold_role(role, fold), tensors, notes) for fold in itertools.count(1))
    folds = tuple(filter(None, itertools.takewhile(bool, stored)))
    return ServerState(**notes[role] | vectors, moments=moments, folds=folds)


def saved_warnings(folder: RunFolder) -> list[str]:
    """Return the warnings of a run in progress, as of its last checkpoint."""
    file = folder.checkpoint / STATE
    return list(read_notes(file)["warnings"]) if file.exists() else []
