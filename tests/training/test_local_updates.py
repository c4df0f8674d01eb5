"""FedProx and SCAFFOLD, on two bowls of unequal steepness: f_p = ½(x − 4)² and f_q = x²."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto import Experiment
from fedpareto.client.agreement import differences
from fedpareto.core.errors import Diverged, NotAgreed, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Train
from fedpareto.core.settings.export import changed, warnings_for
from fedpareto.server.callbacks import OnRound
from fedpareto.strategies.base import Algorithm
from fedpareto.training.site import Permissions, Site
from fedpareto.training.state import StateFolder
from tests.problems import (
    as_file,
    bowls,
    clinic,
    flat,
    history_of,
    patients,
    position,
    saved_model,
    train,
)
from tests.sites import SiteGrid, ask, deploy, sites_of

SCAFFOLD = {"name": "scaffold"}
FEDPROX = {"name": "fedprox", "mu": 2.0}
STEPS = {"steps": 2, "lr": 0.25}

# FedProx. Round 1: p goes 0, 1, 1 − (−3 + 2)/4 = 5/4, and q stays at 0, so x = 5/8.
# Round 2: p goes on to 47/32 and 215/128, and q to 5/16, where the pull holds it. x = 255/256.
#
# SCAFFOLD. Round 1: p goes 0, 1, 7/4, so x = 7/8, c_p = −7/2, c_q = 0 and c = −7/4.
# Round 2: p steps on y − 9/4, to 189/128. q steps on 2y − 7/4, which is 0. So x = 301/256,
# c_p = −189/64, c_q = 7/4 and c = −77/128.
# Round 3: p steps on y − 211/128, to 5663/4096, and q again stays. So x = 10479/8192.
BY_HAND = [(FEDPROX, 2, 255 / 256), (SCAFFOLD, 3, 10479 / 8192)]

BOWLS_AS_CODE = """
import torch
from torch.utils.data import TensorDataset

class Point(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()
        self.x = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, rows):
        return self.x.expand_as(rows)

def rows(name):
    return TensorDataset(torch.tensor({"p": [[4]], "q": [[0], [0]]}[name], dtype=torch.float64))

def loss(output, batch):
    return (output - batch[0]).square().sum() / 2
"""


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


def summed(output, batch):
    """A client's bowl is as steep as it has rows."""
    return (output - batch[0]).square().sum() / 2


def uneven(strategy, **settings):
    clients = {"p": ("a", [[4]]), "q": ("a", [[0], [0]])}
    return changed(bowls(clients, loss=summed, strategy=strategy, local=STEPS), **settings)


def uneven_as_code(strategy, **settings):
    Path("bowls.py").write_text(BOWLS_AS_CODE)
    return Experiment(
        data={"clients": ["p", "q"], "factory": "bowls:rows"},
        model={"factory": "bowls:Point"},
        objectives={"a": "bowls:loss"},
        strategy=strategy,
        local=STEPS,
        **settings,
    )


def wards(strategy, **settings):
    files = {name: patients(40, seed) for seed, name in enumerate("abc")}
    return changed(clinic(files, rounds=5, strategy=strategy), **settings)


def play(experiment, *, resume=False, until=None, **grid):
    stop = [OnRound(lambda line: line["round"] == until)]
    return deploy(experiment, SiteGrid(sites_of(experiment), **grid), resume=resume, callbacks=stop)


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize(("strategy", "rounds", "end"), BY_HAND, ids=["fedprox", "scaffold"])
def test_the_steps_are_those_worked_by_hand(strategy, rounds, end, stack):
    run = train(uneven(strategy, rounds=rounds, local={"stack": stack}))
    assert position(run.model) == [end] and not run.summary["warnings"]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "rounds", "end"), BY_HAND, ids=["fedprox", "scaffold"])
