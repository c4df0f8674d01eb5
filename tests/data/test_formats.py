"""What a file's format states is kept or refused: types, indexes, hidden cells and labels."""

import datetime
import itertools
import math
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto.core.errors import DataError
from fedpareto.data.drafting.description import describe_file
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import open_sheet
from tests.data.test_exports import listed, table_of

WORKBOOKS = ["t.xlsx", "t.xls", "t.ods"]
NAMESPACES = " ".join(
    f'xmlns:{part}="urn:oasis:names:tc:opendocument:xmlns:{part}:1.0"'
    for part in ("office", "style", "table", "text")
)


def write_ods(body, name="t.ods"):
    content = (
        f"<office:document-content {NAMESPACES}><office:body><office:spreadsheet>"
        f'<table:table table:name="s">{body}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("content.xml", content)
    return name


def ods_cell(value, repeated=1):
    start = f'<table:table-cell table:number-columns-repeated="{repeated}"'
    if value is None:
        return f"{start}/>"
    if isinstance(value, str):
        return f'{start} office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
    return f'{start} office:value-type="float" office:value="{value}"/>'


def workbook(name, cells, hidden_rows=(), hidden_column=None):
    """`cells` maps a row and a column, both from 0, to a value."""
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for (row, column), value in cells.items():
            book.active.cell(row + 1, column + 1, value)
        for row in hidden_rows:
            book.active.row_dimensions[row + 1].hidden = True
        if hidden_column is not None:
            book.active.column_dimensions["ABCD"[hidden_column]].hidden = True
    elif name.endswith(".xls"):
        book = xlwt.Workbook()
        sheet = book.add_sheet("s")
        for (row, column), value in cells.items():
            sheet.write(row, column, value)
        for row in hidden_rows:
            sheet.row(row).hidden = True
        if hidden_column is not None:
            sheet.col(hidden_column).hidden = True
    else:
        body = ""
        if hidden_column is not None:
            body += "<table:table-column/>" * hidden_column
            body += '<table:table-column table:visibility="collapse"/>'
        next_row = 0
        for row, places in itertools.groupby(sorted(cells), key=lambda place: place[0]):
            if row > next_row:
                gap = f'table:number-rows-repeated="{row - next_row}"'
                body += f"<table:table-row {gap}>{ods_cell(None, 16384)}</table:table-row>"
            shown = "filter" if row in hidden_rows else "visible"
            body += f'<table:table-row table:visibility="{shown}">'
            next_row, next_column = row + 1, 0
            for _, column in places:
                body += ods_cell(None, column - next_column) * (column > next_column)
                body += ods_cell(cells[row, column])
                next_column = column + 1
            body += "</table:table-row>"
        return write_ods(body, name)
    book.save(name)
    return name


def cells_of(rows):
    return {(r, c): value for r, row in enumerate(rows) for c, value in enumerate(row)}


ROWS = [["x", "w"], [1.5, "a"], [2, "b"], [3, "c"]]


@pytest.mark.parametrize("name", WORKBOOKS)
def test_hidden_rows_are_refused_until_the_key_says(name):
    workbook(name, cells_of(ROWS), hidden_rows=[2, 9])
    with pytest.raises(DataError, match=r"1 rows are hidden, first line 3.*data.hidden_rows"):
        table_of(name)
    for choice, values in (("take", [1.5, 2, 3]), ("leave", [1.5, 3])):
        table = table_of(name, hidden_rows=choice)
        assert listed(table.numbers["x"]) == values and "1 rows are hidden" in table.warnings[0]
    assert listed(table_of(name, strict=True, reader="site").numbers["x"]) == [1.5, 3]


@pytest.mark.parametrize("name", WORKBOOKS)
def test_a_hidden_column_is_not_drafted_and_is_named_if_it_is_read(name):
    workbook(name, cells_of(ROWS), hidden_column=1)
    reasons = [column.left_out for column in describe_file(Path(name), Reading()).columns]
    assert reasons == [None, "hidden cells"]
    assert "w is hidden" in table_of(name, "x", "w").warnings[0]


def test_a_hidden_sheet_is_read_only_by_its_name():
    book = openpyxl.Workbook()
    for sheet, value in ((book.active, 1), (book.create_sheet("old"), 2)):
        sheet.append(["x"])
        sheet.append([value])
    book["old"].sheet_state = "hidden"
    book.save("t.xlsx")
    assert [table_of("t.xlsx", sheet=name).numbers["x"][0] for name in (None, "old")] == [1, 2]


@pytest.mark.parametrize("name", WORKBOOKS)
def test_a_far_cell_is_one_more_row(name):
    corner = (65_535, 255) if name == "t.xls" else (1_048_575, 16_383)
    table = table_of(workbook(name, cells_of(ROWS) | {corner: 7}))
    assert listed(table.numbers["x"]) == [1.5, 2, 3, None] and table.lines[-1] == corner[0] + 1


def test_an_ods_files_runs_are_spelt_out_up_to_a_limit():
    def rows(count, width):
        header = f"<table:table-row>{ods_cell('x')}{ods_cell('y')}</table:table-row>"
        run = f'<table:table-row table:number-rows-repeated="{count}">{ods_cell(4, width)}'
        return write_ods(f"{header}{run}</table:table-row>")

    assert listed(table_of(rows(2, 2), "y").numbers["y"]) == [4, 4]
    with pytest.raises(DataError, match="limit of 2,000,000"):
        table_of(rows(10**6, 10**4))


def test_an_ods_files_dates_durations_and_comments():
    cells = [
        'office:value-type="date" office:date-value="2024-03-01">',
        'office:value-type="time" office:time-value="PT132H00M00S">',
        'office:value-type="boolean" office:boolean-value="true">',
        'office:value-type="string"><office:annotation><text:p>note</text:p></office:annotation>'
        "<text:p>a<text:s/><text:span>b</text:span></text:p>",
    ]
    row = "".join(f"<table:table-cell {cell}</table:table-cell>" for cell in cells)
    header = "".join(map(ods_cell, "wxyz"))
    write_ods(
        f"<table:table-row>{header}</table:table-row><table:table-row>{row}</table:table-row>"
    )
    assert list(open_sheet(Path("t.ods"), ["x"]).rows()) == [["2024-03-01", "5.5", "True", "a b"]]


@pytest.mark.parametrize("name", ["t.xls", "t.xlsx", "t.csv"])
def test_a_web_page_under_a_tables_name_is_named_as_that(name):
    Path(name).write_text("\ufeff <html><table><tr><td>x</td></tr><tr><td>1</td></tr></table>")
    with pytest.raises(DataError, match="HTML"):
        table_of(name)


NUMBER_TYPES = [
    *(pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint32(), pa.uint64()),
    *(pa.float16(), pa.float32(), pa.float64(), pa.decimal128(30, 4), pa.decimal256(50, 9)),
]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()]
TICKS = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def in_every_type(values):
    """Yield the values in each type that holds them exactly. A duration holds them as days."""

    def each(convert):
        return [None if value is None else convert(value) for value in values]

    for kind in NUMBER_TYPES:
        is_decimal = pa.types.is_decimal(kind)
        column = pa.array(
            each(Decimal if is_decimal else float), kind if is_decimal else pa.float64()
        )
        column = column.cast(kind, safe=False)
        if column.to_pylist() == values:
            yield column
    for kind in TEXT_TYPES:
        yield pa.array(each(lambda value: f"{value:.2f}"), pa.string()).cast(kind)
    yield pa.array(each(float), pa.float64()).dictionary_encode()
    yield pa.array(each(str), pa.string()).dictionary_encode()
    for unit, ticks in TICKS.items():
        if all(abs(value or 0) * ticks < 2**53 for value in values):
            yield pa.array(each(lambda days, ticks=ticks: int(days * ticks)), pa.duration(unit))


