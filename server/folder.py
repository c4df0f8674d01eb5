"""The run folder: claiming it, and the files that users read."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedpareto.core.errors import UserError, listing
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import filled_in, flatten, to_toml
from fedpareto.core.storage import draft_of, is_vacant, read_json, write_atomic, write_json

EXPERIMENT, METRICS, SUMMARY = "experiment.toml", "metrics.jsonl", "summary.json"
MODEL, TASK, SCORES = "model.safetensors", "task.json", "scores.json"
CHECKPOINT, CLIENTS = "checkpoint", "clients"

_MAY_CHANGE = {
    *("rounds", "evaluate_every", "timeout", "min_clients", "stop_below", "device", "tensorboard"),
    *("base_dir", "local.stack", "strategy.true_stationarity", "patience", "baselines"),
}
_PATHS = {"start_from", "data.path", "data.files"}


class RunFolder:
    """The folder that holds one run's settings, results and checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / CHECKPOINT
        self._lock, self._identity = self.checkpoint / "lock", self.checkpoint / "run.json"
        self.planned_rounds: int | None = None
        """The rounds that a resumed run was last set to play."""

    @classmethod
    @contextmanager
    def claim(cls, path: Path, experiment: Experiment, *, resume: bool) -> Iterator["RunFolder"]:
        """Make a new run folder or reopen one, for this process alone.

        A new folder is removed again if a mistake keeps its run from starting.
        """
        folder, existed = cls(path), path.exists()
        is_new = folder.require_usable(experiment, resume=resume)
        try:
            folder.checkpoint.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder._lock, timeout=0).acquire()
        except Timeout:
            raise UserError(f"Another process is running in {path}.") from None
        except OSError as error:
            raise UserError(f"Cannot write the run folder {path}: {error.strerror}.") from error
        try:
            with lock:
                if is_new:
                    write_json(folder._identity, {"run": uuid.uuid4().hex})
                else:
                    folder.planned_rounds = folder.settings()["rounds"]
                # Last, so that a folder counts as vacant until it can be resumed.
                write_atomic(path / EXPERIMENT, to_toml(experiment).encode())
                yield folder
        except UserError:
            if is_new and not (path / TASK).exists():
                (path / EXPERIMENT).unlink()
                for part in (path / CLIENTS, folder.checkpoint):
                    shutil.rmtree(part, ignore_errors=True)
                if not existed:
                    path.rmdir()
            raise

    def require_usable(
        self, experiment: Experiment, *, resume: bool, paths_may_change: bool = True
    ) -> bool:
        """Raise unless the experiment can run here; return whether it would start afresh."""
        path = self.path
        if resume and not path.exists():
            raise UserError(
                f"There is no run folder {path} to resume. Leave out --resume to start."
            )
        drafts = map(draft_of, (self._identity, path / EXPERIMENT))
        if is_vacant(path, self.checkpoint, self._lock, self._identity, *drafts):
            return True
        is_run = self._identity.is_file()
        if not (resume and is_run):
            also = ", or add --resume to go on with its run" if is_run else ""
            raise UserError(
                f"{path} already exists, and is never overwritten. Choose another --out{also}."
            )
        before, now = self.settings(), flatten(filled_in(experiment))
        free = set(_MAY_CHANGE)
        if paths_may_change and before.get("data.files", {}).keys() <= experiment.data.files.keys():
            free |= _PATHS
        differences = [
            f"{key} is {now.get(key, 'unset')} and was {before.get(key, 'unset')}"
            for key in sorted((before.keys() | now.keys()) - free)
            if before.get(key) != now.get(key)
        ]
        if differences:
            raise UserError(
                f"Cannot resume {path} with other settings: {listing(differences)}. Repeat any "
                "--set that it started with. To go on from its model with other settings, start "
                "a new run with start_from."
            )
        if (done := len(self.history())) > experiment.rounds:
            raise UserError(f"{path} has already run {done} rounds; set rounds to at least that.")
        return False

    @property
    def run(self) -> str:
        return str(read_json(self._identity)["run"])

    def settings(self) -> dict[str, Any]:
        """Return the settings that the run last had, by dotted key, as this release reads them."""
        return flatten(filled_in(Experiment(self.path / EXPERIMENT)))

    def history(self) -> list[dict[str, Any]]:
        """Read the lines of metrics. One that is still being written is left out."""
        file = self.path / METRICS
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{file} is damaged ({error}). Restore it from a copy.") from error

    def rewind(self, round: int) -> list[dict[str, Any]]:
        """Drop the lines of rounds that no checkpoint covers, and return the rest."""
        kept = [line for line in self.history() if line["round"] <= round]
        write_atomic(self.path / METRICS, "".join(map(as_line, kept)).encode())
        return kept


def as_line(metrics: Mapping[str, Any]) -> str:
    return json.dumps(metrics) + "\n"
