"""The accuracy of private runs on real data, and what a user is told about them."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from fedpareto.checking.sites import check_site
from tests.privacy.jobs import CATEGORIES, MASKED, NOISY, private
from tests.problems import EXAMPLES, as_file, train


@pytest.mark.slow
def test_the_hospitals_as_drafted_predict_disease_at_epsilon_3(data_file, tmp_path):
    hospitals = runpy.run_path(EXAMPLES / "privacy/accuracy.py")["hospitals"]
    files = sorted(data_file("hospitals").glob("*.csv"))
    assert np.mean(list(hospitals(files, 3, 6, tmp_path))) >= 0.87


@pytest.mark.slow
def test_ten_objectives_on_mnist_keep_their_accuracy_at_epsilon_3(data_file, tmp_path):
    data_file("mnist")
    [accuracy] = runpy.run_path(EXAMPLES / "privacy/accuracy.py")["mnist"](3, 1, tmp_path)
    assert accuracy >= 0.85


@pytest.mark.slow
def test_in_the_study_an_attack_ruins_the_global_model_and_spares_the_personal_ones(data_file):
    data_file("fashion-mnist")
    study = runpy.run_path(EXAMPLES / "privacy/study.py")["study"]
    found = {kind: scores for _, kind, scores in study([1.0], 20, rounds=8)}
    (clean, _), _, _ = found["none"]
    (attacked, _), (personal, _), (alone, _) = found["replacement"]
    assert attacked < clean - 0.2 and personal > alone - 0.05


def test_check_and_the_report_state_the_guarantee_and_its_limits(cli):
    experiment = private(NOISY | MASKED, rounds=1)
    checked = " ".join(cli("check", as_file(experiment)).split())
    train(experiment, "run")
    page, told = Path("run/report.html").read_text(), Path("run/summary.json").read_text()
    for text in (checked, page):
        assert "differential privacy with ε = 3 and δ = 1e-05 for each row" in text
    assert "Not protected: who takes part" in checked and "This is a simulation" in page
    noise = float(re.findall(r"σ = ([\d.]+)", checked)[0])
    assert noise == pytest.approx(json.loads(told)["privacy"]["noise_multiplier"], rel=0.01)


def test_the_sample_is_drafted_and_checked_as_the_manual_says(cli):
    cli("init", "sample")
    cli("init", "table", "north.csv", "south.csv", "west.csv", "--label=diagnosis", "--private")
    checked = " ".join(cli("check", "experiment.toml", "--data=south.csv").split())
    assert "enough labels for: diagnosis" in checked and "ε = 3" in checked
    assert "thousands" not in checked and "far outside" not in checked


def test_a_site_is_told_that_none_of_its_labels_is_declared(capsys):
    experiment = private(NOISY, data={"categories": CATEGORIES | {"sick": ["well", "ill"]}})
    check_site(experiment, experiment.locate(experiment.data.files["a"]), "a")
    said = " ".join(" ".join(capsys.readouterr()).split())
    assert "values that data.categories does not list" in said
    assert "enough labels for: grade, days." in said
