"""Sites that each add a part of the noise, under a secure sum."""

import json
import math
from pathlib import Path

import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm

from fedpareto import Experiment
from fedpareto.checking.agreement import show_code
from fedpareto.client.agreement import code_of
from fedpareto.commands.credentials import enrol, provision
from fedpareto.core.credentials import REQUEST
from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.privacy.choice import protection_of
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.privacy.secure_sum.unmasking import SecureSum
from fedpareto.privacy.words import in_words
from tests.privacy.jobs import SHARED, additive, last, pinned, private, real_sites, recorded
from tests.problems import as_file, flat, patients, summary_of, train
from tests.sites import ask

ONE_STEP = {"steps": 1, "weight_decay": 0.1}


def mlp(privacy=SHARED, **settings):
    return private(privacy, **{"local": ONE_STEP} | settings)


def gaussian_epsilon(mu, delta=1e-5):
    """The exact ε of a Gaussian release (Balle and Wang, 2018)."""

    def excess(epsilon):
        return (
            norm.cdf(mu / 2 - epsilon / mu)
            - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
            - delta
        )

    return brentq(excess, 0, 500)


@pytest.mark.parametrize("epsilon", [1.0, 3.0, 8.0])
def test_the_recipes_releases_spend_just_the_runs_epsilon_on_each_side(epsilon):
    figures = guarantee_of(ClientJob.of(additive(SHARED | {"epsilon": epsilon}, rounds=64)))
    counts = {own["name"]: own["count"] for own in figures["releases"]}
    assert counts == {
        "histograms": 3,
        "gradients": 60,
        "residual sizes": 60,
        "calibration": 4,
        "scores": 1,
    }
    for side in ("train", "test"):
        releases = [own for own in figures["releases"] if own["rows"] == side]
        mu = math.sqrt(sum(own["count"] / own["noise_multiplier"] ** 2 for own in releases))
        assert 0.998 * epsilon < gaussian_epsilon(mu) <= epsilon


@pytest.mark.parametrize(("honest", "alone"), [(1, 3), (2, 4.5), (3, 5.7), (10, 11.7), (30, 23.9)])
@pytest.mark.parametrize("model", ["additive", "mlp"])
def test_epsilon_if_all_collude(honest, alone, model):
    privacy = SHARED | {"colluders": 39 - honest, "absent": 1, "rate": 1.0}
    make = additive if model == "additive" else mlp
    experiment = make(privacy, files={f"s{at}": "unread.csv" for at in range(40)})
    figures = guarantee_of(ClientJob.of(experiment))
    assert figures["epsilon_if_all_collude"] == pytest.approx(alone, abs=0.06)
    assert f"ε = {figures['epsilon_if_all_collude']:.3g}" in " ".join(in_words(figures))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "release", "phase"), [(additive, "gradients", "gradients"), (mlp, "steps", "train")]
)
def test_the_honest_sites_noise_has_its_stated_size_and_adds_up_exactly(
    make, release, phase, monkeypatch
):
    """Of five sites two may collude. Site e lacks a label, and adds noise for it all the same."""
    files = {name: patients(40, at) for at, name in enumerate("abcde")}
    objectives = {"sick": "binary", "grade": {"kind": "multiclass", "clients": list("abcd")}}
    declared = {"ranges": {"age": [20, 90], "dose": [0, 5]}}
    privacy = SHARED | {"colluders": 2}
    experiment = pinned(make(privacy, files=files, objectives=objectives, rounds=20, data=declared))
    sent, noises, sums = [], [], []
    add_noise, read = SecretNoise.release, SecureSum.read

    def watched(self, total, deviation):
        sent.append(add_noise(self, total, deviation).flatten())
        noises.append(sent[-1] - total.flatten())
        return sent[-1].view(total.shape)

    def watched_sum(self):
        found = read(self)
        if found.keys() & {("gradients",), ("noisy sum",)}:
            [pooled] = found.values()
            assert pooled.total == pytest.approx(sum(sent[-5:]).numpy(), rel=1e-14, abs=1e-14)
            sums.append(sum(noises[-3:]))
        return found

    monkeypatch.setattr(SecretNoise, "release", watched)
    monkeypatch.setattr(SecureSum, "read", watched_sum)
    recorded(experiment, real_sites(experiment))
    told = summary_of("run")["privacy"]
    [stated] = (own["noise_multiplier"] for own in told["releases"] if own["name"] == release)
    honest = torch.cat(sums)
    assert len(honest) > 1000 and float(honest.std()) == pytest.approx(stated, rel=0.08)
    [charge] = json.loads(Path("a-ledger.json").read_text())["charges"]
    assert (charge["epsilon"], charge["epsilon_if_all_collude"]) == (
        3,
        told["epsilon_if_all_collude"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        {"name": "fedavg"},
        {"name": "ditto"},
        {"name": "fsmgda", "heads": "own", "weigh_every": 2},
        {"name": "fsmgda", "rule": "chebyshev"},
        {"name": "fsmgda", "optimizer": "adam", "heads": "own"},
    ],
    ids=str,
)
def test_without_its_noise_the_servers_step_is_the_one_that_the_sites_would_take(
    strategy, monkeypatch
):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)
    objectives = {"sick": "binary", "grade": "multiclass", "days": "regression"}
    if strategy.get("heads"):
        objectives["days"] = {"kind": "regression", "clients": ["a", "b"]}
    # A private site cannot tell a weighted head from the trunk, and so decays it otherwise.
    local = ONE_STEP | {"weight_decay": 0.0} if "rule" in strategy else ONE_STEP
    whole = {"epsilon": 1e3, "rate": 1.0, "rows": {"a": 50, "b": 60, "c": 70}, "secure_sum": True}
    shared, unshared = (
        flat(train(mlp(own, rounds=3, strategy=strategy, objectives=objectives, local=local)).model)
        for own in (whole | {"colluders": 2}, whole)
    )
    torch.testing.assert_close(shared, unshared, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"local": {"steps": 2}}, "local.steps = 1"),
        ({"local": {"momentum": 0.9}}, "local.momentum"),
        ({"strategy": {"name": "scaffold"}}, "scaffold"),
        ({"attack": {"kind": "replacement"}}, "attack"),
        ({"privacy": {"secure_sum": False}}, "secure_sum"),
        ({"privacy": {"colluders": 3}}, "leave none"),
    ],
)
def test_what_would_make_shared_noise_unsound_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        changed(mlp(), **changes)


