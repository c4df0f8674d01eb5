"""Processes that a one-machine run starts, and ends again."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedpareto.core.errors import UserError
from fedpareto.core.imports import LIVE_OBJECT
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import filled_in, flatten

MAX_PROCESSES = 64
GRACE_SECONDS = 10


def require_processes(experiment: Experiment, count: int, *, server_too: bool) -> None:
    """Raise unless the experiment can be handed to other processes, and so many of them."""
    if count > MAX_PROCESSES:
        raise UserError(
            f"This back end starts a process for each of the {count} clients, and the limit is "
            f"{MAX_PROCESSES}. Use --backend memory."
        )
    live = [key for key, code in experiment.client_code.items() if not isinstance(code, str)]
    if server_too:
        live += [
            key for key, value in flatten(filled_in(experiment)).items() if value == LIVE_OBJECT
        ]
    if live:
        raise UserError(
            f"{live[0]} is a Python object, which only the memory back end can use. Put it in a "
            'module and name it as "module:name".'
        )


class Children:
    """Each child leads its own process group and logs to a file. All are ended on leaving."""

    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        self._logs = logs
        self._environment = {
            **os.environ,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            **environment,
        }
        self.started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[object], cwd: str | None = None) -> subprocess.Popen[bytes]:
        with (self._logs / f"{len(self.started)}.log").open("wb") as log:
            self.started.append(
                subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=cwd,
                    env=self._environment,
                    start_new_session=True,
                )
            )
        return self.started[-1]

    def output(self, child: subprocess.Popen[bytes]) -> str:
        log = self._logs / f"{self.started.index(child)}.log"
        return log.read_text("utf-8", errors="replace").strip()

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        for child in reversed(self.started):
            child.terminate()
        for child in reversed(self.started):
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=GRACE_SECONDS)
            if os.name == "posix":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            child.wait()