def test_so_they_are_over_grpc_and_across_a_resume(strategy, rounds, end):
    for until in (rounds - 1, rounds):
        file = as_file(uneven_as_code(strategy, rounds=until))
        fedpareto.run(Experiment(file), "run", backend="grpc", resume=until == rounds, quiet=True)
    assert saved_model("run").tolist() == [end]


def test_a_client_keeps_its_last_control_variate_and_uploads_only_its_difference():
    ours = train(uneven(SCAFFOLD, rounds=2), "run")
    for name, variate in (("p", -189 / 64), ("q", 7 / 4)):
        stored = load_file(f"run/clients/{name}/update-state-2.safetensors")
        assert stored["parameters"].tolist() == [variate]
    fedavg = train(uneven({"name": "fedavg"}))
    assert ours.history[0]["upload_bytes"] == fedavg.history[0]["upload_bytes"] == 2 * 8


@pytest.mark.parametrize("strategy", [FEDPROX, SCAFFOLD], ids=str)
def test_a_personal_model_gets_dittos_pull_and_no_other_correction(strategy):
    # With lambda 1, p goes 0, 1, 3/2 in round 1. In round 2 it steps on 2v − 4 − x.
    first = position(train(uneven(strategy)).model)[0]
    run = train(uneven(strategy, rounds=2, personal={"lambda": 1.0}))
    target = 2 + first / 2
    assert position(run.personal_model("p")) == [target + (1.5 - target) / 4]
    assert position(run.model) == position(train(uneven(strategy, rounds=2)).model)


@pytest.mark.parametrize(
    ("settings", "optimum"),
    [
        ({}, 4 / 3),
        ({"strategy": {"average": "rows"}}, 4 / 5),  # of f_p + 2 f_q
        ({"clients_per_round": 1}, 4 / 3),
        ({"clients_per_round": 1, "strategy": {"average": "rows"}}, 4 / 5),
    ],
    ids=str,
)
def test_scaffold_removes_the_drift_that_fedavg_has(settings, optimum):
    def error(strategy, rounds):
        experiment = uneven(strategy, rounds=rounds, evaluate_every=rounds, local={"steps": 3})
        return abs(position(train(changed(experiment, **settings)).model)[0] - optimum)

    assert error(SCAFFOLD, 60) < 1e-5 and error({"name": "fedavg"}, 20) > 0.1


def test_a_lost_reply_or_a_late_client_leaves_no_drift():
    experiment = uneven_as_code(SCAFFOLD, rounds=24, evaluate_every=24, min_clients=1)
    early, late = sites_of(experiment)
    for handler in (early, late):
        handler.host.permissions = Permissions.granted_by(experiment)

    def lose(name, request, reply):
        return None if isinstance(request, Train) and (name, request.round) == ("p", 5) else reply

    def arrive(line):
        if line["round"] == 2:
            grid.handlers[3] = late

    grid = SiteGrid([early], lose)
    open_to_all = changed(experiment, data={"clients": ["p"]}, may_vary=["data.clients"])
    deploy(open_to_all, grid, callbacks=[OnRound(arrive)])
    counts = [line["clients"] for line in history_of("run")]
    assert counts[0] == counts[4] == 1 and counts[3] == counts[-1] == 2
    assert saved_model("run").item() == pytest.approx(4 / 3, abs=1e-4)


@pytest.mark.parametrize("local", [{"clip": 100.0}, {"optimizer": torch.optim.SGD}], ids=str)
def test_an_optimiser_gets_the_corrections_as_part_of_the_gradient(local):
    assert position(train(uneven(FEDPROX, rounds=2, local=local)).model) == [255 / 256]
    if "clip" in local:
        assert position(train(uneven(SCAFFOLD, rounds=3, local=local)).model) == [10479 / 8192]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_with_buffers_in_any_precision_takes_the_corrections(dtype):
    torch.manual_seed(0)
    rows = {
        name: TensorDataset(torch.randn(8, 3, dtype=dtype) + at) for at, name in enumerate("pq")
    }
    experiment = Experiment(
        rounds=2,
        model=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).to(dtype),
        data=rows,
        objectives={"a": lambda output, batch: (output - batch[0]).square().mean()},
        local={"steps": 3},
    )
    models = [
        flat(train(changed(experiment, strategy=strategy)).model)
        for strategy in ({"name": "fedavg"}, FEDPROX | {"mu": 0.0}, FEDPROX, SCAFFOLD)
    ]
    assert [model.equal(models[0]) for model in models] == [True, True, False, False]


