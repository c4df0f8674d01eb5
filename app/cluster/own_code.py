"""The user's Python files: found on the driver, and imported on a worker that lacks them.

A module keeps its path, so its `__file__` and its tracebacks are those of one machine.
"""

import ast
import importlib.abc
import importlib.util
import itertools
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


def own_modules(names: Iterable[str], base_dir: Path) -> dict[str, SourceFile]:
    """Read these modules and all that they import, but for those that are installed."""
    on_path = [Path(entry).absolute() for entry in sys.path]
    folders = [base_dir, *filter(_is_own, on_path), Path.cwd()]
    found: dict[str, SourceFile] = {}
    seen: set[str] = set()
    due = list(names)
    while due:
        name = due.pop()
        if name in seen or name.partition(".")[0] in ("", "fedpareto"):
            continue
        seen.add(name)
        source = _script() if name == "__main__" else _find(name, folders)
        if source is not None:
            found[name] = source
            due += itertools.filterfalse(_is_loaded_from_elsewhere, _imports_of(name, source))
        due.append(name.rpartition(".")[0])
    found.pop("__main__", None)  # what the script itself defines is pickled whole
    return found | _folders_without_init(found)


def _is_own(path: Path) -> bool:
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(map(path.is_relative_to, installed)))


def _is_loaded_from_elsewhere(name: str) -> bool:
    """Then `import statistics` does not mean the user's `statistics.py`."""
    file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
    return file is not None and not _is_own(Path(file))


def _script() -> SourceFile | None:
    path = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
    if path.suffix == ".py" and path.is_file() and _is_own(path):
        return SourceFile(path, path.read_bytes())
    return None


def _find(name: str, folders: Iterable[Path]) -> SourceFile | None:
    for folder in folders:
        stem = folder.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return SourceFile(path, path.read_bytes())
    return None


def _imports_of(name: str, source: SourceFile) -> Iterator[str]:
    """Yield what the `import` statements may mean, also those inside functions."""
    package = name.split(".") if source.is_package else name.split(".")[:-1]
    try:
        tree = ast.parse(source.content)
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package[: len(package) + 1 - node.level] if node.level else []
            if node.module:
                parts.append(node.module)
            yield from (".".join([*parts, alias.name]) for alias in node.names)


def _folders_without_init(found: Mapping[str, SourceFile]) -> dict[str, SourceFile]:
    """Stand an empty `__init__.py` in for each namespace package."""
    packages = {}
    for name, source in found.items():
        folder = source.path.parent if source.is_package else source.path
        while "." in name:
            name = name.rpartition(".")[0]
            folder = folder.parent
            if name not in found:
                packages[name] = SourceFile(folder / "__init__.py", b"")
    return packages


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, modules: Mapping[str, SourceFile]) -> None:
        self.modules = modules
        self._contents = {str(source.path): source.content for source in modules.values()}

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        if fullname not in self.modules:
            return None
        return importlib.util.spec_from_loader(fullname, self)

    def get_filename(self, fullname: str) -> str:
        return str(self.modules[fullname].path)

    def get_data(self, path: str) -> bytes:
        if path in self._contents:
            return self._contents[path]
        return Path(path).read_bytes()


def install(modules: Mapping[str, SourceFile]) -> None:
    """Import these modules from here on, in place of any file and of an earlier task's."""
    for earlier in [finder for finder in sys.meta_path if isinstance(finder, _Importer)]:
        sys.meta_path.remove(earlier)
        for name in earlier.modules:
            sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Importer(modules))
