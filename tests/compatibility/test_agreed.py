"""A site holds a released server, which sends all of its settings, to the agreed job."""

import json
from pathlib import Path

import pytest
import tomli_w

from tests.compatibility.cases import SITES, on_tables, write_tables
from tests.problems import patients
from tests.processes import free_port

pytestmark = pytest.mark.slow


def kinds_sent(name):
    lines = Path(name, "audit.jsonl").read_text().splitlines()
    return {json.loads(line)["kind"] for line in lines}


def test_another_job_is_refused_and_the_agreed_one_trains(release, processes):
    write_tables(patients)
    settings = on_tables(strategy={"sketch": 16, "schedule": "cosine"}, personal={})
    Path("agreed.toml").write_text(tomli_w.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    serve = ("server", "agreed.toml", f"--listen={address}", "--insecure")

    def client(name):
        flags = (f"--name={name}", f"--state={name}", f"--data={name}.csv", "--agreed=agreed.toml")
        return processes.start("client", f"--server={address}", "--insecure", *flags)

    with release.start(*serve, "--out=greedy", "--set=data.test_fraction=0.123"):
        assert "data.test_fraction is 0.123 in place of" in client("north").finish(2)
    assert kinds_sent("north") == {"error"}

    with release.start(*serve, "--out=run") as server:
        for process in [*map(client, SITES), server]:
            process.finish()
    assert {"description", "evaluation"} <= kinds_sent("north")
