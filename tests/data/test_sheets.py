"""A file as people really save it gives the clean file's columns, or a message."""

import csv
import io
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.errors import DataError
from fedpareto.data.tables.cells import MAX_BYTES
from fedpareto.data.tables.columns import read_columns
from fedpareto.data.tables.delimited import DELIMITERS
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import open_sheet

CLEAN = "age,dose,ward\n63,2.5,süd\n41,?,north\n70,0.125,süd\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(content, name="t.csv", **reading):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    sheet = open_sheet(Path(name), ["age", "dose", "ward"], Reading(**reading))
    table = read_columns(sheet, ["age", "dose"], ["ward"])
    ward = table.words["ward"]
    doses = [None if np.isnan(dose) else dose for dose in table.numbers["dose"]]
    return list(table.numbers["age"]), doses, [ward.spellings[code] for code in ward.codes]


EXPECTED = ([63, 41, 70], [2.5, None, 0.125], ["süd", "north", "süd"])
FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": '\ufeff"age"' + CLEAN[3:],
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "titles": 'Patients, by age\n"Ward" list\n\n' + CLEAN,
    "padded title": "Title;;;\n;;;\n" + SEMICOLONS,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "other order and case": "Note, WARD ,Dose,Age\nx,süd,2.5,63\n,north,NA,41\ny,SÜD ,0.125,70",
    "closing separators": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"age","dose","ward"\n"63","2,5","süd"\n"41","","north"\n"70","0,125","süd"\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_an_ordinary_form_gives_the_clean_result(form):
    assert read(FORMS[form]) == EXPECTED


def test_a_workbook_gives_the_clean_result_from_whichever_sheet_holds_it():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    rows = [["Title"], [], ["Age", "Dose", "Ward"], [63, 2.5, "süd"], [41, None, "north"]]
    for row in [*rows, [], ["70", 0.125, "süd"]]:
        sheet.append(row)
    book.save("t.xlsx")
    assert read(None, "t.xlsx") == EXPECTED
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.raises(DataError, match="Several sheets"):
        read(None, "t.xlsx")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "50,1.5\n", "line 5, column 3: the row has 2 cells"),
        (CLEAN + "50,1,234,\n", "line 5, column 4: the row has 4 cells"),
        (CLEAN.replace("63,2.5,süd", "63,2,5,"), "line 2, column 4"),
        (CLEAN + "Exported on Monday\n", "line 5, column 2"),
        (CLEAN + "Source: registry,,\n", "line 5, column 'age'"),
        ("id,age,dose,ward\n1,5,1.5,a\nTotal,5,1.5,\n", "line 3, column 'id': 'Total' looks like"),
        (CLEAN.replace("41", "forty"), "line 3, column 'age': 'forty'"),
        (CLEAN.replace("41", "inf"), "line 3, column 'age'"),
        (CLEAN.replace("41", "4_1"), "line 3, column 'age'"),
        ('age,dose,ward\n"1,234",1.5,a\n2500,1,b\n', "line 2, column 'age': '1,234' is ambiguous"),
        ("age,dose,ward\n950,1,a\n1.200,1,b\n", "line 3, column 'age': '1.200' is ambiguous"),
        ("age;dose;ward\n1;1,234;a\n", "line 2, column 'dose': '1,234' is ambiguous"),
        ("age;dose;ward\n1.234;1;a\n", "line 2, column 'age': '1.234' is ambiguous"),
        (CLEAN.replace("41", "41%"), "line 3, column 'age': '41%' is ambiguous"),
        (CLEAN.replace("north", '"north'), "line 3: a quotation mark"),
        (CLEAN.replace("dose", "dosis"), "no column 'dose'. Did you mean 'dosis'?"),
        ("age,dose,ward,age\n1,2,a,3\n", "2 columns named 'age'"),
        ("age,dose,ward\n", "no rows"),
        ("", "no header"),
        (bytes(range(256)), "no text table"),
    ],
)
def test_a_doubtful_file_gets_a_message_with_file_line_and_column(content, words):
    with pytest.raises(DataError) as caught:
        read(content)
    assert words in str(caught.value) and str(caught.value).startswith("t.csv")


@pytest.mark.parametrize("word", ["≥5", "€5", "µg/L", "中文"])
def test_utf_8_is_never_taken_for_windows_text(word):
    assert read(f"age,dose,ward\n1,2,{word}\n")[2] == [word]


def test_the_decimal_setting_settles_what_the_file_leaves_open():
    assert read("age;dose;ward\n1;1,234;a\n", decimal=",")[1] == [1.234]


def test_a_file_past_the_limit_is_refused_unread():
    with Path("t.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(DataError, match="over the limit of 1 GiB"):
        read(None)


@given(
    rows=st.lists(
        st.tuples(st.integers(-999, 9999), st.floats(-1e6, 1e6), st.text('ab,;"\t\n|', max_size=5)),
        min_size=1,
        max_size=8,
    ),
    delimiter=st.sampled_from(DELIMITERS),
    mark=st.sampled_from(".,"),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_csv_writes_is_read_back(rows, delimiter, mark, ending):
    text = io.StringIO()
    cells = [[note, age, repr(dose).replace(".", mark), "w"] for age, dose, note in rows]
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    writer.writerows([["note", "age", "dose", "ward"], *cells])
    ages, doses, _ = read(text.getvalue(), decimal=mark)
    assert list(zip(ages, doses, strict=True)) == [row[:2] for row in rows]


@pytest.mark.parametrize(
    ("content", "header"),
    [
        (",ward,sick\nP1,north,yes\n", ["", "ward", "sick"]),
        ("bmi;crp;sick\n26,5;11,6;yes\n", ["bmi", "crp", "sick"]),
        ("Title\nage,dose,sick,\n63,2.5,yes,call back\n", ["age", "dose", "sick", ""]),
    ],
)
def test_with_no_names_to_go_by_a_row_of_data_is_not_taken_for_the_header(content, header):
    Path("t.csv").write_text(content, encoding="utf-8")
    assert open_sheet(Path("t.csv"), []).header == header
