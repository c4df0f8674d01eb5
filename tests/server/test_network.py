"""A cut cable between network namespaces."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.server.credentials.provision import provision
from tests.deployment import reach_round
from tests.problems import as_file, history_of, summary_of
from tests.processes import require_namespaces, wait_until


@pytest.mark.slow
def test_a_client_that_is_cut_off_for_several_rounds_rejoins():
    require_namespaces()
    with ExitStack() as stack:

        def start(*command):
            process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def namespace():
            holder, own = (
                start("unshare", "--net", "sleep", "600"),
                Path("/proc/self/ns/net").readlink(),
            )
            wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
            return holder.pid

        def inside(host, *command):
            return ["nsenter", f"--net=/proc/{host}/ns/net", *command]

        def ip(host, words):
            subprocess.run(inside(host, "ip", *words.split()), check=True)

        def fedpareto(host, words):
            return start(*inside(host, sys.executable, "-m", "fedpareto", *words.split()))

        home, away = namespace(), namespace()
        ip(home, f"link add cable type veth peer name cable netns {away}")
        for host, address in ((home, "10.77.0.1"), (away, "10.77.0.2")):
            for words in (
                f"addr add {address}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                ip(host, words)

        names = ["near", "far"]
        provision(Path("keys"), ["10.77.0.1"], names)
        settings = {"timeout": 3, "data": {"clients": names}, "strategy": {"name": "ditto"}}
        file = as_file(
            Experiment(rounds=100_000, evaluate_every=1000, local={"steps": 50}, **settings)
        )
        server = fedpareto(
            home, f"server {file} --out run --listen 10.77.0.1:9092 --credentials keys/server"
        )
        for host, name in zip((home, away), names, strict=True):
            fedpareto(
                host,
                f"client --server 10.77.0.1:9092 --state {name} --credentials keys/clients/{name}",
            )

        def missed():
            return [line["round"] for line in history_of("run") if "far" in line.get("missed", ())]

        reach_round(3)
        ip(away, "link set cable down")
        wait_until(lambda: len(missed()) >= 5)
        ip(away, "link set cable up")
        wait_until(lambda: history_of("run")[-1]["clients"] == 2)
        server.terminate()
        assert server.wait(60) == 0
    assert missed() == list(range(missed()[0], missed()[-1] + 1))
    assert any("far missed round" in text for text in summary_of("run")["warnings"])
