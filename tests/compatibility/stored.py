"""Opening a release's fixtures, and comparing their numbers with today's."""

import json
import shutil
from pathlib import Path

import pytest

from fedpareto.commands import app
from tests.compatibility.release import FIXTURES


def unpack(release):
    """Copy a release's folders into the working directory, and return its numbers."""
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def trust_the_server(file):
    """Take the changelog's step for a job without ε."""
    text = Path(file).read_text("utf-8")
    header = "" if "[privacy]" in text else "\n[privacy]\n"
    trusting = (text + header).replace("[privacy]\n", "[privacy]\ntrusted_server = true\n")
    Path(file).write_text(trusting, "utf-8")


def command(*arguments):
    assert not app(list(arguments), standalone_mode=False)


def leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {at: x for key, own in branches for at, x in leaves(own, f"{path}/{key}").items()}


def assert_holds(found, expected):
    """What was found may have more in it, such as a new column of predictions."""
    found, expected = leaves(found), leaves(expected)
    near = {
        at: pytest.approx(x, rel=1e-5, abs=1e-5) if isinstance(x, float) else x
        for at, x in expected.items()
    }
    assert {at: found.get(at) for at in expected} == near


def assert_reports(folder, word):
    command("report", folder)
    assert word in Path(folder, "report.html").read_text(encoding="utf-8")
