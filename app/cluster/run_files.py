"""A study's run folder on the driver, while a worker plays the run.

Only the run's own files go to the worker, and only those that it has changed come back.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from fedpareto.core.errors import UserError
from fedpareto.core.storage import draft_of, lock_on, make_folder
from fedpareto.server import folder
from fedpareto.server.folder import CHECKPOINT, CLIENTS, MODEL, STATE, SUMMARY

from .files import Files, paths_in, read_files, write_files

_RESULTS = (folder.EXPERIMENT, folder.TASK, folder.METRICS, folder.SCORES, folder.POINTS)
_LOCK = f"{CHECKPOINT}/lock"
_LAST = (f"{CHECKPOINT}/{STATE}", f"./{MODEL}", f"./{SUMMARY}")
"""In this order, no file gets ahead of those that it rests on."""


@contextmanager
def lent(path: Path) -> Iterator[list[Files]]:
    """Yield what a worker needs to resume the run in a folder, and keep other processes out."""
    make_folder(path / CHECKPOINT)
    try:
        lock = lock_on(path / _LOCK, wait=False).acquire()
    except Timeout:
        raise UserError(f"Another process is running in {path}.") from None
    with lock:
        own = [*_RESULTS, MODEL, SUMMARY, *paths_in(path, (CHECKPOINT, CLIENTS))]
        yield list(read_files(path, (name for name in own if name != _LOCK)))


def update(path: Path, files: Files) -> None:
    """Write into a folder that is lent. An interruption leaves a run that can be resumed."""
    written = [name for name, content in files.items() if content is not None]
    first = [name for name in written if name not in (*_LAST, _LOCK)]
    last = [name for name in _LAST if name in written]
    deleted = [name for name, content in files.items() if content is None]
    (path / SUMMARY).unlink(missing_ok=True)  # with the new settings, it would pass for finished
    write_files(path, {name: files[name] for name in (*first, *last, *deleted)})


def create(path: Path, files: Files) -> None:
    """An interruption leaves the whole folder, or none."""
    if path.exists():
        raise UserError(f"Another process has made {path} while a worker played that run.")
    draft = draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    write_files(draft, files)
    draft.rename(path)
