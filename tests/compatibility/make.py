"""python -m tests.compatibility.make RELEASE

Has a release write its folders, its numbers and its interface into `fixtures/RELEASE`.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

import tomli_w

from tests.compatibility import cases
from tests.compatibility.release import ROOT, Release
from tests.problems import patients
from tests.processes import free_port

_NUMBERS = """{
    **{name: cases.numbers_of_run(name) for name in cases.RUNS},
    "deployed": cases.numbers_of_deployment(),
    "comparison": cases.numbers_of_comparison(),
    "front": cases.numbers_of_front(),
}"""
_INTERFACE = """{
    "names": interface.names(),
    "attributes": interface.attributes("fsmgda"),
    "commands": interface.commands(),
    "keys": interface.keys(),
}"""


def make(name):
    target = cases.FIXTURES / name
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as scratch:
        release, first, second = Release(name, source), Path(scratch, "a"), Path(scratch, "b")
        first.mkdir()
        with chdir(first):
            cases.write_tables(patients)
            for case, settings in cases.EXPERIMENTS.items():
                Path(f"{case}.toml").write_text(tomli_w.dumps(settings))
            _train(release)
            release.cli(*cases.COMPARE, "--seeds=1")
            release.cli(*cases.FRONT)
            _make_portable(Path.cwd())
            stored, interface = _ask(release, _NUMBERS), _ask(release, _INTERFACE)
        with chdir(shutil.copytree(first, second)):
            _train(release, *cases.MORE)
            release.cli(*cases.COMPARE, "--seeds=2")
            release.cli("run", "front/point-1/experiment.toml", "--out=front/point-1", *cases.MORE)
            resumed = _ask(release, _NUMBERS)
        resumed["front"] = resumed["front"]["points"][0]["model"]
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(first, target)
    _write(target / "expected.json", {"stored": stored, "resumed": resumed})
    _write(target / "interface.json", interface)


def _train(release, *more):
    for case in cases.RUNS:
        release.cli("run", f"{case}.toml", f"--out={case}", *more)
    address = f"127.0.0.1:{free_port()}"
    commands = [cases.server(address, *more), *(cases.client(address, n) for n in cases.SITES)]
    with ExitStack() as stack:
        for process in [stack.enter_context(release.start(*own)) for own in commands]:
            process.finish()


def _make_portable(home):
    """Drop locks and reports, and make every path relative."""
    for file in sorted(filter(Path.is_file, home.rglob("*"))):
        if file.name in ("lock", "report.html"):
            file.unlink()
            continue
        here = os.path.relpath(home, file.parent) if file.name == "experiment.toml" else "."
        if file.suffix in (".toml", ".json"):
            file.write_bytes(file.read_bytes().replace(bytes(home), here.encode()))
        assert bytes(home.parent) not in file.read_bytes(), file


def _ask(release, expression):
    """Evaluate an expression in the release. The project's root offers no other fedpareto."""
    code = (
        f"import json, sys; sys.path.append({str(ROOT)!r})\n"
        "from tests.compatibility import cases, interface\n"
        f"print(json.dumps({expression}))"
    )
    return json.loads(release.python("-c", code), parse_float=lambda x: float(f"{float(x):.7g}"))


def _write(file, tables):
    """Write JSON with a line for each entry of each table."""
    text = json.dumps(tables, indent=1)
    file.write_text(re.sub(r"\n {3,}|\n {2}(?=[]}])", "", text) + "\n")


if __name__ == "__main__":
    make(*sys.argv[1:])