@settings(max_examples=20)
@given(
    st.lists(
        st.none() | st.integers(0, 100) | st.integers(-(10**11), 10**11).map(lambda n: n / 4),
        min_size=1,
        max_size=3,
    )
)
def test_every_type_of_parquet_gives_the_same_numbers_and_classes(values):
    known = [value for value in values if value is not None]
    classes = [f"{value:.2f}".rstrip("0").rstrip(".") for value in dict.fromkeys(known)]
    columns = {f"c{at}": column for at, column in enumerate(in_every_type(values))}
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    as_numbers, as_words = table_of("t.parquet", list(columns)), table_of("t.parquet", "", columns)
    places = [-1 if value is None else list(dict.fromkeys(known)).index(value) for value in values]
    for name, column in columns.items():
        assert listed(as_numbers.numbers[name]) == values, column.type
        assert as_words.words[name].recoded(classes).tolist() == places, column.type


@pytest.mark.parametrize(
    "column",
    [
        [datetime.date(2020, 1, 2)],
        [datetime.datetime(2020, 1, 2, 3)],
        [datetime.time(3, 4)],
        [True],
        [{"a": 1}],
        [math.inf],
        pd.period_range("2020-01", periods=1, freq="M"),
        pd.interval_range(0, 1),
    ],
    ids=lambda column: type(column[0]).__name__,
)
def test_a_type_that_is_no_number_never_becomes_one(column):
    pd.DataFrame({"x": column}).to_parquet("t.parquet")
    with pytest.raises(DataError, match="column 'x'"):
        table_of("t.parquet")


