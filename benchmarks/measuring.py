"""Timing rounds, and measuring a fresh process's memory."""

import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from pathlib import Path

import torch

import fedpareto
from fedpareto.core.settings.export import changed, to_toml

EXAMPLES = Path(__file__).parent.parent / "examples"
TURNS = 3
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


def round_cpu_seconds(experiment, rounds: int) -> float:
    """The median round's CPU time on the memory back end, with all that lies between rounds."""
    times = []
    short = changed(experiment, rounds=rounds, evaluate_every=rounds)
    fedpareto.run(short, quiet=True, on_round=lambda line: times.append(time.process_time()))
    return typical_interval(times[:-1])


def typical_interval(times) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def cpu_seconds_of(work) -> float:
    return timeit.timeit(work, number=1, timer=time.process_time)


def in_turns(*measurements) -> list[float]:
    """Return each one's median. They take turns, so that a busy spell of the machine hits all."""
    turns = [[measure() for measure in measurements] for _ in range(TURNS)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
