"""The accuracy of private runs on real data, and what a user is told about them."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.privacy.jobs import MASKED, NOISY, private
from tests.problems import EXAMPLES, as_file, train


@pytest.mark.slow
def test_the_hospitals_as_drafted_predict_disease_at_epsilon_3(data_file, tmp_path):
    hospitals = runpy.run_path(EXAMPLES / "privacy/accuracy.py")["hospitals"]
    files = sorted(data_file("hospitals").glob("*.csv"))
    assert np.mean(list(hospitals(files, 3, 6, tmp_path))) >= 0.845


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
    assert "Not protected: who takes part" in checked and "is not private" in page
    noise = float(re.findall(r"σ = ([\d.]+)", checked)[0])
    assert noise == pytest.approx(json.loads(told)["privacy"]["noise_multiplier"], rel=0.01)
