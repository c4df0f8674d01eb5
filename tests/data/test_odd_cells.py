"""One odd cell stops no private site, and a draft heeds what names and value labels say."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlwt

import fedpareto
from fedpareto.commands.judging import evaluate
from fedpareto.commands.preparing import init
from fedpareto.core.errors import DataError, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.drafting.description import describe_file, write_description
from fedpareto.data.tables.dates import with_follow_up
from fedpareto.data.tables.missing import says_unknown
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import open_sheet
from fedpareto.data.tables.site import open_table
from tests.data.test_clinical_exports import drafted, followed, timed, with_dates, written
from tests.data.test_exports import listed, table_of
from tests.data.test_formats import ods_cell, write_ods
from tests.problems import train
from tests.wards import saved, ward

SITE = {"strict": True, "reader": "site"}


def assert_second_is_lost(file, first):
    table = table_of(file, "x", "d", **SITE)
    assert listed(table.numbers["x"]) == [1, 2]
    assert (table.words["d"].spellings, table.words["d"].codes.tolist()) == ([first], [0, -1])
    assert any("column d" in text for text in table.warnings)


def test_a_far_date_in_xls_is_missing():
    book = xlwt.Workbook()
    sheet = book.add_sheet("s")
    for line, (x, d) in enumerate([("x", "d"), (1, 43891), (2, 1e8)]):
        sheet.write(line, 0, x)
        sheet.write(line, 1, d, xlwt.easyxf(num_format_str="YYYY-MM-DD"))
    book.save("t.xls")
    assert_second_is_lost("t.xls", "2020-03-01")


def test_a_far_date_in_ods_is_missing():
    dated = '<table:table-cell office:value-type="date" office:date-value="{}-03-01"/>'.format
    rows = [ods_cell("x") + ods_cell("d"), ods_cell(1) + dated(2020), ods_cell(2) + dated(20200)]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    assert_second_is_lost(write_ods(body), "2020-03-01")


@pytest.mark.parametrize(
    ("file", "form", "number"),
    [
        ("t.sav", "DATE11", 1.3e10),
        ("t.sav", "DATETIME20", 1.3e10),
        ("t.sav", "TIME8", 4000.0),
        ("t.dta", "%td", 1000.0),
        ("t.dta", "%tc", 1.9e12),
        ("t.xpt", "DATE9.", 1000.0),
        ("t.xpt", "DATETIME20.", 1.9e9),
    ],
)
def test_a_far_date_in_a_package_changes_no_other(file, form, number):
    write = getattr(pyreadstat, f"write_{file[2:].replace('xpt', 'xport')}")
    write(pd.DataFrame({"x": [1, 2], "d": number}), file, variable_format={"d": form})
    [first] = table_of(file, "x", "d").words["d"].spellings
    write(pd.DataFrame({"x": [1, 2], "d": [number, 1e16]}), file, variable_format={"d": form})
    assert_second_is_lost(file, first)


def test_bytes_that_are_no_text_are_missing_at_a_site_and_else_passed_over():
    pd.DataFrame({"x": [1, 2], "d": [b"a", b"\xff"]}).to_parquet("t.parquet")
    assert_second_is_lost("t.parquet", "a")
    assert [own.name for own in describe_file(Path("t.parquet"), Reading()).columns] == ["x"]
    assert list(open_sheet(Path("t.parquet"), ["x"]).rows()) == [["1", ""], ["2", ""]]
    with pytest.raises(DataError, match="column 'd'"):
        table_of("t.parquet", "x", "d")


@pytest.mark.parametrize(("odd", "more"), [('"2",50,1', [50]), ('"9",50', [])])
def test_one_odd_row_hides_no_row_names(odd, more):
    file = written(f'"x","y"\n{odd}\n"1",61,0\n"2",70,1\n"3",55,0\n')
    assert listed(table_of(file, "xy", **SITE).numbers["x"]) == [*more, 61, 70, 55]


def days(start, end, **reading):
    file = Path(written(f"a,b\n2020-01-01,2020-01-03\n{start},{end}\n"))
    sheet = with_follow_up(open_sheet(file, ["a", "b"], Reading(**reading)), {"b": "a"})
    return sheet.columns[1].to_pylist()


@pytest.mark.parametrize(
    "day", ["9999-12-31", "1900-01-01", "1899-12-30", "1753-01-01", "0001-01-01", "2099-12-31"]
)
def test_a_placeholder_date_is_no_time(day):
    for dates in ((day, "2020-03-01"), ("2020-03-01", f"{day} 00:00:00")):
        with pytest.raises(DataError, match=r"line 3.*data\.missing"):
            days(*dates)
        assert days(*dates, missing=[day]) == days(*dates, **SITE) == [2, None]


def test_an_end_before_its_start():
    assert days("2020-03-01 14:30", "2020-03-01") == [2, 0]
    assert days("2150-03-01 12:00", "2150-03-02") == [2, 0.5]
    for end in ("2020-03-01 09:00", "2020-02-29"):
        with pytest.raises(DataError, match=r"line 3, column 'b'.*before.*'a'"):
            days("2020-03-01 14:30", end)
        assert days("2020-03-01 14:30", end, **SITE) == [2, None]


def test_evaluate_names_a_missing_start():
    table = with_dates("%Y-%m-%d")
    run = train(timed(table, start="since"), "run")
    with pytest.raises(UserError, match="no column 'since'"):
        evaluate(
            run.path, Path(saved(table.drop(columns="since"), "new.csv")), Path("out"), force=True
        )


def test_one_end_with_two_starts_is_not_drafted():
    table = with_dates("%Y-%m-%d").assign(cut=lambda t: t.since, again=lambda t: 1 - t.died)
    with pytest.raises(UserError, match="time two starts"):
        drafted(table, survival=["since:time:died", "cut:time:again"])


@pytest.mark.parametrize(
    ("name", "event"),
    [("not_censored", "1"), ("uncensored", "1"), ("event_free", "0"), ("censored", "0")],
)
def test_a_negation_in_an_events_name_is_heeded(name, event):
    data = drafted(followed().rename(columns={"died": name}), survival=[f"time:{name}"]).data
    assert (data.categories_of(name) or ["0", "1"])[1] == event


@pytest.mark.parametrize("name", ["no_relapse", "relapse_free_status"])
def test_an_unclear_negation_is_asked_about(name):
    table = followed().rename(columns={"died": name})
    with pytest.raises(UserError, match=f"--positive {name}="):
        drafted(table, survival=[f"time:{name}"])
    data = drafted(table, survival=[f"time:{name}"], positive=[f"{name}=0"]).data
    assert data.categories_of(name) == ["1", "0"]


def test_places_and_padded_codes_are_categories_and_families_are_not():
    twelve = np.random.default_rng(0).integers(1, 13, 300)
    names = ["ward_id", "CentreID", "family_id", "family_unit_id", "ward_stay_id"]
    table = ward(300, 0).assign(**dict.fromkeys(names, twelve), dept=["0452", "0100", "1100"] * 100)
    table["dose"] = [f"{at % 90:03}" for at in range(300)]
    data = drafted(table).data
    assert set(data.categorical) & {*names, "dept", "dose"} == {"ward_id", "CentreID", "dept"}
    assert data.group == "family_id"


def test_only_a_whole_label_says_unknown():
    unknown = ["Unknown", "9 = Don’t know", "-1. Refused", "Don't know/refused", "Missing (8)"]
    real = ["No teeth missing", "Missing teeth", "Unknown primary", "Refused surgery", "none"]
    assert list(filter(says_unknown, unknown + real)) == unknown


@pytest.mark.parametrize("private", [False, True])
def test_an_outcome_labelled_unknown_is_drafted_as_missing(private, caplog):
    table = followed().assign(sick=[0, 1, 0, 9] * 50, stage=[1, 2, 9, 1, 2] * 40)
    table.loc[:9, "died"] = 9
    labels = {0: "No", 1: "Yes", 2: "Maybe", 9: "Unknown"}
    coded = dict.fromkeys(["sick", "died", "stage"], labels)
    pyreadstat.write_sav(table, "a.sav", variable_value_labels=coded)
    write_description(describe_file(Path("a.sav"), Reading(missing=["-7"])), Path("a.json"))
    file = Path("a.json" if private else "a.sav")
    init("table", [file], label=["sick"], survival=["time:died"], private=private)
    experiment = fedpareto.Experiment("experiment.toml")
    everywhere = {"*": ["-7"]} if private else {}
    assert experiment.data.missing == everywhere | {"sick": ["Unknown"], "died": ["Unknown"]}
    assert experiment.objectives["sick"].kind == "binary" and "data.missing" in caplog.text
    read = open_table(Path("a.sav"), ClientJob.of(experiment))
    assert [read.known(name).sum() for name in coded] == [150, 190, 200]


def test_a_third_class_of_a_binary_label_points_to_missing():
    table = ward(90, 0).assign(sick=["no", "yes", "unsure"] * 30)
    with pytest.raises(UserError, match=r"3 classes.*data\.missing"):
        train(drafted(table, label=["sick:binary"]))
