"""Timing rounds, and measuring a fresh process's memory."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fedpareto
from fedpareto.core.settings.export import changed, to_toml

EXAMPLES = Path(__file__).parent.parent / "examples"
# A child's ru_maxrss starts at its parent's size, so the child reads its own peak from /proc.
_MEASURED = """
import atexit, pathlib, fedpareto.commands
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
fedpareto.commands.main()
"""


def typical_round(history) -> float:
    """The median round, without the first (which warms up) and the last (which evaluates)."""
    return statistics.median(line["seconds"] for line in history[1:-1])


def round_seconds(experiment, rounds: int, backend: str = "memory") -> float:
    short = changed(experiment, rounds=rounds, evaluate_every=rounds)
    return typical_round(fedpareto.run(short, backend=backend, quiet=True).history)


def in_fresh_process(command: str, experiment) -> tuple[float, float, list[dict]]:
    """Run a command of fedpareto's; return its seconds, its peak megabytes and its history."""
    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch, "experiment.toml"), Path(scratch, "run")
        file.write_text(to_toml(experiment))
        arguments = [sys.executable, "-c", _MEASURED, command, file]
        began = time.perf_counter()
        output = subprocess.check_output(arguments + ["--out", out] * (command == "run"), text=True)
        seconds = time.perf_counter() - began
        lines = (out / "metrics.jsonl").read_text().splitlines() if out.exists() else []
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", output)[-1])
    return seconds, kibibytes * 1024 / 1e6, list(map(json.loads, lines))
