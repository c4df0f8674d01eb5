"""A statistic of the tests' own, at real sites' handlers: plain, masked and with noise."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedpareto.core import registry
from fedpareto.core.errors import FedparetoError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.federation.queries import table
from fedpareto.federation.queries.statistic import Statistic
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.guarantee import guarantee_of
from tests.privacy.jobs import MASKED, NOISY, RANGES, last, private, real_sites, recorded
from tests.problems import patients, summary_of
from tests.sites import SiteGrid, ask, deploy

FILES = {name: patients(30, at) for at, name in enumerate("abc")}


class Squares(Statistic):
    holds = "the sums of two squared inputs"
    share = 0.2
    bound = math.sqrt(2)

    @classmethod
    def is_planned(cls, experiment):
        return experiment.seed == 0

    def shape(self, task):
        return (2,)

    def of_rows(self, batch):
        return batch[0][:, :2].square()

    def sensitivity(self, task):
        return self.bound


@pytest.fixture(autouse=True)
def squares(monkeypatch):
    load, query = registry.load, Squares("squares")
    monkeypatch.setattr(registry, "load", lambda code: Squares if code == "own" else load(code))
    monkeypatch.setitem(registry.TABLES["statistic"], "squares", "own")
    monkeypatch.setitem(table.STATISTICS, "squares", query)
    monkeypatch.setitem(table._BY_REQUEST[messages.Collect]._by_phase, "squares", query)
    return query


def job(privacy, files=FILES, **settings):
    data = {"ranges": RANGES, "test_fraction": 0.0}
    return private(privacy, files=files, data=data, **{"rounds": 1} | settings)


def by_hand(files=FILES):
    """Age is declared as 20 to 90 and the dose as 0 to 5, and each is scaled to [-1, 1]."""
    rows = np.array([row[:2] for own in files.values() for row in own[1:]], float)
    return ((rows - [55, 2.5]) / [35, 2.5]) ** 2


def summed(experiment):
    recorded(experiment, real_sites(experiment))
    return summary_of("run")["statistics"]["squares"]


def audited(name="a"):
    lines = Path("state", name, "audit.jsonl").read_text().splitlines()
    return {line["kind"]: line["held"] for line in map(json.loads, lines)}


@pytest.mark.parametrize("privacy", [None, MASKED])
def test_the_exact_sum_and_its_line_in_the_audit_log(privacy):
    assert summed(job(privacy)) == pytest.approx(by_hand().sum(0))
    assert audited().get("squares") == (None if privacy else Squares.holds)
    assert Squares.holds in " ".join(audited()["job"])


@pytest.mark.parametrize("privacy", [NOISY, NOISY | MASKED])
def test_with_noise_each_row_is_clipped_and_the_deviation_is_that_of_its_share(
    privacy, squares, monkeypatch
):
    deviations = []

    def no_noise(self, total, deviation):
        deviations.append(deviation)
        return total

    monkeypatch.setattr(SecretNoise, "release", no_noise)
    monkeypatch.setattr(squares, "bound", 0.5)
    rows = by_hand()
    clipped = rows * np.minimum(1, 0.5 / np.linalg.norm(rows, axis=1, keepdims=True))
    assert summed(job(privacy)) == pytest.approx(clipped.sum(0), rel=1e-5)
    whole_budget = 0.719  # the μ of ε = 3 at δ = 1e-5
    assert deviations[:3] == pytest.approx([0.5 / (whole_budget * 0.2**0.5)] * 3, rel=2e-3)
    [charge] = json.loads(Path("a-ledger.json").read_text())["charges"]
    assert [release["name"] for release in charge["releases"]] == ["squares", "steps", "scores"]


def test_the_statistic_and_the_steps_together_spend_just_the_runs_epsilon():
    """Full batches compose exactly in μ², and δ follows from μ in closed form."""
    figures = guarantee_of(ClientJob.of(job(NOISY | {"rate": 1.0}, rounds=4)))
    releases = [own for own in figures["releases"] if own["rows"] == "train"]
    mu = math.sqrt(sum(own["count"] / own["noise_multiplier"] ** 2 for own in releases))
    delta = norm.cdf(-3 / mu + mu / 2) - math.exp(3) * norm.cdf(-3 / mu - mu / 2)
    assert 0.95e-5 < delta <= 1e-5


def test_a_row_on_which_the_statistic_fails_adds_nothing_and_tells_nothing(squares, monkeypatch):
    def fails_on_the_old(batch):
        assert (batch[0][:, 0] < 0.5).all()
        return batch[0][:, :2].square()

    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)
    monkeypatch.setattr(squares, "of_rows", fails_on_the_old)
    young = [[row for row in own[1:] if int(row[0]) < 72.5] for own in FILES.values()]
    expected = by_hand({at: [None, *rows] for at, rows in enumerate(young)})
    assert summed(job(NOISY)) == pytest.approx(expected.sum(0), rel=1e-5)


def test_a_noisy_statistic_is_answered_once_and_outlasts_a_resume():
    experiment = job(NOISY)
    sites, passed = recorded(experiment, real_sites(experiment))
    first = summary_of("run")["statistics"]
    assert first["squares"] != pytest.approx(by_hand().sum(0), abs=1e-3)
    again = ask(sites["a"], last(passed, messages.SumStatistic))
    assert isinstance(again, str) and "round 1" in again  # the ledger has moved on
    grid = SiteGrid(real_sites(experiment))
    assert deploy(experiment, grid, resume=True)["statistics"] == first
    assert not any(isinstance(request, messages.SumStatistic) for _, request in grid.requests)


def test_a_site_refuses_a_statistic_that_its_job_does_not_have():
    experiment = job(None, seed=1)
    sites, passed = recorded(experiment, real_sites(experiment))
    run = last(passed, messages.Join).run
    for name in ("squares", "unheard_of"):
        assert "implies no" in ask(sites["a"], messages.SumStatistic(run=run, statistic=name))
    join = last(passed, messages.Join)
    work = join.work.model_copy(update={"statistics": {"squares": 0.2}})
    assert "statistics.squares" in ask(sites["a"], join.model_copy(update={"work": work}))


def test_a_sum_of_another_shape_is_dropped():
    def tamper(name, request, reply):
        if name == "c" and isinstance(request, messages.SumStatistic):
            reply.content = encoding.encode(messages.StatisticSum(values=torch.ones(3).double()))
        return reply

    experiment = changed(job(None), min_clients=2)
    summary = deploy(experiment, SiteGrid(real_sites(experiment), tamper))
    others = {name: FILES[name] for name in "ab"}
    assert summary["statistics"]["squares"] == pytest.approx(by_hand(others).sum(0))
    assert any("squares" in text and "c " in text for text in summary["warnings"])


@pytest.mark.parametrize(
    ("of_rows", "named"),
    [(lambda batch: batch[0][:, :1], r"\(1,\)"), (lambda batch: batch[0][:, :2] / 0, "finite")],
)
@pytest.mark.parametrize("privacy", [None, MASKED])
def test_a_faulty_statistic_is_named(squares, monkeypatch, of_rows, named, privacy):
    monkeypatch.setattr(squares, "of_rows", of_rows)
    with pytest.raises(FedparetoError, match=f"squares.*{named}"):
        deploy(job(privacy), SiteGrid(real_sites(job(privacy))))


def test_a_statistic_cannot_take_the_name_of_another_query(monkeypatch):
    monkeypatch.setitem(table.STATISTICS, "train", Squares("train"))
    with pytest.raises(ValueError, match="train"):
        table._by_phase(opening=False)


def test_sites_that_add_nothing_hide_nobody():
    """Only site a has enough people, so a secure sum of all three would be its own."""
    files = FILES | {"a": patients(60, 0)}
    experiment = changed(job(MASKED, files=files), data={"min_count": 40})
    with pytest.raises(FedparetoError, match="min_sites"):
        summed(experiment)
