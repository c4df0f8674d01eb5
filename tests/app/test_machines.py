"""What differs between machines: encodings, files that are busy, and standard input."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fedpareto.core.errors import FedparetoError
from fedpareto.core.storage import read_json, read_tensors, write_atomic
from tests.deployment import Deployment
from tests.processes import PATIENCE


@pytest.mark.slow
def test_a_name_that_the_outputs_encoding_lacks_is_escaped(processes):
    deployment = Deployment(processes, names=["Łuck"], rounds=1)
    cp1252 = "import sys; sys.stdout.reconfigure(encoding='cp1252', errors='strict')"
    client = deployment.client("Łuck", prelude=cp1252)
    deployment.server().finish()
    assert r"\u0141uck is connected" in client.finish()


@pytest.mark.parametrize("read", [read_json, read_tensors])
@pytest.mark.parametrize(("code", "status"), [(errno.EMFILE, 1), (errno.EIO, 1), (errno.EACCES, 2)])
def test_a_failed_read_does_not_blame_the_file(monkeypatch, read, code, status):
    def fail(*_, **__):
        raise OSError(code, "the cause")

    with monkeypatch.context() as patch, pytest.raises(FedparetoError) as raised:
        patch.setattr(Path, "open", fail)
        read(Path("sound"))
    assert (str(raised.value), raised.value.exit_status) == (
        "Cannot read sound: the cause.",
        status,
    )


def test_a_file_is_replaced_once_its_reader_lets_go(monkeypatch):
    replace, refusals = Path.replace, [PermissionError(errno.EACCES, "in use")] * 2

    def as_on_windows(draft, target):
        if refusals:
            raise refusals.pop()
        return replace(draft, target)

    Path("file").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", as_on_windows)
    write_atomic(Path("file"), b"new")
    assert Path("file").read_bytes() == b"new"


def test_a_child_stops_with_its_parents_pipe_and_leaves_standard_input_alone():
    script = (
        "import os, time; from fedpareto.backends.stopping import stop_with_stdin;"
        "stop_with_stdin(); print(os.read(0, 1), flush=True); time.sleep(600)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        assert child.stdout.readline() == b"b''\n" and child.poll() is None
        child.stdin.close()
        assert child.wait(PATIENCE) == -signal.SIGTERM
