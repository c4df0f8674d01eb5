"""Finding the user's code from a reference such as `my_models:build`."""

import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from typing import Any

from .errors import UserError, blamed_on

LIVE_OBJECT = "<python object>"
"""Stands in, on the wire and on disk, for code that was given as an object and has no path."""


_allowed: ContextVar[Collection[str] | None] = ContextVar("allowed", default=None)


@contextmanager
def importing_only(allowed: Collection[str]) -> Iterator[None]:
    """In a block that works on a stored folder, import no code of the user's but these modules."""
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def resolve(key: str, reference: object, folder: Path) -> Any:
    """Import what the setting `key` names, looking in `folder` first. Objects pass through."""
    if not isinstance(reference, str):
        return reference
    if reference == LIVE_OBJECT:
        raise UserError(
            f"{key} was given as a Python object, which only the process that made it can use. "
            'Put it in a module and name it as "module:name".'
        )
    module, _, name = reference.partition(":")
    allowed = _allowed.get()
    if allowed is not None and module not in allowed and reference not in allowed:
        raise UserError(
            f"This folder sets {key} to {reference}, which would be imported from {folder} and "
            f"run. If you trust that code, add --allow {module}."
        )
    _forget_namesake(module, folder)
    # The folders stay on the path, for the user's code may import its neighbours later.
    sys.path[:] = dict.fromkeys([str(folder), *sys.path, str(Path.cwd())])
    importlib.invalidate_caches()
    with blamed_on(f"{key}: importing {reference} from {folder}"):
        return reduce(getattr, name.split("."), importlib.import_module(module))


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, so that importing the package does not load torch."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    return find


def _forget_namesake(module: str, folder: Path) -> None:
    """Let two experiments in one process each have their own `models.py`."""
    file = folder / f"{module}.py"
    loaded = getattr(sys.modules.get(module), "__file__", None)
    if loaded and file.is_file() and Path(loaded).resolve() != file.resolve():
        del sys.modules[module]
