import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from fedpareto import Experiment
from fedpareto.strategies.maths.preferences import spread_preferences
from tests.deployment import dying_before_rename
from tests.problems import as_file, figure, summary_of, train
from tests.processes import wait_until


@pytest.mark.slow
def test_compare_tabulates_a_grid_and_goes_on_where_it_stopped(processes, cli):
    Path("e.toml").write_text("rounds = 2\n[data]\nclients = 3\n[strategy]\nname = 'ditto'")
    command = ["compare", "e.toml", "--out=c", "--vary=model.hidden=[4],[4,4]", "--seeds=2"]
    first = processes.start(*command)
    wait_until(lambda: "run 1/4" in first.output)
    first.signal(signal.SIGTERM)
    first.finish()
    done = Path("c").glob("runs/4-*/seed-0/metrics.jsonl")
    kept = {file: file.stat().st_mtime_ns for file in done if "4-4" not in str(file)}
    output = cli(*command)
    assert kept and all(file.stat().st_mtime_ns == stamp for file, stamp in kept.items())

    with Path("c/comparison.csv").open() as file:
        wanted = ["[4,4]", "personal", "left", "test", "accuracy"]
        [row] = [row for row in csv.DictReader(file) if list(row.values())[:5] == wanted]
    runs = [
        train(Experiment("e.toml", seed=seed, model={"hidden": [4, 4]})).summary for seed in (0, 1)
    ]
    for name in ("mean", "std", "worst"):
        expected = np.mean([figure(summary, "left", model="personal", of=name) for summary in runs])
        assert float(row[name]) == pytest.approx(expected)
    assert f"{float(row['mean']):.3f} (" in output and Path("c/report.html").exists()
    assert "with other settings" in cli(*command, "--set=start_from=c", status=2)
    assert "with other settings" in cli(*command, "--set=local.lr=0.5", status=2)


def test_a_study_killed_while_it_made_its_folder_can_start_again(processes):
    prelude = dying_before_rename("comparison.json", 1)
    command = ["compare", as_file(Experiment()), "--out=c", "--vary=rounds=1,2"]
    for _ in range(2):  # a refusal would end the second before it writes
        processes.start(*command, prelude=prelude).finish(-signal.SIGKILL)


@pytest.mark.slow
def test_a_diverged_run_is_counted_and_the_others_go_on(cli):
    Path("e.toml").write_text("rounds = 3\n[data]\nclients = 2")
    assert "0 (1 diverged)" in cli("compare", "e.toml", "--out=c", "--vary=local.lr=0.1,1e30")
    assert "local.lrr" in cli("compare", "e.toml", "--out=d", "--vary=local.lrr=1,2", status=2)


@pytest.mark.slow
def test_a_front_keeps_each_model_and_a_point_can_be_steered_on(cli):
    file = as_file(Experiment(rounds=150, data={"source": "fonseca-fleming"}))
    cli("front", file, "--out=f", "--points=3")
    front = json.loads(Path("f/front.json").read_text())
    middle = front["points"][1]
    assert middle["losses"] == pytest.approx({"f1": 0.6321, "f2": 0.6321}, abs=1e-3)
    assert front["reference"] == {"f1": 1, "f2": 1} and not middle["dominated"]
    steer = ["--set=start_from=f/point-2", "--set=strategy.preference.f1=1.5"]
    cli("run", "f/point-2/experiment.toml", "--out=on", *steer)
    f1, f2 = (figure(summary_of("on"), name, "loss", split="train") for name in ("f1", "f2"))
    assert 3 * f1 == pytest.approx(f2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["chebyshev", "wc-mgda", "linear"])
def test_a_sweep_traces_the_fonseca_fleming_front(cli, rule):
    Path("e.toml").write_text(f"[data]\nsource = 'fonseca-fleming'\n[strategy]\nrule = '{rule}'")
    points = "--points=4" if rule == "linear" else "--points=11"
    cli("front", "e.toml", "--out=f", points, "--set=evaluate_every=1000")
    front = json.loads(Path("f/front.json").read_text())
    found = np.array([list(point["losses"].values()) for point in front["points"]])
    along = np.linspace(-1, 1, 4001)[:, None]
    true = 1 - np.exp(-((along - [1, -1]) ** 2))
    assert np.linalg.norm(found[:, None] - true, axis=2).min(1).max() < 0.01
    if rule == "linear":
        assert found.min(1).max() < 0.01 and set(found.argmin(1)) == {0, 1}
    else:
        assert front["hypervolume"] >= 0.29


@pytest.mark.parametrize(("objectives", "count"), [(2, 11), (3, 4), (3, 20), (40, 5)])
def test_preferences_are_distinct_points_inside_the_simplex(objectives, count):
    found = spread_preferences(objectives, count)
    assert len(np.unique(found, axis=0)) == count and found.min() > 0
    assert found.sum(1) == pytest.approx(1, abs=1e-4)
