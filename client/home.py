"""The folder that a site's operator names with `--state`: its runs, and its audit log."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from fedpareto.core.errors import UserError, cannot_write
from fedpareto.core.names import folder_name
from fedpareto.core.storage import lock_on, make_folder, read_json, write_json
from fedpareto.privacy import journal
from fedpareto.training.state import MODEL, RECORD, StateFolder

from .audit import AuditLog

log = logging.getLogger(__name__)

RUNS = "runs"


@dataclass(frozen=True)
class SiteFolder:
    """A site's state. One run may lie at its top, and any number in folders under `runs`."""

    path: Path
    name: str = ""

    @property
    def audit(self) -> AuditLog:
        return AuditLog(self.path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other processes out, which would push this client off the server."""
        self.check_usable()
        try:
            lock = lock_on(self.path / "lock", wait=False).acquire()
        except Timeout:
            raise UserError(f"Another client is already running in {self.path}.") from None
        with lock:
            yield

    def check_usable(self) -> None:
        """Raise unless the folder can be written, and is empty or this client's own."""
        try:
            make_folder(self.path)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise cannot_write(f"The state folder {self.path}", error) from error
        for folder in (self.path, *self._below()[:1]):
            StateFolder(folder, self.name).check_owner()

    def for_run(self, run: str, *, top_first: bool, many: bool) -> StateFolder:
        """Return a run's folder. Without `many`, a top that belongs to another run is refused."""
        top, below = (
            StateFolder(p, self.name) for p in (self.path, self.path / RUNS / folder_name(run))
        )
        if below.path.exists():
            return below
        if (top.record() or {}).get("run") == run or (top_first and top.is_free()):
            return top
        if not many:
            raise top.taken("belongs to another run, and only a client with --stay serves several")
        return below

    def runs(self) -> dict[str, StateFolder]:
        """Return the stored runs by their ids, with the one that finished last at the end."""
        states = [StateFolder(folder, self.name) for folder in (self.path, *self._below())]
        records = [(record, state) for state in states if (record := state.record())]
        records.sort(
            key=lambda pair: ((pair[1].path / MODEL).exists(), pair[0].get("finished", ""))
        )
        return {record["run"]: state for record, state in records}

    def with_those_in(self, listed: Path | None) -> list[Path]:
        """Return this folder, and the site's others that a file has `listed`."""
        others = read_json(listed)["folders"] if listed and listed.exists() else []
        return list(dict.fromkeys([*map(Path, others), self.path.absolute()]))

    def enter_in(self, listed: Path | None) -> None:
        """Add this folder to the list. Only a later run with `start_from` reads that."""
        if listed is None:
            return
        folders = [str(path) for path in self.with_those_in(listed) if path.exists()]
        try:
            make_folder(listed.parent)
            with lock_on(listed.with_name(f"{listed.name}.lock")):
                write_json(listed, {"folders": folders})
        except OSError as error:
            log.warning("%s", cannot_write(str(listed), error))

    def forget(self, run: str) -> None:
        """Delete what is stored of a run. The audit log stays, and says so."""
        state = self.runs()[run]
        self.audit.write(run, "forgotten", 0)
        if state.path == self.path:
            shutil.rmtree(state.path / journal.FOLDER, ignore_errors=True)
            state.erase()
        else:
            shutil.rmtree(state.path)

    def _below(self) -> list[Path]:
        return sorted(record.parent for record in self.path.glob(f"{RUNS}/*/{RECORD}"))