@pytest.mark.parametrize("strategy", [FEDPROX, SCAFFOLD | {"optimizer": "momentum"}], ids=str)
def test_a_simulation_resumes_bit_for_bit(strategy):
    experiment = wards(strategy, clients_per_round=2, personal={})
    train(changed(experiment, rounds=2), "run")
    resumed, whole = train(experiment, "run", resume=True), train(experiment)
    assert flat(resumed.model).equal(flat(whole.model))
    assert flat(resumed.personal_model("a")).equal(flat(whole.personal_model("a")))


def test_a_round_that_sites_play_twice_moves_no_control_variate_twice():
    experiment = wards(SCAFFOLD)
    expected = flat(train(experiment).model)

    def crash(name, request, reply):
        if isinstance(request, Train) and (name, request.round) == ("c", 3):
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        play(experiment, tamper=crash)
    assert Path("state/c/update-state-3.safetensors").exists()
    play(experiment, resume=True)
    torch.testing.assert_close(flat(fedpareto.load("run").model), expected, rtol=0, atol=1e-6)

    Path("state/a/update-state-5.safetensors").write_text("damaged")
    warnings = play(changed(experiment, rounds=6), resume=True)["warnings"]
    assert any("update-state-5" in text and "control variate" in text for text in warnings)
    StateFolder(Path("state/a"), "a").erase()
    assert not list(Path("state/a").glob("*.safetensors"))


@pytest.mark.parametrize("deployed", [False, True])
def test_control_variates_go_back_with_a_run_that_diverged(deployed, monkeypatch):
    experiment, descend = wards(SCAFFOLD, rounds=6), Algorithm.descend
    expected = flat(train(experiment).model)

    def run(resume):
        return play(experiment, resume=resume) if deployed else train(experiment, "run", resume)

    def wild(self, state, direction, eta, setup):
        return descend(self, state, direction, 1e5 if state.round == 3 else eta, setup)

    with monkeypatch.context() as patch:
        patch.setattr(Algorithm, "descend", wild)
        with pytest.raises(Diverged):
            run(resume=False)
    run(resume=True)
    torch.testing.assert_close(flat(fedpareto.load("run").model), expected, rtol=0, atol=1e-6)


def test_a_run_that_keeps_an_earlier_model_goes_on_from_its_last_control_variates():
    # The rate is so high that the validation loss rises.
    best = {"keep": "best", "evaluate_every": 1, "data": {"validation_fraction": 0.2}}
    experiment = wards(SCAFFOLD | {"lr": 12.0}, **best)
    first = train(changed(experiment, rounds=3), "run")
    assert first.summary["kept_round"] < 3
    resumed, whole = train(experiment, "run", resume=True), train(experiment)
    assert resumed.history[-1]["losses"] == whole.history[-1]["losses"]


