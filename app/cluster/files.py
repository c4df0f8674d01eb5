"""Folders that travel between the driver and a worker, which share no file system."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedpareto.core.storage import draft_of, make_folder, write_atomic

Files = dict[str, bytes | None]
"""Contents by relative path, and None for a deleted file. Hard links have the very same object."""

BATCH_BYTES = 16 * 2**20
BATCH_FILES = 10_000
_SCRATCH = "fedpareto-worker-"


class Scratch:
    """A worker's stand-in for a folder of the driver's. Its `path` ends in that folder's.

    It is removed at the latest when this object is dropped.
    """

    def __init__(self, original: Path) -> None:
        self._root = tempfile.TemporaryDirectory(prefix=_SCRATCH)
        self.path = Path(self._root.name, *Path(os.path.normpath(original)).parts[1:])

    def remove(self) -> None:
        self._root.cleanup()


def without_scratch(text: str) -> str:
    """Let a message name the driver's files, in place of their stand-ins."""
    root = re.escape(str(Path(tempfile.gettempdir(), _SCRATCH)))
    return re.sub(rf"{root}\w+", "", text)


def paths_in(folder: Path, subfolders: Iterable[str] = (".",)) -> Iterator[str]:
    """Yield the files below some of a folder's subfolders, relative to the folder."""
    for subfolder in subfolders:
        for parent, _, names in os.walk(folder / subfolder):
            relative = Path(parent).relative_to(folder).as_posix()
            yield from (f"{relative}/{name}" for name in names)


def read_files(folder: Path, paths: Iterable[str]) -> Iterator[Files]:
    """Yield the files in batches of a bounded size."""
    batch: Files = {}
    by_inode: dict[int, bytes] = {}
    size = 0
    for path in paths:
        file = folder / path
        if file.exists():
            inode = file.stat().st_ino
            if inode not in by_inode:
                by_inode[inode] = file.read_bytes()
                size += len(by_inode[inode])
            batch[path] = by_inode[inode]
        else:
            batch[path] = None
        if size >= BATCH_BYTES or len(batch) >= BATCH_FILES:
            yield batch
            batch = {}
            by_inode = {}
            size = 0
    if batch:
        yield batch


def write_files(folder: Path, files: Files) -> None:
    written: dict[int, Path] = {}
    for path, content in files.items():
        file = folder / path
        if content is None:
            file.unlink(missing_ok=True)
            continue
        make_folder(file.parent)
        twin = written.get(id(content)) if content else None
        if twin is None or not _link(file, twin):
            write_atomic(file, content, sync=False)
            written[id(content)] = file


def _link(file: Path, twin: Path) -> bool:
    draft = draft_of(file)
    try:
        draft.hardlink_to(twin)
    except OSError:  # not every file system has hard links
        return False
    draft.replace(file)
    return True


class Changes:
    """Finds the files of a folder that the driver has not got as they are now."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._delivered: dict[str, int] = {}
        self._seen: dict[str, int] = {}

    def look(self) -> list[str]:
        """List the new and the replaced files, and then the deleted ones."""
        self._seen = {path: self._stamp(path) for path in paths_in(self._folder)}
        changed = [path for path, stamp in self._seen.items() if self._delivered.get(path) != stamp]
        return changed + [path for path in self._delivered if path not in self._seen]

    def confirm(self) -> None:
        """Note that the driver has all that the last look found."""
        self._delivered = self._seen

    def _stamp(self, path: str) -> int:
        status = (self._folder / path).stat()
        return hash((status.st_ino, status.st_mtime_ns, status.st_size))
