"""Choosing settings on validation rows, and the studies from Python."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from fedpareto.core.settings.overrides import parse_value
from fedpareto.studies.sampling import propose
from fedpareto.studies.space import Range, dimension_of, tuning_choices
from fedpareto.studies.template import choices_of, text_of
from fedpareto.studies.validation import least_of
from tests.deployment import Deployment
from tests.problems import Point, bowls, half_square, train


def sides(*centres):
    return tuple(TensorDataset(torch.tensor([[centre]]).double()) for centre in centres)


def apart(**settings):
    """One step at the rate η ends at x = 8η. The validation rows want x = 2, the test rows 8."""
    return Experiment(
        model=Point([0.0]),
        data={"p": sides(8, 2, 8)},
        objectives={"fit": half_square, "far": lambda out, batch: half_square(out, batch) + 1},
        **{"rounds": 1, "local": {"steps": 1}, "strategy": {"rule": "linear"}} | settings,
    )


def search(out="search", experiment=None, **options):
    options = {"space": {"strategy.lr": (0.01, 1.0)}, "trials": 3, "quiet": True} | options
    return fedpareto.search(experiment or apart(), out, **options)


def test_tuning_goes_by_the_validation_rows_and_reports_the_test_rows():
    study = fedpareto.compare(
        apart(),
        "study",
        vary={"local.steps": [1, 2]},
        tune={"strategy.lr": [0.125, 0.25, 1.0, 1e30]},
        quiet=True,
    )
    assert [cell["tuned"] for cell in study.cells] == [
        {"strategy.lr": ["0.25"]},
        {"strategy.lr": ["0.125"]},
    ]
    table = study.to_pandas().set_index(["local.steps", "objective", "split"])
    assert table.loc[(1, "fit", "test"), "pooled"] == (8 - 2) ** 2 / 2
    with pytest.raises(UserError, match=r"--tune strategy\.lr"):
        fedpareto.compare(apart(), "study")
    assert "Chosen on validation rows" in Path("study/report.html").read_text("utf-8")


def test_no_loss_near_zero_makes_up_for_one_that_is_far_too_high():
    tried = {
        "wild": {"a": 1e-9, "b": 900},
        "fair": {"a": 0.5, "b": 200},
        "slow": {"a": 1, "b": 300},
    }
    assert least_of(tried) == "fair"


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["gp", "nsga2"])
def test_a_search_goes_on_as_an_unbroken_one_and_marks_what_is_dominated(sampler):
    search(trials=3, sampler=sampler)
    stamp = Path("search/trial-1/metrics.jsonl").stat().st_mtime_ns
    trials = search(trials=6).trials
    assert Path("search/trial-1/metrics.jsonl").stat().st_mtime_ns == stamp
    unbroken = search("whole", trials=6, sampler=sampler).trials
    assert [own["settings"] for own in trials] == [own["settings"] for own in unbroken]
    due = [(8 * trial["settings"]["strategy.lr"] - 2) ** 2 / 2 for trial in trials]
    assert [trial["losses"]["fit"] for trial in trials] == pytest.approx(due)
    assert [trial["dominated"] for trial in trials] == [loss > min(due) for loss in due]


def test_nsga2_breeds_from_the_trials_before_it():
    space, done = {"x": Range(0.0, 1.0, False), "y": Range(0.0, 1.0, False)}, []
    for _ in range(64):
        trial = json.loads(json.dumps(propose(space, done, sampler="nsga2", seed=0)))
        total = 1 + sum(trial["settings"].values())
        done.append(trial | {"losses": {"a": total, "b": 2 * total}})
    first, last = (sum(own["losses"]["a"] for own in part) for part in (done[:8], done[-8:]))
    assert last < 0.9 * first


def test_a_trial_that_diverges_or_cannot_be_is_noted_and_the_search_goes_on():
    space = {"strategy.sketch": [0, 64], "strategy.aggregator": ["mean", "median"]}
    space |= {"strategy.lr": [0.1, 1e30]}
    study = search(experiment=apart(rounds=2), space=space, trials=10, sampler="nsga2")
    assert {trial["status"] for trial in study.trials} == {"finished", "diverged", "refused"}
    assert all(trial["dominated"] for trial in study.trials if not trial["losses"])
    assert len(study.to_pandas()) == 10


def test_a_search_does_not_go_on_with_other_settings():
    search(trials=1)
    with pytest.raises(UserError, match="another --space"):
        search(space={"strategy.lr": (0.01, 2.0)})
    with pytest.raises(UserError, match="other settings"):
        search(set={"local.steps": 2})
    with pytest.raises(UserError, match="other rounds"):
        search(set={"rounds": 2})
    with pytest.raises(UserError, match="another model, data, loss or rule"):
        search(experiment=changed(apart(), model=Point([1.0])))


def test_a_search_takes_numpys_numbers_and_preferences_from_zero_and_runs_nothing_twice():
    space = {
        f"strategy.preference.{name}": (np.float32(0), np.float32(1)) for name in ("fit", "far")
    }
    assert search(space=space, trials=1).trials[0]["status"] == "finished"
    trials = search("few", space={"local.steps": (np.int64(1), np.int64(2))}, trials=4).trials
    assert len(trials) == 4 and len(list(Path("few").glob("trial-*"))) <= 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"set": {"privacy": {"epsilon": 1, "rows": 9}}}, "privacy.epsilon"),
        ({"space": {"seed": [1, 2]}}, "seed"),
        ({"space": ["local.lrr=0.1:1"]}, "local.lrr"),
        ({"space": ["local.lr=1:0.1"]}, "LOW below HIGH"),
        ({"space": ["local.lr=-1:1"]}, "local.lr"),
        ({"space": {}}, "--space"),
        ({"sampler": "nsga"}, "nsga2"),
    ],
)
def test_a_search_that_cannot_be_is_refused_before_any_run(options, named):
    with pytest.raises(UserError, match=named):
        search(**options)
    assert not Path("search").exists()


def test_tuning_is_refused_with_epsilon():
    with pytest.raises(UserError, match=r"privacy\.epsilon"):
        fedpareto.compare(Experiment(privacy={"epsilon": 1, "rows": 9}), tune="local.lr")


def test_a_range_is_whole_only_for_a_key_that_is():
    experiment = Experiment()
    assert dimension_of("local.lr", "1:10", experiment) == Range(1.0, 10.0, is_whole=False)
    assert dimension_of("local.steps", "1:10", experiment) == Range(1, 10, is_whole=True)
    assert dimension_of("strategy.rule", "mine:rule", experiment) == {"mine:rule": "mine:rule"}
    tried = list(tuning_choices("strategy.lr", None, experiment).values())
    assert tried == pytest.approx([0.1 * 2.0**power for power in range(-4, 5)])


NUMBERS = st.integers(-(10**9), 10**9) | st.floats(allow_nan=False) | st.booleans()


@given(
    st.recursive(NUMBERS, lambda own: st.lists(own) | st.dictionaries(st.sampled_from("ab"), own))
)
def test_a_value_from_python_is_named_as_on_the_command_line(value):
    assert parse_value(text_of(value)) == value
    assert choices_of("key", text_of(value)) == choices_of("key", [value])


def test_a_run_goes_into_pandas_and_shows_itself_with_names_as_text():
    run = train(bowls({"p": ("<b>", [[2]]), "q": ("c", [[4]])}, baselines=["single"]))
    table = run.to_pandas()
    assert set(table["model"]) == {"global", "single"} and len(table) == 4
    assert "&lt;b&gt;" in run._repr_html_() and "<b>" not in run._repr_html_()


@pytest.mark.slow
def test_real_sites_serve_a_search_within_their_agreement(processes):
    deployment = Deployment(
        processes, ("a", "b"), data={"validation_fraction": 0.2}, rounds=2, may_vary=["local.lr"]
    )
    for name in deployment.names:
        deployment.client(name, "--agreed=experiment.toml", "--stay")
    command = ["search", "experiment.toml", "--listen", deployment.address, "--insecure"]
    processes.start(*command, "--out=s", "--trials=2", "--space=local.lr=0.01:1").finish()
    trials = json.loads(Path("s/search.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    beyond = ["--out=t", "--trials=1", "--space=local.steps=3,4", "--set=give_up_after=1"]
    assert "may_vary" in processes.start(*command, *beyond).finish(1)
    assert not Path("t/trial-1/model.safetensors").exists()
