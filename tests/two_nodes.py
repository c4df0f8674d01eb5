"""A Ray cluster of two nodes, each in a network namespace that has no route to anywhere else."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

HEAD, OTHER = "10.78.0.1", "10.78.0.2"
ADDRESS = f"{HEAD}:6379"
START_SECONDS = 180
_RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
_HIDING = ["sh", "-c", 'mount -t tmpfs none "$0" && cd / && exec "$@"']


class TwoNodes(ExitStack):
    """Each node has one core. Both see the folder `shared`, and only the head sees `home`.

    A worker finds its node's address in the variable NODE.
    """

    def __enter__(self):
        super().__enter__()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def on_head(self, *command):
        """Return the command line that runs a command on the head."""
        return self._inside(HEAD, *command)

    def beside_the_cluster(self, *command):
        """Return the command line that runs it where the head answers, and no node's files are."""
        return self._inside(OTHER, *_HIDING, self._root / "ray", *command)

    def workers(self, title):
        """Map the id of each process whose title starts so to its node."""
        found = {}
        for node in self._namespaces:
            for process in self._processes(node):
                with suppress(OSError):
                    if Path(f"/proc/{process}/cmdline").read_text().startswith(title):
                        found[process] = node
        return found

    def _start(self):
        root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")))
        self._root = root
        self.home = root / "home"
        self.shared = root / "shared"
        self.scratch = root / "scratch"
        for folder in (self.home, self.shared, self.scratch):
            folder.mkdir()
        self._namespaces = {node: f"fedpareto-{uuid.uuid4().hex[:8]}" for node in (HEAD, OTHER)}
        for node, namespace in self._namespaces.items():
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", namespace])
            self.callback(self._end_processes, node)
        self._ip(HEAD, f"link add cable type veth peer name cable netns {self._namespaces[OTHER]}")
        for node in self._namespaces:
            self._ip(node, f"addr add {node}/24 dev cable")
            self._ip(node, "link set cable up")
            self._ip(node, "link set lo up")
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={root}/ray"]
        self._start_node(HEAD, [*_RAY, *head])
        self._start_node(OTHER, [*_HIDING, self.home, *_RAY, f"--address={ADDRESS}"])

    def _start_node(self, node, command):
        size = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
        variables = {"NODE": node, "TMPDIR": str(self.scratch), "PYTHONUNBUFFERED": "1"}
        log = self._root / f"{node}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._inside(node, *command, *size, f"--node-ip-address={node}"),
                env=os.environ | variables | {"RAY_USAGE_STATS_ENABLED": "0"},
                cwd=self._root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        deadline = time.monotonic() + START_SECONDS
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)

    def _inside(self, node, *command):
        return ["ip", "netns", "exec", self._namespaces[node], *map(str, command)]

    def _ip(self, node, words):
        subprocess.run(["ip", "-netns", self._namespaces[node], *words.split()], check=True)

    def _processes(self, node):
        listed = subprocess.check_output(["ip", "netns", "pids", self._namespaces[node]])
        return list(map(int, listed.split()))

    def _end_processes(self, node):
        """All that runs in the namespace was started through this object."""
        while self._processes(node):
            for process in self._processes(node):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
