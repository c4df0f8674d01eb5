"""The worked examples of CONTRIBUTING.md, each added to a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.problems import FOLDERS, ROOT

EXAMPLES = re.findall(
    r"```python\n# (\S+)\n(.*?)```\s+Its line in `(\w+)`: `(.*?)`",
    (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
    re.S,
)
TRIALS = Path(__file__).with_name("trials")


def test_each_example_has_its_trial():
    names = {Path(file).name for file, *_ in EXAMPLES}
    assert names == {trial.name for trial in TRIALS.glob("[a-z]*.py")}


@pytest.mark.slow
@pytest.mark.parametrize(("file", "code", "table", "line"), EXAMPLES, ids=[e[0] for e in EXAMPLES])
def test_it_takes_one_file_and_one_line(file, code, table, line):
    package = Path("copy/fedpareto")
    for folder in reversed(FOLDERS):
        shutil.copytree(ROOT / folder, package if folder == "app" else package / folder)
    (package / file).write_text(code, "utf-8")
    registry = package / Path(file).parts[0] / "registry.py"
    added, count = re.subn(rf"(?m)^{table}\b.* = {{", rf"\g<0>{line}", registry.read_text("utf-8"))
    assert count == 1
    registry.write_text(added, "utf-8")

    paths = os.pathsep.join([str(package.parent.absolute()), str(ROOT)])
    done = subprocess.run(
        [sys.executable, "-m", f"tests.project.trials.{Path(file).stem}"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
