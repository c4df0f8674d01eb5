import json
import os
import shutil
from pathlib import Path

import pytest

from tests.deployment import DIE, HOLD, Deployment, in_round, reach_round
from tests.problems import clinic, patients, train
from tests.processes import offline

pytestmark = pytest.mark.drawn


@pytest.mark.slow
def test_a_run_in_progress_has_a_report_with_its_absences(processes, cli):
    deployment = Deployment(processes, evaluate_every=2)
    deployment.server()
    deployment.clients(a=in_round(4, HOLD), b=in_round(2, DIE))
    reach_round(3)
    cli("report", "run")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "fsmgda is in progress after 3 rounds" in page and "b missed round 2" in page
    for title in (
        "Training loss",
        "Test accuracy",
        "Weights",
        "Stationarity",
        "Missed rounds",
        "Bytes sent",
    ):
        assert f'alt="{title}"' in page
    assert "holds no comparison" in cli("report", "state", status=2)


@pytest.mark.slow
def test_a_browser_opens_it_with_no_request_and_no_error_and_names_stay_text(tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    names = ["<script>console.error(1)</script>", "$\\frac{$"]
    train(clinic(dict.fromkeys(names, patients()), personal={}), "run")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    flags += [
        "--enable-logging",
        f"--log-file={tmp_path}/log",
        f"--log-net-log={tmp_path}/net.json",
    ]

    def visit(file):
        page = offline(browser, *flags, "--dump-dom", file.absolute().as_uri(), timeout=120)
        events = json.loads(Path("net.json").read_text())["events"]
        # The browser's own background calls have no page as their initiator.
        asked = [
            e["params"]["url"]
            for e in events
            if e.get("params", {}).get("initiator") in ("null", "file://")
        ]
        return (
            page,
            asked,
            [line for line in Path("log").read_text().splitlines() if "CONSOLE" in line],
        )

    page, asked, console = visit(Path("run/report.html"))
    assert (asked, console) == ([], [])
    assert "&lt;script&gt;console.error(1)" in page and "<script" not in page
    assert 'alt="Global against personal"' in page
    # The same checks do notice a page that misbehaves.
    Path("bad.html").write_text(
        '<img src="http://127.0.0.1:8123/x"><script>console.error(1)</script>'
    )
    assert all(visit(Path("bad.html"))[1:])
