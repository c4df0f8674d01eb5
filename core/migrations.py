"""Reading what earlier releases stored. No other module knows how their files differ.

Each function takes what was read, and returns it as this release would have written it. Files are
not changed by being read, so a folder may be read-only. Format 1 has no checksums, and was written
by the commits a1e2a81 and 46b237d.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.sections import Data

from . import registry
from .settings import Experiment
from .storage import FORMAT

if TYPE_CHECKING:
    from torch import nn

    from fedpareto.core.protocol.messages import Join

    from .layout import Layout, ModelState
    from .schema import ObjectiveSpec
    from .task import Task

Stored = dict[str, Any]

CHANGED_DEFAULTS = ("data.split", "data.fold_punctuation")
"""The keys of a job that mean something else when they are left out than they once did."""


def settings(tables: Mapping[str, Any], version: int) -> Stored:
    """Spell out what format 1 left to its defaults."""
    if version == FORMAT:
        return dict(tables)
    data = dict(tables.get("data", {}))
    source = data.get("source", "python" if "factory" in data else Data().source)
    reads = registry.SOURCES[source].reads.split()
    if "split" in reads:
        data.setdefault("split", "random")
    by_values = data.get("split") == "stable" or "group" in data
    if "fold_punctuation" in reads and by_values and not _has_epsilon(tables):
        data.setdefault("fold_punctuation", False)
    return {**tables, "data": data}


def run_settings(tables: Mapping[str, Any], version: int, folder: Path) -> Stored:
    """In format 1 a simulation's noise followed from the seed. It kept no journal of its sums."""
    migrated = settings(tables, version)
    if version == FORMAT or not _has_epsilon(tables):
        return migrated
    simulated = not (folder / "checkpoint" / "journal.json").exists()
    return migrated | {"privacy": {"noise_from_seed": simulated, **tables["privacy"]}}


def client_record(record: Stored) -> Stored:
    """Format 1 listed a job's capabilities. That of a1e2a81 has a strategy in place of the work."""
    if record["format"] == FORMAT:
        return record
    tables = settings(record["settings"], record["format"])
    tables.pop("needs_a_newer_release", None)
    job = ClientJob.of(Experiment(**tables))
    work = record.get("work") or job.work.model_dump(mode="json")
    return {"held": record["assigned"], **record, "settings": job.encode(), "work": work}


def private_secret(secret: Stored, join: Join | None) -> Stored:
    """Format 1 hashed the job in another way, and was not bound to the server's `Join`."""
    if secret["format"] == FORMAT or join is None or join.run != secret["run"]:
        return secret
    from .protocol import digests

    job = ClientJob.decode(join.settings, join.work)
    return secret | {"job": digests.of_job(job), "start": digests.of_start(join)}


def private_answer(note: Stored) -> Stored:
    """Format 1 named an answer by its request, which it hashed in another way.

    So the answer goes to the first request that asks for its round and phase again. That tells
    the server nothing new: it gets the same numbers, for the same sites and shares.
    """
    if note["format"] == FORMAT:
        return note
    return note | {"answer": note["request"], "request": "", "context": ""}


def data_note(note: Stored, run: str, key: str) -> Stored:
    """A note's key is its run and a hash of the task, which had fewer fields in format 1."""
    if note["format"] == FORMAT or not note["run"].startswith(run):
        return note
    return note | {"run": key}


def ledger(stored: Stored) -> Stored:
    """Format 1 knew neither a run's releases nor its last round."""
    if stored["format"] == FORMAT:
        return stored
    unknown: Stored = {"releases": None, "round": 0, "answers": {}}
    charges = [
        {**charge, "epsilon_if_all_collude": charge["epsilon"], **unknown}
        for charge in stored["charges"]
    ]
    return stored | {"charges": charges}


def authority(manifest: Stored) -> Stored:
    """a1e2a81 had no enrolment, and did not list the clients that were removed."""
    return {"removed": [], "enrolled": {}, **manifest}


def description(stored: Stored) -> Stored:
    """Format 1 of `describe` told whether a column has negative numbers."""
    columns = [{k: v for k, v in column.items() if k != "signed"} for column in stored["columns"]]
    return stored | {"columns": columns}


def run_setup(stored: Stored) -> Stored:
    """Format 1 summed no statistics, and did not say which runs it went on from."""
    return {"statistics": {}, "origin": {}, **stored}


def checkpoint_notes(notes: Stored) -> Stored:
    """a1e2a81 counted no traffic, and format 1 has no checksum of its lines of metrics."""
    return {"traffic": {}, "metrics": None, **notes}


def holds_diverged_state(notes: Stored, summary: Mapping[str, Any]) -> bool:
    """a1e2a81 checkpointed a state that had diverged, and kept the sound one as its model."""
    return "traffic" not in notes and summary.get("status") == "diverged"


def state_of_model(state: Any, model: ModelState, round: int) -> Any:
    """Take such a server's state back to the model of a round."""
    accepted = {name: min(last, round) for name, last in state.accepted.items()}
    return replace(
        state, round=round, parameters=model.parameters, buffers=model.buffers, accepted=accepted
    )


def task(stored: Task, describe: Callable[[str], ObjectiveSpec]) -> Task:
    """a1e2a81 did not record the names of an own objective's metrics."""
    objectives = [
        describe(spec.name) if spec.kind == "custom" and spec.metrics is None else spec
        for spec in stored.objectives
    ]
    return type(stored)(**{**stored.model_dump(), "objectives": objectives})


def keeps_its_wrapper(model: nn.Module, layout: Layout) -> bool:
    """a1e2a81 stored a compiled or a parallel module under its wrapper's names."""
    from .torch_private import inner_name

    wrapped = any(inner_name(name) != name for name in layout.names)
    return wrapped and model.state_dict().keys() >= set(layout.names)


def _has_epsilon(tables: Mapping[str, Any]) -> bool:
    return "epsilon" in tables.get("privacy", {})
