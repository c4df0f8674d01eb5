"""Files that survive a crash, show any damage, and are their owner's alone."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
from filelock import BaseFileLock, FileLock

from .errors import FedparetoError, UserError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
"""The version of everything that is stored. `migrations.py` reads the earlier ones."""
FIRST_WITH_CHECKSUMS = 2
SHARE_WITH_GROUP = "FEDPARETO_SHARE_WITH_GROUP"
"""With this variable set to 1, the owner's group may use the results too."""
REPLACE_ATTEMPTS, REPLACE_PAUSE_SECONDS = 100, 0.05


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def is_vacant(folder: Path, *leftovers: Path) -> bool:
    """Say whether a folder is absent, or holds at most what an interrupted start leaves."""
    return not folder.exists() or (
        folder.is_dir() and all(path in leftovers for path in folder.rglob("*"))
    )


def file_mode() -> int:
    return 0o660 if os.environ.get(SHARE_WITH_GROUP) == "1" else 0o600


def owners_only(name: str, flags: int) -> int:
    """The `opener` with which `open` makes a file that other users cannot read."""
    return os.open(name, flags, file_mode())


def make_folder(path: Path) -> None:
    """Make a folder that other users cannot enter. One that holds something stays as it is."""
    shared = file_mode() & 0o070
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(exist_ok=True, mode=0o770 if shared else 0o700)
    if not shared and path.stat().st_mode & 0o077 and not any(path.iterdir()):
        with suppress(PermissionError):  # it may be another user's
            path.chmod(0o700)


def lock_on(path: Path, *, wait: bool = True) -> BaseFileLock:
    return FileLock(path, timeout=-1 if wait else 0, mode=file_mode())


def write_atomic(path: Path, content: bytes, *, secret: bool = False, sync: bool = True) -> None:
    """Replace a file in one step.

    With `sync`, the new content also survives a power cut. A `secret` is never shared.
    """
    mode = 0o600 if secret else file_mode()
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    _replace(draft, path)
    if sync and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses to replace a file while a reader or a virus scanner has it open."""
    for _ in range(REPLACE_ATTEMPTS - 1):
        try:
            draft.replace(path)
            return
        except PermissionError:
            time.sleep(REPLACE_PAUSE_SECONDS)
    draft.replace(path)


def checksum(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def sealed(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return an object with the format's version before it, and its checksum behind."""
    own = {key: value for key, value in content.items() if key not in ("format", "checksum")}
    versioned = {"format": FORMAT, **own}
    return versioned | {"checksum": checksum(json.dumps(versioned).encode())}


def unsealed(path: Path, text: str | bytes) -> dict[str, Any]:
    """Parse the JSON of what `sealed` returned; raise ValueError if it is damaged."""
    content = json.loads(text)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it carries no format number")
    versioned = {key: value for key, value in content.items() if key != "checksum"}
    if "checksum" in content and content["checksum"] != checksum(json.dumps(versioned).encode()):
        raise ValueError("its checksum is wrong")
    require_known_format(path, content["format"])
    if "checksum" not in content and content["format"] >= FIRST_WITH_CHECKSUMS:
        raise ValueError("it has lost its checksum")
    return content


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UserError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}. "
            "Upgrade fedpareto."
        )


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return json.dumps(sealed(content), indent=1).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomic(path, json_bytes(content))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return unsealed(path, path.read_bytes())
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def tensor_bytes(tensors: Mapping[str, "Tensor"], notes: Mapping[str, Any]) -> bytes:
    """Serialise tensors with sealed notes. Copies are taken, since tied tensors are refused."""
    from safetensors.torch import save  # credentials are stored without torch

    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    notes = sealed({**notes, "tensors": _checksum_of_tensors(copies)})
    return save(copies, {"fedpareto": json.dumps(notes)})


def read_notes(path: Path) -> dict[str, Any]:
    """Return the notes that `tensor_bytes` wrote, without reading the tensors."""
    with _opened(path) as (_, notes):
        return notes


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """Return the tensors and the notes that `tensor_bytes` wrote."""
    with _opened(path) as (file, notes):
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if "checksum" in notes and notes["tensors"] != _checksum_of_tensors(tensors):
            raise ValueError("its checksum is wrong")
        return tensors, notes


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            yield file, unsealed(path, (file.metadata() or {})["fedpareto"])
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error


def _checksum_of_tensors(tensors: Mapping[str, "Tensor"]) -> str:
    from .layout import sha256_of

    names = sorted(tensors)
    return checksum(json.dumps([names, sha256_of(map(tensors.get, names))]).encode())


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file if it can be read, and yet lacks what is taken from it."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise unreadable(path, ValueError("it does not hold what it should")) from error


def unreadable(path: Path, error: Exception) -> FedparetoError:
    """Explain a failed read. Where the machine is at fault, the file is not blamed."""
    missing = FileNotFoundError | IsADirectoryError | NotADirectoryError
    if isinstance(error, OSError) and not isinstance(error, missing):
        kind = UserError if isinstance(error, PermissionError) else FedparetoError
        return kind(f"Cannot read {path}: {error.strerror or error}.")
    return UserError(f"{path} is missing or damaged ({error}). Restore it from a copy.")
