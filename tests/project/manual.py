"""Reading a page of the manual, running its commands, and matching the output that it shows."""

import math
import re
import shlex
import subprocess
from pathlib import Path

from tests.problems import ROOT
from tests.processes import free_port

TUTORIALS = sorted((ROOT / "docs").glob("tutorial-*.md"))
CUT = "..."
DECIMAL = r"[-+]?\d+\.\d+"


def fenced(text):
    """Each fenced block, as its language and its content."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [block for kind, block in fenced(page.read_text("utf-8")) if kind == language]


def section(name, title):
    """The text of a page from a `##` heading up to the next."""
    page = (ROOT / "docs" / name).read_text("utf-8")
    _, text = page.split(f"\n## {title}\n")
    return text.partition("\n## ")[0]


def on_a_free_port(page):
    return page.read_text("utf-8").replace("9092", str(free_port()))


def _arguments(line):
    """The words after the program's name, with each `*` expanded as a shell would."""
    arguments = []
    for word in shlex.split(line.removesuffix("&"), comments=True)[1:]:
        files = sorted(map(str, Path().glob(word))) if "*" in word else []
        arguments += files or [word]
    return arguments


def run_commands(block, processes):
    """Run a block's commands, and return what they printed, in the commands' order."""
    outputs = []
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("fedpareto "):
            process = processes.start(*_arguments(line))
            if not line.endswith("&"):
                process.finish()
            outputs.append(process)
        else:
            outputs.append(subprocess.check_output(line, shell=True, text=True))
    return "".join(each if isinstance(each, str) else each.finish() for each in outputs)


def _lines(text):
    """The lines that say something, without their padding or a table's rules."""
    return [" ".join(line.split()) for line in text.splitlines() if line.strip(" ─")]


def _close(shown, printed):
    """Other processors round differently. Allow 2%, or 5 in the last digit of a small number."""
    digits = len(shown.partition(".")[2])
    last_digits = 5 * 10**-digits if digits >= 3 else 10**-digits
    return math.isclose(float(shown), float(printed), rel_tol=0.02, abs_tol=last_digits)


def _same(shown, printed):
    parts = (map(re.escape, re.split(DECIMAL, part)) for part in shown.split(CUT))
    found = re.fullmatch(".*".join(f"({DECIMAL})".join(part) for part in parts), printed)
    return bool(found) and all(map(_close, re.findall(DECIMAL, shown), found.groups()))


def unmatched(shown, printed):
    """The first shown line that was not printed in its place, or None.

    `...` stands for any lines, or for any text within a line. Nothing else may be left out.
    """
    printed, places = _lines(printed), {0}
    for line in _lines(shown):
        if line == CUT:
            places = set(range(min(places), len(printed) + 1))
        else:
            places = {at + 1 for at in places if at < len(printed) and _same(line, printed[at])}
        if not places:
            return line
    return None if len(printed) in places else "(the end)"


def assert_shown(shown, printed):
    line = unmatched(shown, printed)
    assert line is None, f"The page shows\n{line}\nbut the output was\n{printed}"
