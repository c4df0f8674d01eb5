"""Files that survive a crash, and the version that each stored format carries."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from .errors import FedparetoError, UserError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
REPLACE_ATTEMPTS, REPLACE_PAUSE_SECONDS = 100, 0.05


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def is_vacant(folder: Path, *leftovers: Path) -> bool:
    """Say whether a folder is absent, or holds at most what an interrupted start leaves."""
    return not folder.exists() or (
        folder.is_dir() and all(path in leftovers for path in folder.rglob("*"))
    )


def write_atomic(path: Path, content: bytes, *, mode: int = 0o666, sync: bool = True) -> None:
    """Replace a file in one step. With `sync`, the new content also survives a power cut."""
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


def json_bytes(content: Mapping[str, Any]) -> bytes:
    """Serialise an object together with the format's version."""
    return json.dumps({"format": FORMAT, **content}, indent=1).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomic(path, json_bytes(content))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _versioned(path, json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def tensor_bytes(tensors: Mapping[str, "Tensor"], notes: Mapping[str, Any]) -> bytes:
    """Serialise tensors with versioned notes. Copies are taken, since tied tensors are refused."""
    from safetensors.torch import save  # credentials are stored without torch

    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return save(copies, {"fedpareto": json.dumps({"format": FORMAT, **notes})})


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """Return the tensors and the notes that `tensor_bytes` wrote."""
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            notes = _versioned(path, json.loads((file.metadata() or {})["fedpareto"]))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file if it can be read, and yet lacks what is taken from it."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise unreadable(path, ValueError("it does not hold what it should")) from error


def _versioned(path: Path, content: object) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it carries no format number")
    if content["format"] > FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this release reads up to format "
            f"{FORMAT}. Upgrade fedpareto."
        )
    return content


def unreadable(path: Path, error: Exception) -> FedparetoError:
    """Explain a failed read. Where the machine is at fault, the file is not blamed."""
    missing = FileNotFoundError | IsADirectoryError | NotADirectoryError
    if isinstance(error, OSError) and not isinstance(error, missing):
        kind = UserError if isinstance(error, PermissionError) else FedparetoError
        return kind(f"Cannot read {path}: {error.strerror or error}.")
    return UserError(f"{path} is missing or damaged ({error}). Restore it from a copy.")
