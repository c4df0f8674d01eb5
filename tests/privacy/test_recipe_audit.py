"""An audit of every release of the additive model, the opening included.

The canary is a patient with many rows, all as odd as they can be. The auditor replays a real run's
requests at a site with and without the canary, and measures how far each answer moves and how much
noise it has. That gives μ, by which the best attack has an AUC of Φ(μ/√2).
"""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import derive
from fedpareto.core.settings.export import changed
from fedpareto.federation.participant import Participant
from fedpareto.federation.queries.table import query_of
from fedpareto.privacy.dp import units
from fedpareto.privacy.dp.accounting import Mechanism
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.training.site import Host, Permissions
from fedpareto.training.state import StateFolder
from tests.privacy.jobs import SHARED, additive, recorded
from tests.problems import patients, write_rows

RELEASES = ["histograms", "gradients", "residual sizes", "calibration", "scores"]
HONEST = 2
DRAWS = 40
MU_AT_EPSILON_3 = 0.719


def with_patients(rows):
    return [[*row, f"p{at}" if at else "patient"] for at, row in enumerate(rows)]


def canaries():
    """One canary trains, and one is tested."""
    names = {derive(0, "split", f"c{at}") / 2**63 < 0.3: f"c{at}" for at in range(20)}
    odd = ["-1e9", "1e12", "süd", "yes", "7", "-1e15"]
    return [[*odd, name] for name in names.values() for _ in range(30)]


@pytest.fixture
def replayed():
    files = {name: with_patients(patients(150, at)) for at, name in enumerate("abc")}
    experiment = additive(SHARED | {"rows": 150}, files=files, data={"group": "patient"}, rounds=4)
    _, passed = recorded(experiment)
    other = experiment.data.files | {"a": write_rows("canary.csv", files["a"] + canaries())}
    worlds = experiment, changed(experiment, data={"files": other})
    return worlds, [request for name, request, _ in passed if name == "a"]


def parts_of(site, request, key):
    """Return a site's answer before it is masked, by release."""
    site.take_up(request)
    reply = query_of(request).answer_noisy(request, site, SecretNoise(bytes([key]) * 32))
    if isinstance(request, messages.Evaluate):
        return {"scores": np.concatenate(list(reply.sums.values()))}
    if isinstance(request, messages.SumGradients):
        return {"gradients": reply.values[:-1].numpy(), "residual sizes": reply.values[-1:].numpy()}
    is_opening = isinstance(request, messages.CountBins)
    return {"histograms" if is_opening else "calibration": reply.values.numpy()}


def measured(worlds, requests):
    """Return each release's μ², for the honest sites' noise together."""
    without, with_canary = (
        Participant("a", Host(Permissions.granted_by(own)), StateFolder(Path(f"audit-{at}"), "a"))
        for at, own in enumerate(worlds)
    )
    shifts, variances = Counter(), {name: [] for name in RELEASES}
    summed = messages.CountBins | messages.SumGradients | messages.SumCalibration
    for at, request in enumerate(requests):
        if isinstance(request, messages.Join):
            without.join(request), with_canary.join(request)
        if isinstance(request, summed | messages.Evaluate):
            keys = [(at * DRAWS + draw) % 256 for draw in range(DRAWS)]
            draws = [parts_of(without, request, key) for key in keys]
            for name, moved in parts_of(with_canary, request, keys[0]).items():
                shifts[name] += np.square(moved - draws[0][name]).sum()
                variances[name].append(np.var([own[name] for own in draws], 0, ddof=1).mean())
    return {name: shifts[name] / (HONEST * np.mean(variances[name]) + 1e-30) for name in RELEASES}


def stated(experiment):
    releases = guarantee_of(ClientJob.of(experiment))["releases"]
    return {own["name"]: own["count"] / own["noise_multiplier"] ** 2 for own in releases}


def test_no_release_moves_further_than_the_summary_says(replayed):
    found, allowed = measured(*replayed), stated(replayed[0][0])
    for name in RELEASES:
        slack = 1.5 if name == "residual sizes" else 1.1  # its noise is measured on one number
        assert 0.1 * allowed[name] < found[name] < slack * allowed[name], name
    assert math.sqrt(sum(found[name] for name in RELEASES[:-1])) < 1.03 * MU_AT_EPSILON_3


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_audit_fails_if_one_release_loses_its_noise(release, replayed, monkeypatch):
    whole = Mechanism.at_one_site
    monkeypatch.setattr(
        Mechanism,
        "at_one_site",
        lambda self, name: whole(self, name) / (1 + 999 * (name == release)),
    )
    assert math.sqrt(measured(*replayed)[release]) > MU_AT_EPSILON_3


def each_row_counts(people):
    return np.ones(len(people))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "guard", "broken"),
    [
        ("histograms", "data.tables.site.person_weights", each_row_counts),
        ("gradients", "training.additive.sums.shortening", lambda lengths, _: 0 * lengths + 1),
        ("gradients", "training.additive.rows.person_weights", each_row_counts),
        ("residual sizes", "training.additive.rows.person_weights", each_row_counts),
        ("calibration", "training.additive.rows.person_weights", each_row_counts),
        (
            "scores",
            "privacy.dp.steps.Units.of",
            lambda rows: units.Units(rows.index, np.ones_like(rows.index)),
        ),
    ],
)
def test_the_audit_fails_if_one_release_loses_its_bound(
    release, guard, broken, replayed, monkeypatch
):
    monkeypatch.setattr(f"fedpareto.{guard}", broken)
    assert math.sqrt(measured(*replayed)[release]) > MU_AT_EPSILON_3


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_model_that_the_server_chooses_lifts_a_bound(value, replayed):
    worlds, requests = replayed
    rounds = messages.SumGradients | messages.SumCalibration
    requests = [
        own.model_copy(update={"parameters": torch.full_like(own.parameters, value)})
        if isinstance(own, rounds)
        else own
        for own in requests
    ]
    found, allowed = measured(worlds, requests), stated(worlds[0])
    assert all(found[name] < 1.5 * allowed[name] for name in RELEASES)
