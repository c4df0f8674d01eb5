"""The server waits for a site that is away, and says for whom."""

import time
from pathlib import Path

import pytest

import fedpareto
from fedpareto.core.errors import NoQuorum, SitesGone
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.flower import error_reply
from fedpareto.core.settings.export import changed
from fedpareto.report import write_report
from fedpareto.report.conclusion import show_conclusion
from tests.deployment import Deployment, reach_round
from tests.privacy.jobs import MASKED, NOISY, private, real_sites
from tests.problems import history_of, saved_model, summary_of
from tests.sites import SiteGrid, deploy

TIMEOUT = 0.05


@pytest.fixture(autouse=True)
def _no_power_cuts(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)


class Outage(SiteGrid):
    """Site b vanishes for so many seconds, in place of its first reply to which `when` applies."""

    def __init__(self, handlers, when, seconds, remove=False):
        super().__init__(handlers, self.vanish)
        self.when, self.seconds, self.remove, self.back = when, seconds, remove, None

    def vanish(self, name, request, reply):
        if name == "b" and self.back is None and self.when(request):
            self.back = time.monotonic() + self.seconds
            lost = error_reply(reply, "its connection was lost")
            lost.metadata.__dict__.update(reply.metadata.__dict__)
            return lost
        return reply

    def get_node_ids(self):
        away = self.back is not None and time.monotonic() < self.back
        return [node for node, own in self.handlers.items() if not (away and own.name == "b")]

    def removed(self):
        return {"b"} if self.remove and self.back else set()


def at(kind, round):
    return lambda request: isinstance(request, kind) and request.round == round


def consortium(privacy, **settings):
    local = {"steps": 1, "batch_size": 8, "round_rows": 80}
    defaults = {"rounds": 3, "timeout": TIMEOUT, "local": local}
    return private(privacy, sites=4, **defaults | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("privacy", "when"),
    [
        (None, at(messages.Train, 2)),
        (None, at(messages.Evaluate, 3)),
        (None, at(messages.SumResiduals, 3)),
        (MASKED, at(messages.Train, 2)),
        (MASKED, at(messages.Collect, 2)),
    ],
)
def test_after_ten_timeouts_without_one_of_four_sites_the_model_is_the_unbroken_runs(
    privacy, when, caplog
):
    experiment = consortium(privacy, personal={"kind": "offsets"})
    whole = deploy(experiment, SiteGrid(real_sites(experiment, "whole-state")), "whole")
    grid = Outage(real_sites(experiment), when, 10 * TIMEOUT)
    summary = deploy(experiment, grid, real_sites=True)
    assert "waits" in caplog.text and "b (it is not connected" in caplog.text
    assert saved_model("run").equal(saved_model("whole")) and "absences" not in summary
    assert (summary["global"], summary["personal"]) == (whole["global"], whole["personal"])


def test_the_scores_of_a_private_runs_last_sum_are_collected_when_the_site_is_back():
    experiment = consortium(NOISY | MASKED | {"absent": 1})

    def last_sum(request):
        return isinstance(request, messages.Collect) and request.phase == "evaluate"

    grid = Outage(real_sites(experiment), last_sum, 5 * TIMEOUT)
    assert deploy(experiment, grid, real_sites=True)["global"] and grid.back


@pytest.mark.parametrize(
    ("real", "limit", "named"), [(True, 0.2, "give_up_after"), (False, None, "3 times")]
)
def test_it_gives_up_when_told_to_or_on_one_machine_and_keeps_the_model(real, limit, named):
    experiment = consortium(None, give_up_after=limit)
    grid = Outage(real_sites(experiment), at(messages.Train, 2), 1e9)
    with pytest.raises(NoQuorum, match=f"{named}.*Absent: b"):
        deploy(experiment, grid, real_sites=real)
    assert summary_of("run")["status"] == "stopped" and fedpareto.load("run").predict("site-0.csv")


def test_when_a_secure_sum_has_lost_a_site_for_good_the_others_get_the_model_so_far():
    experiment = consortium(MASKED)
    grid = Outage(real_sites(experiment), at(messages.Collect, 2), 1e9, remove=True)
    with pytest.raises(SitesGone, match="without b"):
        deploy(experiment, grid, real_sites=True)
    assert len(history_of("run")) == 1
    assert saved_model("state/a").equal(saved_model("run"))


@pytest.mark.parametrize("removed", [True, False])
def test_an_absence_leads_the_verdict_with_its_length(removed, capsys):
    quorum = None if removed else 3
    experiment = consortium(None, rounds=12, min_clients=quorum, baselines=["constant", "alone"])
    grid = Outage(real_sites(experiment), at(messages.Train, 3), 1e9, remove=removed)
    assert deploy(experiment, grid, real_sites=True)["absences"] == {"b": 10}
    show_conclusion(Path("run"))
    for text in (capsys.readouterr().out, write_report(Path("run")).read_text()):
        assert text.index("b missed 10 of 12 rounds") < text.index("Was it worth it?")
        assert "Incomplete" in text and "Absent at the end" in text


def test_a_run_on_tables_does_not_start_without_a_site_that_was_refused():
    experiment = consortium(None, give_up_after=6 * TIMEOUT)
    sites = real_sites(experiment)
    Path("site-3.csv").write_text("no table")
    with pytest.raises(NoQuorum, match="waited for d"):
        deploy(experiment, SiteGrid(sites, strict=False), real_sites=True)


def test_it_gives_up_on_a_site_that_is_at_hand_and_never_answers_in_time():
    def silent(name, request, reply):
        return None if name == "b" and isinstance(request, messages.Train) else reply

    experiment = consortium(None, give_up_after=0.2)
    with pytest.raises(NoQuorum, match="give_up_after"):
        deploy(experiment, SiteGrid(real_sites(experiment), silent), real_sites=True)


def test_it_does_not_wait_for_replies_that_come_and_are_bad():
    def garbled(name, request, reply):
        if name == "b" and isinstance(request, messages.Train):
            reply.content["header"]["fields"] = "{}"
        return reply

    experiment = consortium(None, min_clients=4)
    with pytest.raises(NoQuorum, match="failed 3 times"):
        deploy(experiment, SiteGrid(real_sites(experiment), garbled), real_sites=True)


def test_a_site_that_is_slower_than_the_timeout_gets_more_time():
    class Slow(SiteGrid):
        def send_and_receive(self, requests, *, timeout=None):
            replies = super().send_and_receive(requests, timeout=timeout)
            late = {3} if timeout < 3 * TIMEOUT else set()
            return (reply for reply in replies if reply.metadata.src_node_id not in late)

    experiment = changed(consortium(None), give_up_after=30.0)
    assert deploy(experiment, Slow(real_sites(experiment)), real_sites=True)["rounds"] == 3


def test_of_two_clients_with_one_certificate_the_first_is_named_and_gives_up(processes):
    deployment = Deployment(processes, names=["a"], tls=True, rounds=10**6)
    server = deployment.server()
    first = deployment.client("a", "--stay", "--agreed=experiment.toml")
    reach_round(1)
    deployment.client("a", "--stay", "--agreed=experiment.toml", state="second")
    assert "another process has connected as a" in first.finish(2)
    server.says("second process has connected as a")
