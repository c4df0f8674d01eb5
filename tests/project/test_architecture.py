import ast
import importlib
from pathlib import Path

import pytest

from tests.problems import ROOT

MAY_IMPORT = {
    "core": set(),
    "data": {"core"},
    "strategies": {"core"},
    "client": {"core", "data"},
    "server": {"core", "strategies"},
}
MATHS = [
    "minnorm.py",
    "simplex.py",
    "sampling.py",
    "schedules.py",
    "rules/*.py",
    "aggregators/*.py",
]
PUBLIC = {
    "fedpareto": "Experiment Objective load run",
    "fedpareto.strategies": "FMGDA FSMGDA Ditto best_lambda min_norm",
    "fedpareto.client": "client_app",
    "fedpareto.server": "server_app",
    "fedpareto.pareto": "dominates hypervolume ideal nadir non_dominated "
    "stationarity weakly_non_dominated",
}


def imports(file):
    package = ["fedpareto", *Path(file).relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    used = {
        path[1]
        for file in (ROOT / folder).rglob("*.py")
        for path in imports(file)
        if path[0] == "fedpareto"
    }
    assert used - {folder} == MAY_IMPORT[folder]


def test_the_maths_imports_no_flower():
    files = [file for pattern in MATHS for file in (ROOT / "strategies").glob(pattern)]
    assert len(files) > 10 and "flwr" not in {path[0] for file in files for path in imports(file)}


def test_one_module_alone_touches_flowers_private_parts():
    touching = {
        file.name
        for folder in (*MAY_IMPORT, "app")
        for file in (ROOT / folder).rglob("*.py")
        for path in imports(file)
        if path[0] == "flwr" and path[1] not in ("app", "serverapp", "clientapp")
    }
    assert touching == {"flower.py"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert module.__all__ == PUBLIC[name].split()
    assert all(callable(getattr(module, own)) for own in module.__all__)
