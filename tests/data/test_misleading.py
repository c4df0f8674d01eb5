"""Files that would flatter a model or reverse its results, in a draft, a check and a prediction."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fedpareto
from fedpareto.commands.judging import evaluate
from fedpareto.commands.preparing import check, describe, init
from fedpareto.commands.training import predict
from fedpareto.core.errors import UserError
from fedpareto.report import write_report
from tests.problems import train
from tests.wards import FEATURES, loaded, saved, trial, ward, wards

rng = np.random.default_rng(0)
TABLE = ward(400, 0)
SICK = TABLE.sick == "yes"
GIVEAWAYS = {
    "a category": np.where(SICK, "deceased", rng.choice(["home", "rehab"], 400)),
    "a code": np.where(SICK, 11, rng.integers(1, 5, 400)),
    "a number only for some": np.where(SICK, rng.uniform(1, 90, 400).round(1), np.nan),
    "a word only for some": np.where(SICK, rng.choice(["stroke", "sepsis"], 400), ""),
    "a number beyond a cut": (rng.uniform(size=400) + SICK).round(3),
    "a label in another unit": (TABLE.days * 24).round(1),
}


def drafted(files, **options):
    Path("experiment.toml").unlink(missing_ok=True)
    init("table", list(map(Path, files)), **{"label": ["sick", "days"]} | options)
    return tomllib.loads(Path("experiment.toml").read_text())


@pytest.mark.parametrize("kind", GIVEAWAYS)
def test_a_giveaway_is_left_out_of_a_draft_or_fails_the_sites_check(kind):
    saved(TABLE.assign(after=GIVEAWAYS[kind]).sort_values("sick"), "a.csv")
    assert drafted(["a.csv"])["data"]["features"] == FEATURES
    assert "away: after." in Path("experiment.toml").read_text()
    describe(Path("a.csv"), Path("a.json"))
    assert "after" in drafted(["a.json"])["data"]["features"]
    with pytest.raises(UserError, match="column after gives"):
        check(Path("experiment.toml"), Path("a.csv"))
    check(Path("experiment.toml"), Path("a.csv"), set_=['data.known_in_advance=["after"]'])


def test_a_feature_that_is_merely_strong_stays():
    strong = (rng.normal(size=400) + 3 * SICK).round(2)
    codes = rng.integers(150, size=400).astype(str)
    saved(
        TABLE.assign(
            marker=strong, rough=(TABLE.days + rng.normal(0, 0.5, 400)).round(2), bed=codes
        ),
        "a.csv",
    )
    assert drafted(["a.csv"])["data"]["features"] == [*FEATURES, "marker", "rough", "bed"]


def with_classes(no, yes):
    return TABLE.assign(sick=np.where(SICK, yes, no))


def test_a_draft_states_the_positive_class_or_asks():
    def positive(files, **options):
        return drafted(files, **options)["objectives"]["sick"]["positive"]

    assert positive([saved(with_classes("control", "case"), "a.csv")]) == "case"
    assert SICK.mean() < 0.5 and positive([saved(with_classes("B", "A"), "a.csv")]) == "A"
    describe(Path("a.csv"), Path("a.json"))
    with pytest.raises(UserError, match="--positive sick=CLASS"):
        drafted(["a.json"])
    assert positive(["a.json"], positive=["Sick=b"]) == "B"
    with pytest.raises(UserError, match="one of sick=A, sick=B"):
        drafted(["a.json"], positive=["sick=C"])


@pytest.mark.parametrize(
    ("stated", "declared", "second"),
    [
        (None, None, "case"),
        ("Control", None, "control"),
        (None, ["case", "control"], "control"),
        ("case", ["case", "control"], "case"),
    ],
)
def test_what_the_experiment_declares_wins_over_the_names(stated, declared, second):
    objectives = {"sick": {"kind": "binary"} | ({"positive": stated} if stated else {})}
    data = {"categories": {"sick": declared}} if declared else {}
    run = train(
        trial({"a": with_classes("control", "case")}, data, objectives=objectives, rounds=1)
    )
    assert run._task.specs["sick"].classes[1] == second


def test_a_run_says_which_class_it_took_if_nothing_tells():
    summary = train(trial({"a": with_classes("A", "B")}, rounds=1)).summary
    assert any("those of 'B'" in text for text in summary["warnings"])


@pytest.fixture(params=["tabular", "additive", "mlp"])
def run(request):
    return train(trial({"a": TABLE}, model={"name": request.param}, local={}, rounds=1), "run")


def test_another_unit_is_refused_and_other_patients_are_not(run):
    new = ward(3000, 1)
    for column, factor in [("glucose", 1 / 18), ("glucose", 18), ("age", 12), ("glucose", 2.2)]:
        other = new[:50].assign(**{column: new[column] * factor})
        with pytest.raises(
            UserError, match=f"column '{column}' seems to be in another unit.*--force"
        ):
            run.predict(other)
    assert len(run.predict(other, force=True)["predicted_sick"]) == 50
    for mix in (
        new[new.age > 86],
        new[new.age < 34],
        new[new.glucose > 160],
        new[new.glucose < (75 if run.experiment.model.name == "mlp" else 60)],  # without quantiles
    ):
        run.predict(mix)
    hours = Path(saved(new.assign(days=new.days * 24), "hours.csv"))
    with pytest.raises(UserError, match="column 'days' seems"):
        evaluate(run.path, hours, Path("out"))


def test_a_row_without_features_gets_no_prediction(run):
    new = ward(3, 1)
    new.loc[1, FEATURES] = None
    said = run.predict(new)
    assert said["predicted_sick"][1] is None and np.isnan(said["predicted_days"]).tolist() == [
        False,
        True,
        False,
    ]
    predict(run.path, Path(saved(new, "new.csv")), Path("out.csv"))
    assert Path("out.csv").read_text().splitlines()[2].endswith(",,,,")


def test_check_names_a_column_of_zeros_and_the_line_that_settles_it(capsys):
    sites = wards()
    sites["b"]["glucose"] = 0
    sites["b"].loc[:9, "days"] = 0
    drafted(
        [saved(table, f"{name}.csv") for name, table in sites.items()],
        private=False,
        missing=["-9"],
    )
    capsys.readouterr()
    check(Path("experiment.toml"))
    said = " ".join(capsys.readouterr().err.split())
    line = 'missing = {"*" = ["-9"], glucose = [0]}'
    assert "b: column glucose is 0 in every row" in said and line in said
    text = Path("experiment.toml").read_text().replace('missing = ["-9"]', line)
    Path("experiment.toml").write_text(text)
    run = train(fedpareto.Experiment("experiment.toml", rounds=1))
    assert run._task.features[1].fill > 100 and not loaded(run, "b").train.gaps
    with pytest.raises(UserError, match=r"data\.missing names 'glucos'"):
        fedpareto.Experiment("experiment.toml", data={"missing": {"glucos": [0]}})


def test_a_sites_folder_predicts_by_itself_and_every_report_ends_with_its_methods():
    judged = {"baselines": ["constant", "alone"], "personal": {"kind": "offsets"}}
    run = train(trial(wards(names=["north", "south"]), {"folds": 3}, **judged), "run")
    new = ward(200, 9)
    expected = run.predict(new, "north")
    evaluate(run.path, Path(saved(new, "new.csv")), Path("scored"))
    pages = [Path(folder, "report.html").read_text() for folder in ("run", "scored")]
    shutil.copytree("run/clients/north", "own")
    shutil.rmtree("run")
    assert all(
        (own == expected[name]).all() for name, own in fedpareto.load("own").predict(new).items()
    )
    assert "gains" not in "".join(file.read_text() for file in Path("own").glob("*.json"))
    pages.append(write_report(Path("own")).read_text())
    for page in pages:
        methods = page.rpartition("<h2>Methods</h2>")[2]
        for words in (
            run.summary["version"],
            run.summary["date"],
            "2 sites",
            "perceptron",
            "No differential",
        ):
            assert words in methods
    assert "180 rows" in pages[0] and "3-fold" in pages[0] and "200 rows of a separate" in pages[1]


@pytest.mark.slow
def test_the_drafted_model_is_calibrated_at_other_hospitals(data_file):
    folder = data_file("consortia/support/sites")
    labels = ["died_in_hospital", "died_in_6_months", "log_days", "log_cost"]
    drafted([folder / f"site-{at}.csv" for at in range(1, 5)], label=labels, private=False)
    run = train("experiment.toml")
    logits, died = [], []
    for file in (folder / f"site-{at}.csv" for at in range(5, 9)):
        chances = run.predict(file)["probability_died_in_hospital_yes"]
        rows = pd.read_csv(file)
        if "died_in_hospital" in rows:
            known = rows.died_in_hospital.notna().to_numpy()
            logits += np.log(chances / (1 - chances))[known].tolist()
            died += (rows.died_in_hospital[known] == "yes").tolist()
    slope = LogisticRegression(C=1e9).fit(np.array(logits)[:, None], died).coef_[0, 0]
    assert 0.85 < slope < 1.15


def test_a_patients_sex_may_tell_the_label_and_the_draft_says_so(caplog):
    saved(TABLE.assign(sex=np.where(SICK, "f", "m")), "a.csv")
    assert drafted(["a.csv"])["data"]["known_in_advance"] == ["sex"]
    assert "sex is giving sick away" in caplog.text
    check(Path("experiment.toml"))
