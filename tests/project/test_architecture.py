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
    "fedpareto": "Experiment Metric Objective compare front load run search",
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


MODULES = {".".join(module_of(file)).removesuffix(".__init__"): file for file in SOURCE}


def imports(file):
    package = module_of(file)[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def named_in_strings(file):
    """Yield the modules that a file names in strings, as for a registry or a lazy import."""
    package = module_of(file)[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found = re.fullmatch(r"(\.*)(\w+(?:\.\w+)*)(:[\w.]+)?", node.value)
            if not found:
                continue
            dots, path = found[1], found[2].split(".")
            if dots:
                path = [*package[: len(package) + 1 - len(dots)], *path]
            elif found[3] and path[0] != "fedpareto":
                path = ["fedpareto", *path]
            if ".".join(path) in MODULES:
                yield path


def layer_of(path):
    return FOLDERS.index(path[1] if path[1:] and path[1] in FOLDERS else "app")


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_lower_ones_also_from_strings(folder):
    upward = [
        (file.relative_to(ROOT).as_posix(), ".".join(path))
        for file in (ROOT / folder).rglob("*.py")
        for path in (*imports(file), *named_in_strings(file))
        if path[0] == "fedpareto" and path[1:] and layer_of(path) > FOLDERS.index(folder)
    ]
    assert upward == []


def test_the_test_of_the_layers_sees_each_kind_of_string():
    def seen(file):
        return {".".join(path) for path in named_in_strings(ROOT / file)}

    assert "fedpareto.strategies.fmgda" in seen("strategies/registry.py")
    assert "fedpareto.strategies.flower.forms" in seen("strategies/__init__.py")
    assert "fedpareto.backends.memory" in seen("app/running.py")


def files_with(pattern, *, outside):
    """List the source files whose code matches. Docstrings and comments do not count."""
    found = []
    for file in SOURCE:
        name = file.relative_to(ROOT).as_posix()
        if not name.startswith(outside):
            tree = ast.parse(file.read_text(encoding="utf-8"))
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = ""
            if re.search(pattern, ast.unparse(tree)):
                found.append(name)
    return found


def test_few_files_name_a_kind_of_label():
    kinds = "binary|multiclass|regression|survival"
    naming = rf"'({kinds})'|objectives\.(kinds\.)?({kinds})\b|\b({kinds.title()})\b(?! )"
    assert len(found := files_with(naming, outside=("objectives/",))) <= 10, found


def test_few_files_ask_which_protection_is_on():
    asking = r"\.(noisy|masked|private|secure_sum)\b(?![.(]| import)"
    asking += r"|privacy\.epsilon is|\b(Noise|Masks)\)"
    about_it = ("privacy/", "core/settings/", "data/drafting/", "app/report/")
    assert len(found := files_with(asking, outside=about_it)) <= 6, found


def test_no_modules_import_each_other_in_a_circle():
    names = MODULES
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
