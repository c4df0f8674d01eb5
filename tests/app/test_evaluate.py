import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

import fedpareto
from fedpareto.commands.judging import evaluate
from fedpareto.core.errors import UserError
from fedpareto.objectives.bootstrap import estimates
from fedpareto.objectives.kinds import classifier_spec
from tests.problems import clinic, patients, train, write_rows

BINARY = classifier_spec("y", ["no", "yes"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    files = {n: write_rows(folder / f"{n}.csv", patients(150, at)) for at, n in enumerate("ab")}
    sick = {"kind": "binary", "threshold": "balanced"}
    experiment = clinic(
        files,
        objectives={"sick": sick, "grade": "multiclass", "days": "regression"},
        rounds=20,
        evaluate_every=20,
        model={"name": "tabular", "hidden": [8]},
        strategy={"optimizer": "adam", "lr": 0.03, "normalize": "convex", "heads": "own"},
        personal={"kind": "offsets"},
    )
    return train(experiment, folder / "run").path


def scored(run, rows, by=None, client=None):
    evaluate(run, Path(write_rows("new.csv", rows)), Path("out"), client, by and by.split())
    return json.loads(Path("out/evaluation.json").read_text())


def noisy_patients():
    header, *rows = patients(200, 7)
    for row in rows[::5]:
        row[3] = {"yes": "no", "no": "yes"}[row[3]]
    return [header, *rows]


def test_the_figures_are_scikit_learns_of_what_predict_gives(run):
    rows = noisy_patients()
    scored(run, rows, client="a")
    scores, guess = (
        json.loads(Path("out/scores.json").read_text()),
        fedpareto.load(run).predict("new.csv", "a"),
    )
    sick, grade, days = np.array(rows[1:])[:, 3:].T
    said, chance, days = guess["predicted_sick"], guess["probability_sick_yes"], days.astype(float)
    chances = np.column_stack([guess[f"probability_grade_{n}"] for n in (3, 6, 7)])
    expected = {
        "sick": {
            "auc": metrics.roc_auc_score(sick, chance),
            "sensitivity": metrics.recall_score(sick, said, pos_label="yes"),
            "specificity": metrics.recall_score(sick, said, pos_label="no"),
            "brier": metrics.brier_score_loss(sick == "yes", chance),
            "accuracy": metrics.accuracy_score(sick, said),
            "balanced_accuracy": metrics.balanced_accuracy_score(sick, said),
            "loss": metrics.log_loss(sick, chance),
        },
        "grade": {
            "accuracy": metrics.accuracy_score(grade, guess["predicted_grade"]),
            "balanced_accuracy": metrics.balanced_accuracy_score(grade, guess["predicted_grade"]),
            "loss": metrics.log_loss(grade, chances),
        },
        "days": {
            "r2": metrics.r2_score(days, guess["predicted_days"]),
            "rmse": metrics.root_mean_squared_error(days, guess["predicted_days"]),
            "mae": metrics.mean_absolute_error(days, guess["predicted_days"]),
        },
    }
    assert list(scores) == list(expected)
    for name, by_metric in expected.items():
        for metric, value in by_metric.items():
            assert scores[name][metric]["value"] == pytest.approx(value)
            assert scores[name][metric]["low"] < value <= scores[name][metric]["high"]
    first = Path("out/scores.json").read_bytes()
    scored(shutil.copytree(run / "clients/a", Path("state")), rows)
    assert Path("out/scores.json").read_bytes() == first


@pytest.mark.parametrize("count", [150, 1500])
def test_an_interval_is_the_plain_bootstraps(count):
    rng = np.random.default_rng(0)
    labels = (rng.random(count) < 0.3).astype(float)
    scores = labels + rng.normal(size=count)

    def auc(truth, score, axis):
        ranks, yes = scipy.stats.rankdata(score, axis=axis), truth.sum(axis)
        return ((ranks * truth).sum(axis) - yes * (yes + 1) / 2) / (yes * (count - yes))

    low, high = scipy.stats.bootstrap(
        (labels, scores), auc, paired=True, n_resamples=800, method="percentile", rng=rng
    ).confidence_interval
    found = estimates(BINARY, scores[:, None], labels, np.arange(count))["auc"]
    assert [found["low"], found["high"]] == pytest.approx([low, high], abs=0.12 * (high - low))
    # Four copies of each person's row tell no more than one.
    copies = (np.repeat(part, 4, 0) for part in (scores[:, None], labels, np.arange(count)))
    assert estimates(BINARY, *copies)["auc"] == pytest.approx(found)


def test_three_of_three_right_is_no_certainty():
    labels = np.array([1.0] * 3 + [0.0] * 50)
    found = estimates(BINARY, labels[:, None] - 0.5, labels, np.arange(53))
    wilson = scipy.stats.binomtest(3, 3).proportion_ci(method="wilson").low
    assert found["sensitivity"]["low"] == found["auc"]["low"] == pytest.approx(wilson)


@pytest.mark.drawn
def test_what_cannot_be_scored_is_left_out_and_said(run):
    header, *rows = (row[:5] for row in patients(50, 3))
    rows[0][3], rows[1][3], rows[2][3], rows[3][2] = "", "<maybe>", f" {rows[2][3].upper()}", "moon"
    found = scored(run, [header, *([*row[:4], "3"] for row in rows)])
    assert found["objectives"]["sick"]["curves"]["rows"] == 48 and "days" not in found["objectives"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    for words in ("days is not scored", "blank in 1 of 50", "too rare to name", "never saw"):
        assert words in page and "maybe" not in page
    found = scored(run, [header, *(row for row in rows if row[3] == "no")])
    assert "auc" not in found["objectives"]["sick"]["scores"]
    with pytest.raises(UserError, match=r"no label to score.*Did you mean 'sik'"):
        scored(run, [[*header[:3], "sik"], *(row[:4] for row in rows)])


def test_subgroups_and_the_features_that_matter(run):
    header, *rows = noisy_patients()
    table = [[*header, "n"], *([*row, str(at) if at else ""] for at, row in enumerate(rows[:101]))]
    days = scored(run, table, by="N")["objectives"]["days"]
    sizes = {name: (part["curves"]["rows"], part["few"]) for name, part in days["groups"].items()}
    # With all four quartiles, the whole would give the one blank row away.
    assert sizes == dict.fromkeys(["over 25 to 50", "over 50 to 75", "over 75"], (25, True))
    found = scored(run, [header, *rows], by="ward")["objectives"]
    assert [next(iter(found[name]["importance"])) for name in ("sick", "grade")] == ["age", "dose"]
    assert abs(found["sick"]["importance"]["ward"]) < 0.03 < found["sick"]["importance"]["age"]
    alone = scored(run, [header, *(row for row in rows if row[2] == "süd")])["objectives"]["sick"]
    part = found["sick"]["groups"]["süd"]
    assert part["scores"]["auc"] == pytest.approx(alone["scores"]["auc"]) and not part["few"]
    with pytest.raises(UserError, match="no column 'wart'"):
        scored(run, table, by="wart")


def test_it_replaces_only_an_evaluation_and_refuses_a_training_file(run, capsys):
    before = (run / "scores.json").read_bytes()
    Path("mine").mkdir()
    Path("mine/evaluation.json").write_text("{}")
    for out in (run, Path("mine"), Path("mine/evaluation.json")):
        with pytest.raises(UserError, match="Choose another --out"):
            evaluate(run, run.parent / "a.csv", out)
    assert (run / "scores.json").read_bytes() == before
    with pytest.raises(UserError, match=r"has trained on 113 of the 150 rows.*--force"):
        evaluate(run, run.parent / "a.csv", Path("out"))
    evaluate(run, run.parent / "a.csv", Path("out"), force=True)
    assert "flatter" in capsys.readouterr().err


def test_a_label_that_the_model_cannot_predict_in_this_file_is_named(run):
    header, *rows = patients(200, 7)
    assert not scored(run, [header, *rows])["warnings"]
    for row in rows:
        row[3] = {"yes": "no", "no": "yes"}[row[3]]
    [warning] = scored(run, [header, *rows])["warnings"]
    assert "no better than a constant for sick, as" in warning


def test_the_one_file_of_a_simulation_is_a_training_file_too():
    header, *rows = patients(60)
    file = write_rows("all.csv", [[*header, "site"], *([*row, "a"] for row in rows)])
    data = {"source": "table", "path": file, "split_by": "site", "features": ["age"]}
    run = train(fedpareto.Experiment(data=data, objectives={"sick": "binary"}, rounds=1), "run")
    with pytest.raises(UserError, match="has trained on"):
        evaluate(run.path, Path(file), Path("out"))
