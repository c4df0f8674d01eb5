"""The commands on the sample's small tables, where nearly all their time goes into starting.

Times are of the wall clock, and the better of two.
"""

import subprocess
import sys
import tempfile
import time

REPEATS = 2
COMMANDS = [
    "--help",
    "init fsmgda --out digits.toml",
    "init sample",
    "init table north.csv south.csv west.csv --label diagnosis --no-private",
    "describe north.csv --out north.json",
    "provision --out keys --host localhost --client north",
    "enrol --name south --out south",
    "check digits.toml",
    "check experiment.toml",
    "check experiment.toml --data north.csv",
    "run experiment.toml --out run --set rounds=1",
    "predict run new.csv --out predicted.csv",
    "evaluate run north.csv --out evaluation --force",
    "report run",
]
SCRIPTS = ["import fedpareto; fedpareto.load('run')", "import torch"]


def seconds_of(arguments, folder):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    calls = {command: ["-m", "fedpareto", *command.split()] for command in COMMANDS}
    calls |= {script: ["-c", script] for script in SCRIPTS}
    times = {label: [] for label in calls}
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as scratch:
            for label, arguments in calls.items():
                times[label].append(seconds_of(arguments, scratch))
    torch = min(times.pop("import torch"))
    print(f"\n{'':60}{'seconds':>10}{'import torch':>14}{'ratio':>8}")
    for label, seconds in times.items():
        print(f"{label:60}{min(seconds):10.2f}{torch:14.2f}{min(seconds) / torch:8.2f}")
