import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fedpareto.core import registry
from tests.problems import FOLDERS, ROOT

MATHS = ["*.py", "maths/*.py", "rules/*.py", "aggregators/*.py"]
PUBLIC = {
    "fedpareto": "Experiment Metric Objective load run",
    "fedpareto.strategies": "FMGDA FSMGDA Ditto best_lambda min_norm",
    "fedpareto.client": "client_app proximal",
    "fedpareto.server": "server_app",
    "fedpareto.pareto": "dominates hypervolume ideal nadir non_dominated "
    "stationarity weakly_non_dominated",
}


SOURCE = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]


def module_of(file):
    parts = Path(file).relative_to(ROOT).with_suffix("").parts
    return ["fedpareto", *parts[parts[0] == "app" :]]


def imports(file):
    package = module_of(file)[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def test_no_modules_import_each_other_in_a_circle():
    names = {".".join(module_of(file)).removesuffix(".__init__"): file for file in SOURCE}
    graph = {
        name: {
            ".".join(path) if ".".join(path) in names else ".".join(path[:-1])
            for path in imports(file)
            if path[0] == "fedpareto"
        }
        for name, file in names.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(names)


def test_no_code_compares_a_strategy_by_its_name():
    names = "|".join(map(re.escape, registry.TABLES["strategy"]))
    asking = re.compile(rf"""strategy\.name\s*(==|!=|(not )?in )|(==|!=|in \(?)\s*"({names})\"""")
    assert [file for file in SOURCE if asking.search(file.read_text(encoding="utf-8"))] == []


def test_a_file_is_validated_without_torch_or_flower():
    script = (
        "import sys, fedpareto; fedpareto.Experiment(attack={}, strategy={'rule': 'chebyshev'});"
        "print(sorted({'torch', 'flwr', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['pydantic']\n"


def test_the_maths_imports_no_flower():
    files = [file for pattern in MATHS for file in (ROOT / "strategies").glob(pattern)]
    assert len(files) > 10 and "flwr" not in {path[0] for file in files for path in imports(file)}


def test_one_module_alone_touches_flowers_private_parts():
    touching = {
        file.name
        for file in SOURCE
        for path in imports(file)
        if path[0] == "flwr" and path[1] not in ("app", "serverapp", "clientapp")
    }
    assert touching == {"flower.py"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert module.__all__ == PUBLIC[name].split()
    assert all(callable(getattr(module, own)) for own in module.__all__)
