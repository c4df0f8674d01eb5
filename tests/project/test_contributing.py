"""The worked examples of CONTRIBUTING.md, added to a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.problems import ROOT

TRIAL = """
import math, fedpareto
from tests.problems import bowls, figure, position, train

assert "copy" in fedpareto.__file__
two = {"p": ("a", [[2, 0]]), "q": ("b", [[0, -4]])}  # the losses are 2 and 8

run = train(bowls(two, strategy={"rule": "softmax", "temperature": 6}))
assert math.isclose(run.summary["weights"]["a"], 1 / (1 + math.e)) and not run.summary["warnings"]
run = train(bowls(two, strategy={"temperature": 6}))
assert run.summary["warnings"] == ["strategy.temperature has no effect with rule min-norm."]

run = train(bowls(two, rounds=2, personal={}, strategy={"name": "sign", "stride": 0.25}))
assert position(run.model) == [0.5, -0.5] and run.summary["personal"]

run = train(rounds=20, data={"source": "iris", "clients": 2})
assert figure(run.summary, "species") > 0.9
"""


@pytest.mark.slow
def test_a_rule_a_strategy_and_a_source_each_take_one_file_and_one_line():
    package, page = Path("copy/fedpareto"), (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    shutil.copytree(ROOT / "app", package)
    for folder in ("client", "core", "data", "server", "strategies"):
        shutil.copytree(ROOT / folder, package / folder)
    examples = re.findall(
        r"```python\n# (\S+)\n(.*?)```\s+Its line in `(\w+)`: `(.*?)`", page, re.S
    )
    registry = package / "core/settings/registry.py"
    for file, code, table, line in examples:
        (package / file).write_text(code, "utf-8")
        opening = f"\n{table} = {{\n"
        registry.write_text(registry.read_text().replace(opening, f"{opening}{line}\n"))
    paths = os.pathsep.join([str(package.parent.absolute()), str(ROOT)])
    done = subprocess.run(
        [sys.executable, "-c", TRIAL], env=os.environ | {"PYTHONPATH": paths}, capture_output=True
    )
    assert len(examples) == 3 and done.returncode == 0, done.stderr.decode()
