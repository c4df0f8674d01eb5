import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from fedpareto.loading import predict_file
from tests.deployment import Deployment
from tests.problems import EXAMPLES, as_file, clinic, figure, flat, patients, train, write_rows


def read(path="out.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_predictions_come_in_the_users_labels_and_units(cli):
    files = {"a": patients(200), "b": patients(200, 1)}
    train(
        clinic(files, rounds=80, local={"lr": 0.03}, strategy={"normalize": True, "heads": "own"}),
        "run",
    )
    new = patients(30, 2)
    cli("predict", "run", write_rows("new.csv", [["New patients"], *new], ";"), "--out=out.csv")
    rows = read()
    assert [list(row.values())[:6] for row in rows] == new[1:]
    for label in ("sick", "grade"):
        assert np.mean([row[f"predicted_{label}"] == row[label] for row in rows]) > 0.85
    assert np.mean([abs(float(row["predicted_days"]) - float(row["days"])) for row in rows]) < 3
    assert sum(float(rows[0][f"probability_grade_{n}"]) for n in (3, 6, 7)) == pytest.approx(1)
    assert "is the input file" in cli("predict", "run", "new.csv", "--out=new.csv", status=2)


def test_predict_writes_the_clean_files_result_and_replaces_only_predictions():
    train(clinic({"a": patients()}), "run")

    def predict(file, out):
        predict_file(Path("run"), Path(file), Path(out), None, use_global=False)
        return Path(out).read_bytes()

    rows = [row[:3] for row in patients()]
    commas = write_rows("commas.csv", [[c.replace(".", ",") for c in row] for row in rows], ";")
    assert predict(write_rows("clean.csv", rows), "out.csv") == predict(commas, "out.csv")
    table = Path("site-0.csv").read_bytes()
    write_rows("scores.csv", [["age", "predicted_mortality"], ["50", "0.1"]])
    refusals = {"site-0.csv": "it stays", "scores.csv": "it stays", "out.xlsx": "written as CSV"}
    for out, words in refusals.items():
        with pytest.raises(UserError, match=words):
            predict(commas, out)
    assert Path("site-0.csv").read_bytes() == table and not Path("out.xlsx").exists()


def test_a_gap_counts_as_the_mean_and_an_unseen_category_warns(caplog):
    run = train(clinic({"a": patients()}, {"test_fraction": 0.0}))
    mean = np.mean([float(row[0]) for row in patients()[1:]])
    new = [["ward", "dose", "age"], ["", "1", "?"], ["moon", "1", str(mean)]]
    first, second = run.predict(write_rows("new.csv", new))["predicted_days"]
    assert first == pytest.approx(second) and "line 3, column 'ward'" in caplog.text


@pytest.mark.drawn
def test_hostile_names_and_labels_stay_text(cli):
    rows = [
        [*row[:3], {"yes": "=1+1", "no": "<b>"}.get(row[3], row[3]), *row[4:]] for row in patients()
    ]
    train(clinic({"../x": rows, "<script>": rows}, personal={}), "deep/run")
    assert sorted(path.name for path in Path("deep/run/clients").iterdir()) == [
        "%2E.%2Fx",
        "%3Cscript%3E",
    ]
    write_rows(
        "new.csv",
        [["age", "dose", "ward", "@note"], ["-5", "1", "north", "=A1"], ["99", "1", "süd", "-x"]],
    )
    assert "personal model of ../x" in cli(
        "predict", "deep/run", "new.csv", "--out=out.csv", "--client=../x"
    )
    assert [(row["age"], row["'@note"]) for row in read()] == [("-5", "'=A1"), ("99", "'-x")]
    assert {row["predicted_sick"] for row in read()} <= {"'=1+1", "<b>"}
    page = Path("deep/run/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page


def test_python_predicts_from_a_data_frame_or_a_tensor():
    run = train(clinic({"a": patients()}))
    from_frame = run.predict(pd.read_csv("site-0.csv"))["predicted_days"]
    assert from_frame == pytest.approx(run.predict("site-0.csv")["predicted_days"])
    digits = train(rounds=1)
    assert len(digits.predict(torch.zeros(3, 1, 10, 13))["predicted_left"]) == 3
    with pytest.raises(UserError, match="not a TensorDataset"):
        digits.predict(torch.utils.data.TensorDataset(torch.zeros(3, 1, 10, 13)))
    with pytest.raises(UserError, match="no personal models"):
        digits.personal_model("client-0")


@pytest.fixture
def hospitals(data_file):
    files = {file.stem: file for file in sorted(data_file("hospitals").glob("*.csv"))}
    base = Experiment(EXAMPLES / "hospitals.toml")
    return changed(base, data={"source": "table", "files": files})


@pytest.mark.slow
def test_the_hospitals_predict_disease_over_five_seeds(hospitals):
    # The mean is over all four. By default one tells no accuracy, as it has few healthy patients.
    job = changed(hospitals, evaluate_every=100, data={"min_count": 1})
    summaries = [train(changed(job, seed=seed)).summary for seed in range(5)]
    assert list(summaries[0]["global"]) == ["disease", "thal", "ca"]
    assert np.mean([figure(summary, "disease") for summary in summaries]) >= 0.78


SPY = """
import sys
def spy(event, what):
    if event == "open" and str(what[0]).endswith(".csv"):
        print("opened", what[0])
sys.addaudithook(spy)
"""


@pytest.mark.slow
def test_four_hospital_processes_open_only_their_own_files_and_match_memory(
    hospitals, processes, cli
):
    deployment, experiment = Deployment(processes), changed(hospitals, rounds=10)
    as_file(experiment)
    server, files = deployment.server(prelude=SPY), experiment.data.files
    clients = {name: deployment.client(name, "--data", files[name], prelude=SPY) for name in files}
    for name, client in clients.items():
        assert {line for line in client.finish().splitlines() if "opened" in line} == {
            f"opened {files[name]}"
        }
    assert "opened" not in server.finish()
    simulated = train(experiment)
    torch.testing.assert_close(
        flat(fedpareto.load("run").model), flat(simulated.model), rtol=0, atol=1e-5
    )

    for folder, more, client in (
        ("run", [], None),
        ("state/va", ["--global"], None),
        ("state/va", [], "va"),
    ):
        cli("predict", folder, files["hungarian"], "--out=out.csv", *more)
        expected = simulated.predict(files["hungarian"], client)["predicted_ca"]
        assert [float(row["predicted_ca"]) for row in read()] == pytest.approx(expected, abs=1e-4)
    assert "own state folder" in cli(
        "predict", "run", files["va"], "--out=o.csv", "--client=va", status=2
    )