def offer(site, job):
    return ask(site, messages.Describe(run="r", settings=job.encode(), work=job.work))


def test_a_site_refuses_unpinned_peers_a_false_pin_and_more_steps():
    assert "privacy.peers must pin" in offer(real_sites(mlp())[0], ClientJob.of(mlp()))
    experiment = pinned(mlp())
    job = ClientJob.of(experiment)
    assert not isinstance(offer(real_sites(experiment)[0], job), str)
    longer = job.model_copy(update={"work": job.work.model_copy(update={"steps": 2})})
    assert "local.steps" in offer(real_sites(experiment, "other")[0], longer)
    with pytest.raises(NotAgreed, match=r"local\.steps"):
        protection_of(longer)
    peers = experiment.privacy.peers
    false = changed(experiment, privacy={"peers": peers | {"a": peers["b"]}})
    assert "another key for a" in offer(real_sites(false, "third")[0], ClientJob.of(false))
    show_code(false, Path("keys/clients/b"), None)
    with pytest.raises(NotAgreed, match="another key for a"):
        show_code(false, Path("keys/clients/a"), None)


@pytest.mark.slow
@pytest.mark.parametrize("make", [additive, mlp])
def test_a_failure_in_closing_leaves_no_trace_that_the_server_can_find(make, monkeypatch):
    """The server can choose scales or a model with which closing fails on one certain row."""
    experiment = pinned(make(rounds=1))
    _, passed = recorded(experiment, real_sites(experiment))
    join, finish = last(passed, messages.Join), last(passed, messages.Finish)
    other = join.model_copy(update={"parameters": join.parameters + 1})

    def replies(state):
        site = real_sites(experiment, state, budget=9)[0]
        found = [ask(site, request) for request in (join, finish, other)]
        return [own if isinstance(own, str) else own["header"]["kind"] for own in found]

    as_usual = replies("usual")
    monkeypatch.setattr("fedpareto.training.client.Client.close", lambda *_: 1 / 0)
    assert replies("failing") == as_usual and "has changed" in as_usual[-1]