@pytest.mark.parametrize(
    ("strategy", "privacy"),
    [(FEDPROX, None), (SCAFFOLD, {"epsilon": 3.0, "rows": 400, "noise_from_seed": True})],
    ids=["fedprox", "scaffold"],
)
def test_a_secure_sum_changes_nothing(strategy, privacy, monkeypatch):
    monkeypatch.setattr("fedpareto.privacy.dp.accounting.least_noise", lambda *_, **__: 1e-3)
    settings = {"rounds": 3, "data": {"clients": 3}, "strategy": strategy, "local": {"steps": 2}}
    unmasked = train(**settings, **({"privacy": privacy} if privacy else {}))
    masked = train(**settings, privacy={"secure_sum": True, **(privacy or {})})
    torch.testing.assert_close(flat(masked.model), flat(unmasked.model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("strategy", [FEDPROX, SCAFFOLD], ids=str)
def test_private_steps_are_the_plain_ones_if_nothing_is_clipped_or_added(strategy, monkeypatch):
    monkeypatch.setattr("fedpareto.privacy.dp.accounting.least_noise", lambda *_, **__: 1e-12)
    clients = {"p": ("a", [[4, 1]]), "q": ("a", [[0, 3]])}

    def lopsided(output, batch):
        return ((output - batch[0]).square() * (1 + batch[0][:, 1:])).sum(-1).mean() / 4

    plain = bowls(clients, loss=lopsided, rounds=3, strategy=strategy, local=STEPS, personal={})
    privacy = {"epsilon": 1.0, "rate": 1.0, "clip": 100.0, "rows": 1}
    expected = position(train(plain).model)
    assert position(train(changed(plain, privacy=privacy)).model) == pytest.approx(expected)
    fedavg = train(changed(plain, strategy={"name": "fedavg"}))
    assert position(fedavg.model) != pytest.approx(expected)


def test_fedprox_takes_a_robust_aggregator():
    clients = {"p": ("a", [[4]]), "q": ("a", [[0]]), "r": ("a", [[400]])}
    run = train(bowls(clients, strategy=FEDPROX | {"aggregator": "median"}, local=STEPS))
    assert position(run.model) == [5 / 4]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"strategy": {"aggregator": "median"}}, "aggregator median"),
        ({"local": {"momentum": 0.9}}, r"local\.momentum"),
        ({"local": {"optimizer": "adamw"}}, r"local\.optimizer"),
        ({"privacy": {"secure_sum": True}}, r"privacy\.secure_sum"),
    ],
)
def test_scaffold_refuses_what_would_spoil_or_expose_its_control_variates(settings, named):
    with pytest.raises(UserError, match=named):
        changed(Experiment(strategy=SCAFFOLD), **settings)


def test_mu_is_named_where_it_has_no_effect():
    [warning] = warnings_for(Experiment(strategy={"name": "fedavg", "mu": 1.0}))
    assert "strategy.mu" in warning


def test_a_sites_agreement_covers_the_update_and_its_settings():
    agreed = Experiment(strategy=FEDPROX)
    assert differences(ClientJob.of(agreed), agreed) == []
    [found] = differences(ClientJob.of(changed(agreed, strategy={"mu": 0.0})), agreed)
    assert "mu" in found
    assert "scaffold" in str(differences(ClientJob.of(Experiment(strategy=SCAFFOLD)), agreed))


@pytest.mark.parametrize(
    ("work", "named"),
    [
        ({"update": "fedfoo"}, "fedfoo"),
        ({"update": "scaffold", "update_settings": {}}, r"privacy\.secure_sum"),
        ({"update_settings": {"mu": -1.0}}, r"strategy\.mu"),
        ({"update_settings": {"nu": 1.0}}, r"strategy\.nu"),
    ],
)
def test_a_site_refuses_an_update_that_it_cannot_follow(work, named):
    job = ClientJob.of(Experiment(strategy=FEDPROX, privacy={"secure_sum": True}))
    with pytest.raises(NotAgreed, match=named):
        Site(job.model_copy(update={"work": job.work.model_copy(update=work)}), Permissions())


def test_a_site_refuses_a_round_without_the_servers_variate_or_that_builds_on_itself():
    experiment = wards(SCAFFOLD, rounds=3)
    sites = sites_of(experiment)
    grid = SiteGrid(sites)
    deploy(experiment, grid)
    last = [request for name, request in grid.requests if isinstance(request, Train)][-1]
    assert "broadcast" in ask(sites[0], last.model_copy(update={"broadcast": None}))
    assert "earlier round" in ask(sites[0], last.model_copy(update={"accepted": last.round}))
