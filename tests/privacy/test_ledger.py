"""What a site's ledger charges, and when."""

import json
from pathlib import Path

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.privacy.dp.ledger import Charge, Ledger, total_of
from tests.deployment import Deployment
from tests.privacy.jobs import NOISY, private, real_sites
from tests.problems import as_file, train
from tests.sites import SiteGrid, deploy


def charges(**privacy):
    return Charge.of("run", "token", ClientJob.of(private(NOISY | privacy, sites=1)))


def gaussian_delta(mu, epsilon):
    """Balle and Wang (2018), Theorem 8."""
    below = norm.logcdf(-mu / 2 - epsilon / mu)
    return norm.cdf(mu / 2 - epsilon / mu) - 2.718281828459045 ** (epsilon + below)


@pytest.mark.parametrize("epsilons", [[3] * 10, [1, 8], [0.5, 3, 3]])
def test_full_batch_runs_compose_as_gaussians_do(epsilons):
    mus = [brentq(lambda mu, e=e: gaussian_delta(mu, e) - 1e-5, 0.01, 10) for e in epsilons]
    together = sum(mu**2 for mu in mus) ** 0.5
    exact = brentq(lambda e: gaussian_delta(together, e) - 1e-5, 0.01, 50)
    epsilon, delta = total_of([charges(epsilon=float(e), rate=1.0) for e in epsilons])
    assert epsilon == pytest.approx(exact, abs=0.02) and delta == 1e-5
    assert epsilons != [3] * 10 or round(epsilon, 1) == 11.7


def test_runs_count_at_their_least_delta_and_unknown_ones_add_up():
    usual, loose = charges(), charges(delta=1e-3)
    epsilon, delta = total_of([usual, loose])
    assert delta == 1e-5 and total_of([usual, usual])[0] + 0.5 < epsilon
    unknown = usual.model_copy(update={"releases": None})
    assert total_of([unknown, usual]) == (6, 2e-5)
    assert total_of([charges(epsilon=1000.0)] * 2) == (2000, 2e-5)


def test_a_run_is_charged_once_and_what_is_over_the_budget_is_refused_before_the_data_is_read():
    def run(experiment, out, **options):
        sites = real_sites(experiment, budget=5.0, many_runs=True)
        deploy(experiment, SiteGrid(sites), out, **options)

    run(experiment := private(NOISY, sites=1), "first")
    run(experiment, "first", resume=True)
    run(experiment, "second")
    stored = json.loads(Path("a-ledger.json").read_text())["charges"]
    assert [(c["epsilon"], c["epsilon_if_all_collude"], c["round"]) for c in stored] == [
        (3, 3, 2)
    ] * 2
    Path("site-0.csv").write_text("no table")
    with pytest.raises(UserError, match=r"spent 4\.4\d of its budget of 5"):
        run(experiment, "third")
    with pytest.raises(UserError, match=r"only jobs with privacy\.epsilon"):
        run(private(None, sites=1), "fourth")


def test_an_opening_that_fails_costs_nothing():
    class Stop(Exception):
        pass

    def stop_after_joining(name, request, reply):
        if isinstance(request, messages.Join):
            raise Stop
        return reply

    experiment = private(NOISY, sites=1)
    with pytest.raises(Stop):
        deploy(experiment, SiteGrid(real_sites(experiment), stop_after_joining), "stopped")
    grid = SiteGrid(real_sites(experiment))
    with pytest.raises(UserError, match="start_from"):
        deploy(changed(experiment, start_from="mistyped"), grid)
    assert grid.requests == [] and not Path("a-ledger.json").exists()
    assert deploy(experiment, grid)["status"] == "finished"


def test_a_private_run_goes_on_only_from_a_private_or_a_public_model():
    experiment = private(NOISY, sites=1)
    train(changed(experiment, privacy=None), "plain")
    train(experiment, "private")
    train(changed(experiment, privacy={"noise_from_seed": True}), "seeded")
    for folder in ("plain", "seeded"):
        with pytest.raises(UserError, match=r"privacy\.public_start"):
            train(changed(experiment, start_from=folder))
    train(changed(experiment, start_from="private"))
    train(changed(experiment, start_from="plain", privacy={"public_start": True}))
    train(private(None, sites=1), "measured")
    with pytest.raises(UserError, match="feature age"):
        train(changed(experiment, start_from="measured", privacy={"public_start": True}))


@pytest.mark.parametrize(("path", "cause"), [("state/x", "outside"), ("typo/x", "does not exist")])
def test_a_ledger_that_would_be_lost_is_refused(path, cause):
    with pytest.raises(UserError, match=cause):
        Ledger.of_site("a", Path("state"), Path(path), None)


@pytest.mark.slow
def test_a_site_with_no_flag_for_it_has_a_ledger_that_outlasts_its_state(processes):
    deployment = Deployment(processes, names=["a"])
    as_file(private(NOISY, sites=1))
    for process in (deployment.server(), deployment.client("a", "--data=site-0.csv")):
        process.finish()
    assert Path("user-state/fedpareto/ledgers/a.json").stat().st_mode & 0o077 == 0
    deployment.server(out="second")
    assert "--budget" in deployment.client("a", "--data=site-0.csv", state="other").finish(2)