def test_a_site_that_adds_no_noise_cannot_stand_in_for_an_honest_one():
    """Site d holds no objective. With it, a sum over three sites would have the noise of two."""
    assignment = {name: ["sick", "grade", "days"] for name in "abc"} | {"d": []}
    privacy = SHARED | {"absent": 1, "colluders": 0}
    settings = {"rounds": 1, "strategy": {"name": "fedavg"}, "data": {"assignment": assignment}}
    experiment = pinned(mlp(privacy, sites=4, **settings))
    _, passed = recorded(experiment, real_sites(experiment))
    sites = {own.name: own for own in real_sites(experiment, "fresh", budget=9)}
    cards = []
    for name in "abd":
        ask(sites[name], last(passed, messages.Join, name))
        ready = ask(sites[name], last(passed, messages.Train))
        cards.append(encoding.decode(ready, messages.Ready).card)
    collect = last(passed, messages.Collect, phase="train").model_copy(update={"cards": cards})
    assert "does not add its noise" in ask(sites["a"], collect)


def test_a_site_answers_no_more_of_the_recipe_than_was_counted():
    experiment = pinned(additive(rounds=4))
    _, passed = recorded(experiment, real_sites(experiment))
    site = real_sites(experiment, "fresh", budget=9)[0]
    bins = last(passed, messages.CountBins)
    assert ask(site, bins) == ask(site, bins)
    assert "only one" in ask(site, bins.model_copy(update={"edges": [[1.0]] * len(bins.edges)}))
    assert "phase" in ask(site, bins.model_copy(update={"phase": "fourth"}))
    ask(site, last(passed, messages.Join))
    gradients = last(passed, messages.SumGradients)
    calibration = last(passed, messages.SumCalibration)
    assert "round = 4" in ask(site, gradients.model_copy(update={"round": 4}))
    assert "round = 3" in ask(site, calibration.model_copy(update={"round": 3}))
    about = {key: getattr(gradients, key) for key in messages.AboutModel.model_fields}
    assert "no request" in ask(site, messages.Train(**about, returns="sums", steps=1, lr=0.1))
    assert not isinstance(ask(site, gradients), str)
    assert "only one" in ask(site, gradients.model_copy(update={"bound": 9.0}))
    assert "cannot go back" in ask(site, gradients.model_copy(update={"round": 1}))


def test_an_opening_that_was_paid_for_outlasts_a_failure_and_another_run():
    experiment = pinned(additive(rounds=2))
    sites = real_sites(experiment)

    def failing(request):
        raise UserError("the disk is gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="disk"):
        patch.setattr("fedpareto.federation.opening.joining.draw_up", lambda *given: failing(given))
        recorded(experiment, sites, real_sites=True)
    assert "--budget" in offer(real_sites(experiment)[0], ClientJob.of(experiment))
    recorded(experiment, real_sites(experiment), real_sites=True)
    assert summary_of("run")["status"] == "finished"
    assert len(json.loads(Path("a-ledger.json").read_text())["charges"]) == 1


def test_provision_pins_only_keys_that_the_sites_made(capsys):
    file = Path(as_file(mlp()))
    file.write_text(text := f"# ours\n{file.read_text()}")
    before = code_of(Experiment(file))
    for name in "abc":
        enrol(name, Path(name))
    told = dict(
        line.removeprefix("The key of ").split(" is ")
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("The key of")
    )
    requests = [Path(name, REQUEST) for name in "abc"]
    with pytest.raises(UserError, match="none for c"):
        provision(Path("keys"), ["localhost"], ["c"], requests[:2], experiment=file)
    assert file.read_text() == text and not Path("keys").exists()
    provision(Path("keys"), ["localhost"], None, requests, experiment=file)
    provision(Path("keys"), experiment=file)
    assert Experiment(file).privacy.peers == told and file.read_text().startswith("# ours")
    assert code_of(Experiment(file)) != before


def test_the_code_names_the_terms_and_not_the_paths():
    experiment = pinned(mlp())
    moved = {name: f"elsewhere/{name}.csv" for name in reversed(experiment.data.files)}
    assert code_of(changed(experiment, data={"files": moved})) == code_of(experiment)
    peers = experiment.privacy.peers
    others = [
        {"privacy": {"peers": peers | {"b": peers["a"]}}},
        {"privacy": {"colluders": 0}},
        {"privacy": {"epsilon": 4.0}},
        {"may_vary": ["local.lr"]},
        {"objectives": {"sick": {"kind": "binary", "clients": ["a"]}}},
    ]
    assert len({code_of(changed(experiment, **own)) for own in [{}, *others]}) == 6