@pytest.mark.parametrize(("name", "told"), [(None, []), ("row", ["an identifier"])])
def test_the_index_of_pandas_is_no_feature(name, told):
    parts = [pd.DataFrame({"x": np.arange(count) / 7}) for count in (30, 60)]
    pd.concat(parts).rename_axis(name).to_parquet("t.parquet")
    columns = describe_file(Path("t.parquet"), Reading()).columns
    assert [column.left_out for column in columns] == [None, *told]


STUDY = pd.DataFrame({"x": [61.5, 999.0, 998.0, 90.0], "w": [1.0, 2.0, 9.0, 1.0]})
LABELS = {"x": {998: "Don't know", 90: "90 or older"}, "w": {1: "alive", 2: "dead"}}


def test_spss_has_its_value_labels_and_its_missing_codes():
    gaps = {"x": [999], "w": [{"lo": 8, "hi": 9}]}
    pyreadstat.write_sav(STUDY, "t.sav", variable_value_labels=LABELS, missing_ranges=gaps)
    table = table_of("t.sav", "x", "w")
    assert listed(table.numbers["x"]) == [61.5, None, None, 90]
    assert table.words["w"].recoded(["alive", "dead"]).tolist() == [0, 1, -1, 0]
    assert listed(table_of("t.sav", "w").numbers["w"]) == [1, 2, None, 1]
    declared = table_of("t.sav", "", "w", categories={"w": ["1", "2"]})
    assert declared.words["w"].spellings == ["1", "2"]


def test_stata_has_its_value_labels_and_its_dates():
    study = pd.DataFrame(
        {
            "x": np.array([0.1, np.nan], np.float32),
            "w": pd.Categorical(["dead", "alive"]),
            "d": pd.to_datetime(["2020-03-01", None]),
        }
    )
    study.to_stata("t.dta", write_index=False, convert_dates={"d": "td"})
    table = table_of("t.dta", "x", "wd")
    assert listed(table.numbers["x"]) == [0.1, None]
    assert [table.words[name].spellings for name in "wd"] == [["dead", "alive"], ["2020-03-01"]]


def test_a_transport_file_of_sas():
    pyreadstat.write_xport(pd.DataFrame({"x": [2.5, np.nan], "w": ["a", ""]}), "t.xpt")
    table = table_of("t.xpt", "x", "w")
    assert listed(table.numbers["x"]) == [2.5, None] and table.words["w"].codes.tolist() == [0, -1]
