"""Real fedpareto processes that start at once, forked from a server that has imported torch."""

import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time

import pytest

PATIENCE = 180
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "fedpareto.commands",
        "fedpareto.running",
        "fedpareto.client.connection",
        "fedpareto.report.comparison",
        "sklearn.datasets",
        "tests.processes",
    ]
)


def _main(arguments, folder, log, prelude):
    import torch

    from fedpareto.commands import main

    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = str(log.with_name("user-state"))
    torch.set_num_threads(1)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    exec(textwrap.dedent(prelude), {})
    sys.argv = ["fedpareto", *arguments]
    main()


class Process:
    def __init__(self, arguments, folder, log, prelude):
        self.log = log
        log.touch()
        self.handle = _context.Process(target=_main, args=(arguments, folder, log, prelude))
        self.handle.start()

    @property
    def output(self):
        return self.log.read_text()

    def signal(self, number):
        os.kill(self.handle.pid, number)

    def finish(self, status=0):
        self.handle.join(PATIENCE)
        assert self.handle.exitcode == status, self.output
        assert "Traceback" not in self.output
        return self.output

    def says(self, pattern):
        wait_until(lambda: re.search(pattern, self.output), lambda: self.output)


class Processes:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *arguments, prelude=""):
        """Start `fedpareto ARGUMENTS`. The prelude is Python code that runs first, to break it."""
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process(list(map(str, arguments)), os.getcwd(), log, prelude))  # noqa: PTH109
        return self._started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.handle.kill()
            process.handle.join()


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def require_namespaces():
    if not (shutil.which("unshare") and shutil.which("ip") and shutil.which("nsenter")):
        pytest.skip("network namespaces need unshare, nsenter and ip")
    trial = subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"network namespaces cannot be made here: {trial.stderr.strip()}")


def offline(*command, timeout=600):
    """Run a command in a network namespace that has only loopback, and return its output."""
    require_namespaces()
    shell = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*shell, *map(str, command)], capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
