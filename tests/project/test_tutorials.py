"""The tutorials show what their commands and code really print.

The README's output is held by the test that runs the demo, in tests/client/test_proxy.py.
"""

import contextlib
import io
from pathlib import Path

import pytest

import fedpareto
from tests.problems import ROOT, flat
from tests.project.manual import (
    assert_shown,
    blocks,
    fenced,
    on_a_free_port,
    run_commands,
    unmatched,
)


def follow(name, language, run):
    """Run each block in turn. A `text` block is the output of the block before it."""
    page = ROOT / "docs" / name
    assert blocks(page, "text")
    printed = ""
    for kind, block in fenced(on_a_free_port(page)):
        if kind == "text":
            assert_shown(block, printed)
        else:
            assert kind == language
            printed = run(block)


@pytest.mark.slow
def test_the_hospitals_tutorial(processes):
    follow("tutorial-hospitals.md", "sh", lambda block: run_commands(block, processes))


@pytest.mark.slow
def test_the_researchers_tutorial():
    names = {}

    def run(block):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            exec(block, names)
        return output.getvalue()

    follow("tutorial-researcher.md", "python", run)
    assert Path("runs/digits/report.html").exists()
    reopened = fedpareto.load("runs/digits", model=names["Net"]())
    assert flat(reopened.model).equal(flat(names["run"].model))


@pytest.mark.parametrize(
    ("shown", "stale"),
    [
        ("run 7f took 3 s\nAUC 0.976 gain -0.001\ndone", None),
        ("run ... took ... s\n  AUC   0.97...  gain +0.002\n...", None),
        ("...\ndone", None),
        ("...\nAUC 0.876 gain -0.001\n...", "AUC 0.876 gain -0.001"),
        ("...\nAUC 0.976 loss -0.001\n...", "AUC 0.976 loss -0.001"),
        ("run 7f took 4 s\n...", "run 7f took 4 s"),
        ("run ...\ndone", "done"),
        ("...\ndone\n...\nrun ...", "run ..."),
        ("run ...\nAUC ...", "(the end)"),
    ],
)
def test_stale_output_is_noticed(shown, stale):
    assert unmatched(shown, "run 7f took 3 s\n\nAUC 0.976 gain -0.001\n ───\ndone\n") == stale
