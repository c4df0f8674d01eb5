"""python -m tests.compatibility.make

Has the latest release write its folders, its numbers and its interface into `fixtures`. The
fixtures of earlier releases stay as they are.
"""

import json
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

import tomli_w

from tests.compatibility import cases_46b237d as cases
from tests.compatibility.release import FIXTURES, RELEASES, ROOT, Release
from tests.problems import patients
from tests.processes import free_port

_STORED = """{
    **{case: cases.numbers_of(case) for case in cases.RUNS},
    "private": cases.numbers_of_deployment("private"),
    "study": cases.numbers_of_study(),
}"""
_RESUMED = """{
    **{case: cases.numbers_of(case) for case in cases.RUNS},
    **{case: cases.numbers_of_deployment(case) for case in cases.DEPLOYMENTS},
    "study": cases.numbers_of_study(),
}"""
_INTERFACE = """{
    "names": interface.names(),
    "attributes": interface.attributes("drafted"),
    "commands": interface.commands(),
    "keys": interface.keys(),
}"""
_KILLED_IN_THE_LAST_SUM = """
import os
from fedpareto.commands import main
from fedpareto.core.protocol.encoding import decode_request
from fedpareto.server.grpc.grid import GrpcGrid

send = GrpcGrid.send_and_receive
def broken(self, messages, **options):
    messages = list(messages)
    request = decode_request(messages[0].content)
    if type(request).__name__ == "Collect" and (request.round, request.phase) == (3, "train"):
        list(send(self, messages[:1], **options))
        os._exit(0)
    return send(self, messages, **options)
GrpcGrid.send_and_receive = broken
main()
"""


def make(name):
    target = FIXTURES / name
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as scratch:
        release, first, second = Release(name, source), Path(scratch, "a"), Path(scratch, "b")
        first.mkdir()
        with chdir(first):
            _store(release)
            _make_portable(Path.cwd())
            stored, interface = _ask(release, _STORED), _ask(release, _INTERFACE)
        with chdir(shutil.copytree(first, second)):
            _resume(release)
            resumed = _ask(release, _RESUMED)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(first, target, ignore=shutil.ignore_patterns("keys"))
    _write(target / "expected.json", {"stored": stored, "resumed": resumed})
    _write(target / "interface.json", interface)


def _store(release):
    cases.write_tables(patients)
    for case, settings in cases.EXPERIMENTS.items():
        Path(f"{case}.toml").write_text(tomli_w.dumps(settings), "utf-8")
    release.cli(*cases.DRAFT, "--out=drafted.toml")
    _ask(release, "[cases.train(case) for case in cases.RUNS]")
    release.cli(*cases.COMPARE)
    release.cli(*cases.provision())
    for case in cases.DEPLOYMENTS:
        Path(case).mkdir()
        _deploy(release, case, killed=case.endswith("-stopped"))


def _resume(release):
    for case in cases.RUNS:
        rounds = 3 if case.endswith("-stopped") else 5
        stored = f"{case}/experiment.toml"
        release.cli("run", stored, f"--out={case}", "--resume", f"--set=rounds={rounds}")
    release.cli(*cases.COMPARE, "--seeds=2")
    for case in cases.DEPLOYMENTS:
        _deploy(release, case, "--resume")


def _deploy(release, case, *more, killed=False):
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        commands = (cases.client(case, address, name) for name in cases.SITES)
        sites = [stack.enter_context(release.start(*command)) for command in commands]
        program = ("-c", _KILLED_IN_THE_LAST_SUM) if killed else ("-m", "fedpareto")
        release.python(*program, *cases.server(case, address, *more))
        for site in () if killed else sites:
            site.finish()


def _make_portable(home):
    """Drop locks and reports, and make every path relative."""
    for file in sorted(filter(Path.is_file, home.rglob("*"))):
        if file.name.endswith(("lock", "report.html")):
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
        f"from tests.compatibility import cases_{release.name} as cases, interface\n"
        f"print(json.dumps({expression}))"
    )
    return json.loads(release.python("-c", code), parse_float=lambda x: float(f"{float(x):.7g}"))


def _write(file, tables):
    """Write JSON with a line for each entry of each table."""
    text = json.dumps(tables, indent=1)
    file.write_text(re.sub(r"\n {3,}|\n {2}(?=[]}])", "", text) + "\n")


if __name__ == "__main__":
    make(RELEASES[-1])
