"""Exports from clinical systems: their headers, codes, dates and follow-up."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedpareto
from fedpareto.checking.sites import check_site
from fedpareto.commands.judging import evaluate
from fedpareto.commands.preparing import init
from fedpareto.core.errors import DataError, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.tables.pooling import union
from fedpareto.data.tables.sheets import open_sheet
from fedpareto.data.tables.site import open_table
from fedpareto.evaluating import importance
from tests.data.test_exports import listed, table_of
from tests.problems import train
from tests.wards import saved, trial, ward


def drafted(table, private=False, **options):
    Path("experiment.toml").unlink(missing_ok=True)
    options = options or {"label": ["sick"]}
    init("table", [Path(saved(table, "a.csv"))], private=private, **options)
    return fedpareto.Experiment("experiment.toml", rounds=8)


def written(text):
    Path("t.csv").write_text(text)
    return "t.csv"


BODY = "61,1.5,no\n70,2.5,yes\n55,0.5,no\n"


@pytest.mark.parametrize(
    "text",
    [
        f"#Age,Dose given,Fell ill\n#NUMBER,NUMBER,STRING\n#1,1,1\nx,y,w\n{BODY}",
        f"#x,y,Fell ill\n\nx,y,w\n{BODY}",
        f"# made on Monday\nx,y,w\n{BODY}",
        f"x,y,w\nHow old?,How much?,Ill?\n{{Q1}},{{Q2}},{{Q3}}\n{BODY}",
        "x,y,w\n61,1.5,no\n\ufeffX,y,w\n70,2.5,yes\nx,y,w\n55,0.5,no\n",
    ],
    ids=["cBioPortal", "a comment with the names", "a comment", "Qualtrics", "joined files"],
)
def test_the_true_header_is_found_and_no_other_is_a_row(text):
    assert open_sheet(Path(written(text)), []).header == ["x", "y", "w"]
    table = table_of("t.csv", "xy", "w")
    assert listed(table.numbers["x"]) == [61, 70, 55] and table.words["w"].spellings == [
        "no",
        "yes",
    ]


def test_a_header_may_itself_begin_like_a_comment():
    assert open_sheet(Path(written(f"#x,y,w\n{BODY}")), []).header == ["#x", "y", "w"]


@pytest.mark.parametrize("text", ['"x","y"\n"1",61,\n"2",70,\n', "x,y\n1,61,\n2,70,\n"])
def test_row_names_beside_a_blank_last_column_shift_nothing(text):
    with pytest.raises(DataError, match="row names"):
        table_of(written(text))
    assert listed(table_of(written("id,x\n1,61,\n2,70,\n")).numbers["x"]) == [61, 70]


@pytest.mark.parametrize("twins", [("0452", "452"), ("250.1", "250.10")])
@pytest.mark.parametrize("private", [False, True])
def test_codes_that_one_file_tells_apart_stay_apart(twins, private):
    table = ward(300, 0).assign(code=[*twins, "V11"] * 100)
    run = train(drafted(table, private))
    [code] = [feature for feature in run._task.features if feature.name == "code"]
    assert sorted(code.categories) == sorted([*twins, "V11"])
    for twin in twins:  # also in a file that has only one of them
        words = table_of(written(f"w\n{twin}\n"), "", "w").words["w"]
        assert code.categories[words.recoded(code.categories)[0]] == twin


def test_zeros_that_no_file_tells_apart_mean_nothing_and_merged_cells_are_counted():
    assert union([["01", "02"], ["1", "2", "3"]]) == ["1", "2", "3"]
    table = table_of(written("w\nYes\nyes\nYES\n3\n3.0\n"), "", "w")
    assert table.words["w"].spellings == ["Yes", "3"] and "3 of the values" in table.notes[0]


def test_a_declared_category_is_never_a_blank():
    file = written("w\nNA\nZA\n?\n")
    assert table_of(file, "", "w", categories={"W": ["NA", "ZA"]}).words["w"].codes.tolist() == [
        0,
        1,
        -1,
    ]


def test_a_typeset_dash_moves_no_row():
    def tested(dash):
        table = ward(200, 0).assign(sex=[f"18{dash}25", "older"] * 100)
        return train(trial({"a": table}, rounds=1)).summary["global"]["days"]["test"]["loss"]

    assert tested("–") == tested("-")


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("symptoms", ["1", "2", "1,3", "1,10"], "category"),
        ("symptoms", ["1", "2,3", "1,2,4"], "category"),
        ("sex_concept_id", [8507, 8532], "category"),
        ("race_concept_id", range(8500, 8515), "category"),
        ("ward_id", ["A", "B", "C"], "category"),
        ("icd", ["0452", "452", "453"], "category"),
        ("visit_id", range(100), None),
        ("zip", range(10001, 10041), None),
        ("home", [f"N{district} 4AB" for district in range(1, 13)], None),
        ("latitude", np.linspace(51.12345, 52.54321, 70).round(5), None),
        ("lat", [0.5, 1.5, 2.5], "number"),
    ],
)
def test_a_column_is_judged_by_its_values_and_its_name(name, values, role):
    column = np.random.default_rng(0).choice(list(values), 300)
    data = drafted(ward(300, 0).assign(**{name: column})).data
    assert (name in data.features, name in data.categorical) == (bool(role), role == "category")


def test_decimal_commas_are_no_choices_where_the_file_has_others():
    rows = "".join(f"{20 + at % 50},25;{1 + at % 2},5;{at % 3 == 0}\n" for at in range(60))
    init("table", [Path(written(f"bmi;dose;sick\n{rows}"))], label=["sick"], private=False)
    assert fedpareto.Experiment("experiment.toml").data.categorical == []


def test_a_feature_that_never_meets_a_label_is_left_out_or_refused():
    people = ward(100, 0)
    table = pd.concat([people.drop(columns="glucose"), people[["glucose"]]])
    assert "glucose" not in drafted(table).data.features
    with pytest.raises(UserError, match=r"glucose is never in one row.*repeating"):
        check_site(trial({"a": table}), Path("a.csv"), "a")


def followed(count=200):
    rng = np.random.default_rng(0)
    days = rng.integers(1, 900, count)
    return ward(count, 0)[["age", "glucose"]].assign(time=days, died=rng.integers(0, 2, count))


def timed(table, **settings):
    objective = {"kind": "survival", "column": "time", "event": "died", **settings}
    data = {"features": ["age", "glucose"], "categorical": []}
    return trial({"a": table}, data, objectives={"died": objective})


@pytest.mark.parametrize(
    "spoilt",
    [
        lambda t: t.assign(time=t.time.where(t.died == 1)),
        lambda t: t.assign(time=t.time.where(t.died == 0)),
        lambda t: t.assign(time=t.time.where((t.died == 1) | (t.index % 2 == 0))),
        lambda t: t.assign(died=t.died.where(t.died == 1)),
    ],
)
def test_rows_are_never_left_out_by_their_outcome(spoilt):
    table = spoilt(followed())
    for private in (True, False):
        with pytest.raises(UserError, match="would bias survival"):
            drafted(table, private, survival=["time:died"])
    with pytest.raises(UserError, match="would bias survival"):
        train(timed(table))


def test_times_that_are_missing_at_random_are_only_left_out():
    table = followed()
    run = train(timed(table.assign(time=table.time.where(table.index % 4 > 0))), "run")
    assert run.summary["status"] == "finished"
    file = saved(table.assign(time=table.time.where(table.died == 1)), "new.csv")
    with pytest.raises(UserError, match="would bias survival"):
        evaluate(run.path, Path(file), Path("out"))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["remission", "relapse"], {}),
        (["0:LIVING", "1:DECEASED"], {}),
        (["transferred", "expired"], {}),
        (["B", "A"], {"positive": ["died=a"]}),
    ],
)
def test_an_event_in_words_is_never_guessed_by_the_alphabet(words, options):
    table = followed()
    table["died"] = np.array(words)[table.died]
    experiment = drafted(table, survival=["time:died"], **options)
    assert experiment.data.categories["died"] == words
    if options:
        with pytest.raises(UserError, match="--positive died="):
            drafted(table, survival=["time:died"])


def with_dates(form):
    table = followed()
    first = pd.Timestamp("2019-12-20") + pd.to_timedelta(table.index * 3, "D")
    last = first + pd.to_timedelta(table.time.to_numpy(), "D")
    return table.assign(since=first.strftime(form), time=last.strftime(form))


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y-%m-%d 08:30", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d%b%Y", "%Y%m%d"]
)
def test_a_time_is_the_days_between_two_dates(form):
    experiment = drafted(with_dates(form), survival=["since:time:died"])
    table = open_table(Path("a.csv"), ClientJob.of(experiment))
    assert table.numbers["time"].tolist() == followed().time.tolist()
    assert experiment.data.features == ["age", "glucose"]


@pytest.mark.slow
@pytest.mark.parametrize("private", [False, True])
def test_two_dates_train_and_are_scored_as_the_days_are(private):
    dated = train(drafted(with_dates("%Y-%m-%d"), private, survival=["since:time:died"]), "dated")
    plain = train(drafted(followed(), private, survival=["time:died"]))
    assert private or dated.summary["global"] == plain.summary["global"]
    file = Path(saved(with_dates("%d.%m.%Y"), "new.csv"))
    evaluate(dated.path, file, Path("out"), force=True)
    assert "concordance" in Path("out/scores.json").read_text()


@pytest.mark.parametrize("cell", ["03/04/2021", "3/4/21", "soon"])
def test_a_doubtful_date_is_refused(cell):
    table = with_dates("%Y-%m-%d")
    table.loc[4, "time"] = cell
    with pytest.raises(UserError, match=r"line 6, column 'time'.*two ways"):
        train(timed(table, start="since"))


@pytest.mark.parametrize("text", ["", "# nothing yet\n"])
def test_an_empty_experiment_file_is_refused(text):
    Path("e.toml").write_text(text)
    with pytest.raises(UserError, match="no settings"):
        fedpareto.Experiment("e.toml")


def test_the_work_on_which_features_matter_does_not_grow_with_their_number(monkeypatch):
    monkeypatch.setattr(importance, "MOST_ROWS", 100)
    monkeypatch.setattr(importance, "FEW_FEATURES", 2)
    monkeypatch.setattr(importance, "FEWEST_ROWS", 10)

    def rows_predicted(width):
        table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, width + 1))).add_prefix("x")
        data = {"features": list(table)[1:], "categorical": []}
        run = train(trial({"a": table}, data, objectives={"x0": "regression"}, rounds=1))
        predictor, counts = run._predictor(None), []
        x, _ = predictor.encode(predictor.read(predictor.open(Path("a.csv"))))
        predictor.model.register_forward_hook(lambda _, given, out: counts.append(len(given[0])))
        importance.importances(predictor, x, {"x0": table.x0.to_numpy()})
        return sum(counts[1:])

    assert rows_predicted(2) == rows_predicted(20) == 400


def test_two_stray_quotation_marks_swallow_no_rows():
    file = written('x,y,w\n1,1,a\n2,2,"b\n3,3,c\n4,4,d"\n5,5,"two\nor three\nlines"\n')
    with pytest.raises(DataError, match="line 3: a quotation mark"):
        table_of(file)
    assert listed(table_of(file, strict=True, reader="site").numbers["x"]) == [1, 3, 4, 5]


def test_a_row_that_equals_a_sum_of_both_signs_by_chance_is_no_subtotal():
    values = [*[1.0, -0.75] * 12, 3.0, 0.5]
    rows = "".join(f"{value},{at + 100}\n" for at, value in enumerate(values))
    assert listed(table_of(written(f"x,y\n{rows}"), "xy").numbers["x"]) == values
