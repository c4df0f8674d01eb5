"""`front --one-run`, `pick`, and the page's control."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from fedpareto.studies.picking import pick
from tests.browser import browser_at
from tests.deployment import Deployment
from tests.privacy.jobs import NOISY, private
from tests.problems import (
    EXAMPLES,
    bowls,
    clinic,
    figure,
    patients,
    position,
    summary_of,
    train,
    write_rows,
)

TWO = {"p": ("a", [[2, 0]]), "q": ("b", [[0, 4]])}
LINEAR = {"rounds": 60, "local": {"steps": 1, "lr": 0.5}, "strategy": {"rule": "linear"}}


def one_run(experiment, out="front", points=3, **options):
    return fedpareto.front(experiment, out, points=points, one_run=True, quiet=True, **options)


def losses_at(x):
    return {name: np.square(np.subtract(x, row)).sum() / 2 for name, [row] in TWO.values()}


def test_a_picked_model_has_the_fronts_losses_and_any_preference_can_be_picked():
    front = one_run(bowls(TWO, **LINEAR))
    assert summary_of("front/run")["rounds"] == 120
    for point in front.points:
        assert losses_at(position(front.pick(point["preference"]).model)) == pytest.approx(
            point["losses"]
        )
    run = front.pick({"b": 1, "a": 3}, "picked")
    assert position(run.model) == pytest.approx([1.5, 1], abs=0.05)
    scored = {name: figure(run.summary, name, "loss", split="train") for name in "ab"}
    assert scored == pytest.approx(losses_at(position(run.model)))
    assert not run.summary["warnings"]
    assert "preference.a" in front.to_pandas() and Path("picked/report.html").exists()


@pytest.mark.slow
def test_a_picked_table_model_predicts_resumes_and_can_be_started_from():
    experiment = clinic({"a": patients(), "b": patients(60, 1)}, personal={"kind": "offsets"})
    front = one_run(changed(experiment, baselines=["single"]), points=4)
    shown = front.pick(front.points[1]["preference"])
    assert shown.summary["personal"] and shown.summary["delta_m"] is not None
    pick(Path("front"), "sick=1, grade=.5,days=2", Path("picked"))
    run = fedpareto.load("picked")
    assert "predicted_sick" in run.predict("site-0.csv", "a")
    assert train(changed(run.experiment, rounds=5), "picked", resume=True).summary["rounds"] == 5
    assert train(changed(experiment, start_from="front/point-2")).summary["status"] == "finished"


def test_a_pick_is_not_scored_on_other_rows_and_the_report_names_no_more_of_its_path():
    front = one_run(clinic({"a": patients(), "b": patients(60, 1)}, baselines=["constant"]))
    assert str(Path.cwd()) not in Path("front/report.html").read_text("utf-8")
    write_rows("site-0.csv", patients(40, 2))
    assert front.pick(front.points[0]["preference"]).summary["global"] == front.points[0]["figures"]
    assert front.pick({"sick": 1, "grade": 2, "days": 9}).summary["global"] == {}


def test_an_own_rule_gets_each_rounds_preference():
    def mine(gram, losses, state, preference):
        return preference, state

    own = one_run(bowls(TWO, **LINEAR | {"strategy": {"rule": mine}}), None)
    built_in = one_run(bowls(TWO, **LINEAR), None)
    assert own.points[0]["losses"] == pytest.approx(built_in.points[0]["losses"])
    with pytest.raises(UserError, match="`preference`"):
        one_run(bowls(TWO, strategy={"rule": lambda gram, losses, state: ([1, 1], state)}))


def test_a_wrong_pick_is_named_and_overwrites_nothing():
    one_run(bowls(TWO))
    for preference, named in [
        ("a=1", "a, b"),
        ("a=1,c=2", "'c'"),
        ("a=1,a=2,b=1", "one number"),
        ("a=0,b=0", "above 0"),
        ("a=-1,b=2", "0 or more"),
        ("a=nan,b=2", "0 or more"),
        ("a=x,b=2", "'x'"),
        ("1,2", "NAME=WEIGHT"),
    ]:
        with pytest.raises(UserError, match=named):
            pick(Path("front"), preference, Path("picked"))
    with pytest.raises(UserError, match="already exists"):
        pick(Path("front"), "a=1,b=1", Path("front/point-1"))
    with pytest.raises(UserError, match="with --one-run"):
        fedpareto.front(bowls(TWO), "front", points=3, quiet=True)
    assert not Path("picked").exists()


def test_a_front_of_separate_runs_gives_only_its_own_points():
    front = fedpareto.front(bowls(TWO, **LINEAR | {"rounds": 9}), points=2, quiet=True)
    assert position(front.pick({"a": 19, "b": 1}).model) == pytest.approx([1.9, 0.2], abs=0.01)
    with pytest.raises(UserError, match="--one-run"):
        front.pick({"a": 1, "b": 1})


@pytest.mark.slow
def test_a_private_front_has_noisy_test_losses_and_spends_epsilon_once():
    experiment = private(NOISY | {"epsilon": 200.0, "noise_from_seed": True})
    with pytest.raises(UserError, match="--one-run"):
        fedpareto.front(experiment, quiet=True)
    front = one_run(experiment)
    summary = front.pick(front.points[0]["preference"]).summary
    assert summary["rule"] == "linear" and summary["privacy"]["epsilon"] == 200
    assert front.points[0]["losses"]["sick"] == figure(summary, "sick", "loss", of="pooled")
    unscored = front.pick({"sick": 1, "grade": 2, "days": 9}, "picked")
    summary = train(unscored.experiment, "picked", resume=True).summary
    assert summary["global"] == {} and summary["doubts"]["sick"] == "unproven"


def test_a_front_neither_adopts_nor_deletes_what_was_done_in_a_points_folder():
    experiment = bowls(TWO, **LINEAR | {"rounds": 2})
    before = one_run(experiment).points
    more = changed(experiment, rounds=9, strategy={"preference": before[0]["preference"]})
    train(more, "front/point-1", resume=True)
    assert one_run(experiment).points == before
    with pytest.raises(UserError, match="rounds = 2"):
        one_run(changed(experiment, rounds=5))
    assert summary_of("front/point-1")["rounds"] == 9


@pytest.mark.slow
def test_the_control_moves_in_a_browser_and_its_command_picks_what_it_shows(cli):
    names = ['<img src=x onerror="document.title=1">, a', "b='$x'"]
    clients = {"p": (names[0], [[2, 0]]), "q": (names[1], [[0, 4]])}
    front = one_run(bowls(clients, **LINEAR), points=5)
    shown = "[...document.querySelectorAll('.stop')].filter(stop => stop.checkVisibility())"

    def losses(tab):
        return tab.value_of(
            f"{shown}.flatMap(s => [...s.querySelectorAll('b')]).map(b => b.innerText)"
        )

    def due(place):
        return [f"{loss:.3f}" for loss in front.points[place]["losses"].values()]

    with browser_at("front/report.html") as tab:
        assert losses(tab) == due(2)
        tab.click(".plane circle:last-of-type")
        assert losses(tab) == due(4)
        tab.click("#trade-off")
        tab.press("Home")
        assert losses(tab) == due(0)
        tab.press("ArrowRight")
        assert losses(tab) == due(1) and "fedpareto" in tab.value_of("document.title")
        command = shlex.split(tab.value_of(f"{shown}[0].querySelector('code').innerText"))
    cli(*command[1:])
    picked = summary_of(command[-1])
    assert [f"{figure(picked, name, 'loss', split='train'):.3f}" for name in names] == due(1)


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["fonseca-fleming", "fairness"])
def test_one_run_reaches_the_hypervolume_of_eleven(problem, data_file, monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)  # the points' own
    experiment = Experiment(data={"source": "fonseca-fleming"}, evaluate_every=1000)
    if problem == "fairness":
        data_file("heart-disease")
        experiment = Experiment(EXAMPLES / "fairness/experiment.toml", evaluate_every=1000)
    eleven = fedpareto.front(experiment, quiet=True)
    corner = json.loads((eleven.path / "front.json").read_text())["reference"]
    assert one_run(experiment, points=11, reference=corner).hypervolume > 0.97 * eleven.hypervolume


@pytest.mark.slow
def test_real_sites_serve_a_front_if_its_rounds_may_vary(processes):
    deployment = Deployment(processes, tls=True, may_vary=["rounds"], privacy={"secure_sum": True})
    sites = [deployment.client(name, "--agreed=experiment.toml") for name in deployment.names]
    where = ["--listen", deployment.address, "--credentials=keys/server"]
    server = processes.start("front", "experiment.toml", "--out=f", "--one-run", *where)
    for process in (server, *sites):
        process.finish()
    simulated = one_run(deployment.experiment, points=11)
    for at, point in enumerate(simulated.points, 1):
        found = figure(summary_of(f"f/point-{at:02}"), "left", "loss", split="train")
        assert found == pytest.approx(point["losses"]["left"], abs=1e-4)
    assert '"kind": "masked"' in Path("state/a/audit.jsonl").read_text()


@pytest.mark.slow
def test_without_an_ideal_no_points_coincide_and_the_trade_off_is_no_warning(caplog):
    """Objective b cannot fall below 4, so from an ideal of 0 most preferences meet at its end."""
    rows = {"p": ("a", [[0, 0]]), "q": ("b", [[1, 2], [1, -2]])}
    experiment = bowls(rows, rounds=30, strategy={"name": "fmgda", "rule": "chebyshev"})
    front = fedpareto.front(experiment, "front", points=5, quiet=True)
    losses = [point["losses"]["a"] for point in front.points]
    assert min(np.diff(sorted(losses))) > 0.01
    assert not any(fedpareto.load(point["run"]).summary["warnings"] for point in front.points)
    again = fedpareto.front(experiment, "front", points=5, quiet=True)
    assert again.points == front.points
