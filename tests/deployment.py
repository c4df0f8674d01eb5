"""A server and its clients as real processes, and preludes that make them fail on cue."""

from pathlib import Path

from fedpareto import Experiment
from fedpareto.server.credentials.provision import provision
from tests.problems import as_file, history_of
from tests.processes import free_port, wait_until


class Deployment:
    def __init__(self, processes, names=("a", "b", "c"), tls=False, data=(), **settings):
        self.processes, self.names, self.tls = processes, list(names), tls
        self.address = f"127.0.0.1:{free_port()}"
        defaults = {"rounds": 6, "model": {"hidden": [8]}, "local": {"steps": 2}}
        self.experiment = Experiment(
            data={"clients": self.names, **dict(data)}, **defaults | settings
        )
        as_file(self.experiment)
        if tls:
            provision(Path("keys"), ["127.0.0.1"], self.names)

    def server(self, *more, out="run", prelude=""):
        security = ["--credentials", "keys/server"] if self.tls else ["--insecure"]
        command = ["server", "experiment.toml", "--out", out, "--listen", self.address]
        return self.processes.start(*command, *security, *more, prelude=NO_REPORT + prelude)

    def client(self, name, *more, state="state", prelude="", security=None):
        own = (
            ["--credentials", f"keys/clients/{name}"]
            if self.tls
            else ["--insecure", "--name", name]
        )
        command = ["client", "--server", self.address, "--state", f"{state}/{name}"]
        if Experiment("experiment.toml").data.is_own and not any(
            "--agreed" in str(m) for m in more
        ):
            command += ["--agreed=experiment.toml"]
        return self.processes.start(*command, *(security or own), *more, prelude=prelude)

    def clients(self, state="state", **preludes):
        return [self.client(n, state=state, prelude=preludes.get(n, "")) for n in self.names]

    def unbroken(self):
        """Run to the end with no fault, into the folders `unbroken` and `unbroken-state`."""
        for process in (self.server(out="unbroken"), *self.clients("unbroken-state")):
            process.finish()


def reach_round(round, out="run"):
    wait_until(lambda: len(history_of(out)) >= round)


NO_REPORT = """
import fedpareto.report
fedpareto.report.write_report = lambda folder: None
"""
ANNOUNCING = """
from fedpareto.server.grpc.session import Session
converse = Session.converse
def announce(self, *rest):
    print("dialled:", self.name, flush=True)
    return converse(self, *rest)
Session.converse = announce
"""
DIE = "os.kill(os.getpid(), signal.SIGKILL)"
HOLD = "while not os.path.exists('go'): time.sleep(0.02)"


def in_round(round, action):
    """A client's prelude: act on `reply` once its training in that round is done and saved."""
    return f"""
import os, signal, time, torch
from fedpareto.training.answering import ClientWave
messages = ClientWave.messages
def broken(self):
    plan = self.plan()
    [reply] = messages(self)
    if plan.request.round == {round}:
        {action}
    return [reply]
ClientWave.messages = broken
"""


def sending(round, **fields):
    changes = ", ".join(f"{name!r}: {code}" for name, code in fields.items())
    return in_round(round, f"reply = reply.model_copy(update={{{changes}}})")


def dying_before_rename(file, count):
    """A server's prelude: be killed when the file's draft is written for the count-th time."""
    return f"""
import itertools, os, pathlib, signal
replace, counter = pathlib.Path.replace, itertools.count(1)
def broken(self, target):
    if target.name == {file!r} and next(counter) == {count}:
        os.truncate(self, 20)
        {DIE}
    return replace(self, target)
pathlib.Path.replace = broken
"""
