"""The run folder: claiming it, and the files that users read."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from fedpareto.core import migrations
from fedpareto.core.errors import UserError, cannot_write, listing
from fedpareto.core.names import CLIENTS as CLIENTS
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import filled_in, flatten
from fedpareto.core.storage import (
    blaming,
    draft_of,
    is_vacant,
    lock_on,
    make_folder,
    read_json,
    read_notes,
    read_tensors,
    write_atomic,
    write_json,
)
from fedpareto.core.stored_settings import EXPERIMENT as EXPERIMENT
from fedpareto.core.stored_settings import read_stored, stored_bytes, with_stored

from .metrics_file import as_line, read_lines, too_short

METRICS, SUMMARY = "metrics.jsonl", "summary.json"
MODEL, TASK, SCORES = "model.safetensors", "task.json", "scores.json"
POINTS = "points.json"
CHECKPOINT = "checkpoint"
INITIAL, STATE, JOURNAL = "initial.safetensors", "state.safetensors", "journal.json"

_MAY_CHANGE = {
    *("rounds", "evaluate_every", "timeout", "min_clients", "stop_below", "device", "tensorboard"),
    *("base_dir", "local.stack", "strategy.true_stationarity", "patience", "baselines", "may_vary"),
    *("give_up_after", "privacy.trusted_server", "subgroups", "data.known_in_advance"),
}
_LIMITS = {"stop_below", "patience", "min_clients", "give_up_after"}
"""Only leaving these out can lift them, so a resumed run does not take them over."""
_RATES = {"local.lr", "strategy.lr"}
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

        A new folder is removed again if a mistake keeps its run from starting. One that held a run
        stays, since the sites know its id.
        """
        folder, existed, held_run = cls(path), path.exists(), (path / EXPERIMENT).exists()
        is_new = folder.require_usable(experiment, resume=resume)
        try:
            make_folder(path)
            make_folder(folder.checkpoint)
            lock = lock_on(folder._lock, wait=False).acquire()
        except Timeout:
            raise UserError(f"Another process is running in {path}.") from None
        except OSError as error:
            raise cannot_write(f"The run folder {path}", error) from error
        try:
            with lock:
                if is_new:
                    folder._start_afresh()
                else:
                    folder.planned_rounds = folder.settings()["rounds"]
                # Last, so that a folder counts as vacant until it can be resumed.
                write_atomic(path / EXPERIMENT, stored_bytes(experiment))
                yield folder
        except UserError:
            if not held_run and not (path / TASK).exists() and not folder._is_paid_for():
                (path / EXPERIMENT).unlink()
                for part in (path / CLIENTS, folder.checkpoint):
                    shutil.rmtree(part, ignore_errors=True)
                if not existed:
                    path.rmdir()
            raise

    def _is_paid_for(self) -> bool:
        """Whether sites may have spent ε on the opening, which they repeat only for this run."""
        return (self.checkpoint / JOURNAL).exists()

    def resumed(self, experiment: Experiment) -> Experiment:
        """Give the keys that an experiment leaves out the values of the run that is in here."""
        if not (self._identity.is_file() and self._holds_training()):
            return experiment
        stored = {key: own for key, own in self.settings().items() if key not in _LIMITS}
        if self.summary().get("status") == "diverged":
            stored.pop("strategy.lr", None)  # by default it follows from the local rate
        return with_stored(experiment, stored)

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
        is_run, trained = self._identity.is_file(), self._holds_training()
        if resume and not is_run and (trained or (self.checkpoint / STATE).exists()):
            read_json(self._identity)  # names the file
        if not is_run or (trained and not resume):
            also = ", or add --resume (in Python, resume=True) to go on with its run" * is_run
            raise UserError(
                f"{path} already exists, and is never overwritten. Choose another --out{also}."
            )
        differences = self._differences(experiment, paths_may_change)
        if not trained and (differences or not resume):
            return True  # a run that never got through a round may be mended in any way
        if differences:
            raise UserError(
                f"Cannot resume with other settings than those in {path / EXPERIMENT}: "
                f"{listing(differences)}. To go on from its "
                "model with other settings, start a new run with start_from."
            )
        if trained:
            self._require_whole()
            self._require_onward(experiment)
        if (done := len(self.history())) > experiment.rounds:
            raise UserError(f"{path} has already run {done} rounds; set rounds to at least that.")
        return False

    def summary(self) -> dict[str, Any]:
        """Return the last outcome. It follows from the other files, so damage to it is no loss."""
        with suppress(UserError):
            return read_json(self.path / SUMMARY)
        return {}

    def _differences(self, experiment: Experiment, paths_may_change: bool) -> list[str]:
        before, now = self.settings(), flatten(filled_in(experiment))
        free = set(_MAY_CHANGE)
        if paths_may_change and before.get("data.files", {}).keys() <= experiment.data.files.keys():
            free |= _PATHS
        if paths_may_change and self.summary().get("status") == "diverged":
            free |= _RATES
        return [
            f"{key} is {now.get(key, 'unset')} and was {before.get(key, 'unset')}"
            for key in sorted((before.keys() | now.keys()) - free)
            if before.get(key) != now.get(key)
        ]

    def _require_onward(self, experiment: Experiment) -> None:
        """Sites answer each round of a private run once, with noise that is set for so many."""
        mend = "To go on from its model, start a new run with start_from."
        if experiment.private and self.summary().get("status") == "diverged":
            raise UserError(f"A private run cannot go back to a round before it diverged. {mend}")
        if experiment.rounds and not self.settings()["rounds"]:
            raise UserError(f"This run only scored a model, so it cannot go on to train. {mend}")
        if experiment.noisy and experiment.rounds != (planned := self.settings()["rounds"]):
            raise UserError(f"The noise of this run is fixed for its {planned} rounds. {mend}")

    def _holds_training(self) -> bool:
        """Any one sign of a finished round counts, and so does a checkpoint that cannot be read."""
        metrics = self.path / METRICS
        is_finished = self.summary().get("status") == "finished"  # a run that only scores has none
        if (metrics.exists() and metrics.stat().st_size) or self._model_round() or is_finished:
            return True
        with suppress(UserError):
            return bool(self.saved_round())
        return True

    def saved_round(self) -> int:
        """Return the round of the checkpoint, or 0 if there is none."""
        state = self.checkpoint / STATE
        if not state.exists():
            return 0
        with blaming(state):
            return int(read_tensors(state)[1]["progress"]["round"])

    def _model_round(self) -> int:
        with suppress(UserError):
            return int(read_tensors(self.path / MODEL)[1].get("round", 0))
        return 0

    def _require_whole(self) -> None:
        """Raise, before anything is touched, unless the files are sound and belong together."""
        read_json(self._identity)
        read_tensors(self.checkpoint / INITIAL)
        for file in (self.path / TASK, self.path / SCORES, self.checkpoint / JOURNAL):
            if file.exists() or file.name == TASK:
                read_json(file)
        for file in self.checkpoint.glob("single-*.safetensors"):
            read_tensors(file)
        read_notes(self.checkpoint / STATE)
        round = self.saved_round()
        with blaming(self.path / METRICS):
            lines = len({line["round"] for line in self.history()} & set(range(1, round + 1)))
        if lines < round:
            raise too_short(self.path / METRICS, lines, round)
        if (newer := self._model_round()) > round:
            raise UserError(
                f"{self.checkpoint / STATE} is of round {round}, older than the model of round "
                f"{newer}. Restore it from a newer copy, or start a new run with start_from."
            )

    def _start_afresh(self) -> None:
        """The run keeps any id that it has, so that the sites' state folders still belong to it."""
        for path in (
            self.checkpoint / STATE,
            *(self.path / name for name in (TASK, MODEL, SUMMARY, POINTS)),
        ):
            path.unlink(missing_ok=True)
        if not self._identity.exists():
            write_json(self._identity, {"run": uuid.uuid4().hex})

    @property
    def has_an_id(self) -> bool:
        """A folder that was copied without its checkpoint has none."""
        return self._identity.is_file()

    @property
    def run(self) -> str:
        with blaming(self._identity):
            return str(read_json(self._identity)["run"])

    def settings(self) -> dict[str, Any]:
        """Return the settings that the run last had, by dotted key, as this release reads them."""
        return flatten(filled_in(read_stored(self.path)))

    def history(self) -> list[dict[str, Any]]:
        """Read the lines of metrics, and check those that the checkpoint covers."""
        state = self.checkpoint / STATE
        if not state.exists():
            return read_lines(self.path / METRICS)
        notes = migrations.checkpoint_notes(read_notes(state))
        with blaming(state):
            rounds = notes["progress"]["round"]
        return read_lines(self.path / METRICS, rounds, notes["metrics"])

    def rewind(self, round: int) -> list[dict[str, Any]]:
        """Drop the lines of rounds that no checkpoint covers, and return the rest."""
        kept = [line for line in self.history() if line["round"] <= round]
        write_atomic(self.path / METRICS, b"".join(map(as_line, kept)))
        return kept
