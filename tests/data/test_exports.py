"""Tables as statistics packages, spreadsheets and other locales write them."""

import csv
import io
import struct
import zipfile
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from fedpareto.core.errors import DataError
from fedpareto.data.tables import delimited
from fedpareto.data.tables.cells import LONGEST_CELL, MOST_COLUMNS
from fedpareto.data.tables.columns import read_columns
from fedpareto.data.tables.missing import suspected_code
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import open_sheet


def saved(rows, name="t.csv", delimiter=",", encoding="utf-8", **dialect):
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(name)
    else:
        csv.writer(text := io.StringIO(), delimiter=delimiter, **dialect).writerows(rows)
        Path(name).write_bytes(text.getvalue().encode(encoding))
    return name


def table_of(file, numeric="x", words="", **reading):
    sheet = open_sheet(Path(file), [*numeric, *words], Reading(**reading))
    return read_columns(sheet, list(numeric), list(words))


def column(cells, delimiter=",", **reading):
    rows = [["x", "w"], *([cell, "a"] for cell in cells)]
    return table_of(saved(rows, delimiter=delimiter), **reading)


def listed(values):
    return [None if np.isnan(value) else value for value in values.tolist()]


@pytest.mark.parametrize(
    "mark", [".", " .", ".a", ".Z", "._", "<NA>", "NA_real_", "#NULL!", "#N/A", "#NV", "\\N", " "]
)
def test_a_packages_mark_is_missing_among_numbers_and_among_classes(mark):
    table = table_of(saved([list("xwn"), [1.5, 1, 0], [mark, mark, 0], [3, 2, 0]]), "x", "w")
    assert listed(table.numbers["x"]) == [1.5, None, 3] and not table.warnings
    assert table.words["w"].spellings == ["1", "2"] and table.words["w"].codes[1] < 0


@pytest.mark.parametrize("mark", ["#DIV/0!", "#WERT!", "#¡VALOR!", "#NAME?", "Err:502"])
def test_a_spreadsheets_error_is_missing_with_a_warning(mark):
    table = table_of(saved([list("xwn"), [1.5, "a", 0], [mark, mark, 0]]), "x", "w")
    assert listed(table.numbers["x"]) == [1.5, None] and table.words["w"].spellings == ["a"]
    assert [warning.split(":")[0] for warning in table.warnings] == [
        f"column {n}, line 3" for n in "xw"
    ]


def test_a_dash_may_be_a_category_so_it_gets_a_warning_until_it_is_listed():
    file = saved([list("xwv"), [1, 1, "+"], ["-", "-", "-"], [2, 2, "+"]])
    table = table_of(file, "x", "wv")
    assert listed(table.numbers["x"]) == [1, None, 2] and table.words["v"].spellings == ["+", "-"]
    assert [warning[:8] for warning in table.warnings] == ["column x", "column w"]
    table = table_of(file, "x", "w", missing=["-"])
    assert table.words["w"].spellings == ["1", "2"] and not table.warnings


def test_data_missing_takes_words_and_codes_in_any_spelling():
    rows = [
        list("xwn"),
        ["-9.0", "-9", 0],
        ["Not done", "NOT  DONE", 0],
        ["-9,0", "a", 0],
        [9, 9, 0],
    ]
    table = table_of(saved(rows), "x", "w", missing=["-9", "not done"])
    assert listed(table.numbers["x"]) == [None, None, None, 9]
    assert table.words["w"].spellings == ["a", "9"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["7,398.35", "12"], [7398.35, 12]),
        (["7.398,35", "1.200"], [7398.35, 1200]),
        (["7 398,35", "7\u202f398,5", "1\xa0000"], [7398.35, 7398.5, 1000]),
        (["7'398.35", "1’000’000"], [7398.35, 1e6]),
        (["1,23,456.5", "1,234"], [123456.5, 1234]),
        (["1,234,567", "250,500"], [1234567, 250500]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["58.1%", "7 %", "0"], [58.1, 7, 0]),
        (["$1,200.50", "-$3", "$-4", "$(12.50)"], [1200.5, -3, -4, -12.5]),
        (["−2,5", "1,5E-3", "+,5"], [-2.5, 0.0015, 0.5]),
        (["(2.5)", "1,200.5-", "3"], [-2.5, -1200.5, 3]),
        (["٣٫٥", "１２"], [3.5, 12]),
    ],
)
def test_numbers_as_each_locale_writes_them(cells, values):
    assert listed(column(cells, ";").numbers["x"]) == values


@pytest.mark.parametrize(
    "cell", ["1,23,4", "1.2.3", "12 34", "1,234,56", "10²", "5 kg", "1e31", "-" * 4]
)
def test_what_is_no_number_is_refused(cell):
    with pytest.raises(DataError, match=r"line 3, column 'x'.* is not a plain number"):
        column(["1", cell])


def test_a_detection_limit_counts_as_the_limit():
    table = column(["<0.01", "0.5", "≥ 90", "<0.01"])
    assert (
        listed(table.numbers["x"]) == [0.01, 0.5, 90, 0.01] and "3 of the values" in table.notes[0]
    )


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_data_decimal_settles_a_number_either_way(decimal, value):
    with pytest.raises(DataError, match=r"data.decimal"):
        column(["1,234"])
    assert column(["1,234"], decimal=decimal).numbers["x"][0] == value


def test_a_number_that_a_workbook_stores_is_never_a_thousand():
    table = table_of(saved([["x"], [1.234], ["2,5"], ["1.234"]], "t.xlsx"), decimal=",")
    assert listed(table.numbers["x"]) == [1.234, 2.5, 1234]


def test_under_differential_privacy_no_row_settles_how_another_is_read():
    for cells, delimiter, decimal in (
        (["1,234", "25"], ";", None),
        (["1.234", "2,5"], ",", None),
        (["1,234", "2,5"], ",", "."),
    ):
        with pytest.raises(DataError, match=r"data.decimal"):
            column(cells, delimiter, decimal=decimal, strict=True, reader="check")
        alone = [column([cell], delimiter, decimal=decimal, strict=True) for cell in cells]
        together = column(cells, delimiter, decimal=decimal, strict=True)
        assert listed(together.numbers["x"]) == [one.numbers["x"][0] for one in alone]
    assert listed(column(["1,234", "2,5"], ";", strict=True).numbers["x"]) == [1.234, 2.5]
    assert listed(column(["1,234", "25"], decimal=".", strict=True).numbers["x"]) == [1234, 25]
    with pytest.raises(DataError, match="line 12: this row sums up"):
        column([*range(11, 21), 155], strict=True, reader="check")
    kept = column([*range(11, 21), 155], strict=True)
    assert len(kept) == 11 and "this row sums up" in kept.warnings[0]
    with pytest.raises(DataError, match=r"line 2: this is not UTF-8.*data.encoding"):
        table_of(saved([["w"], ["süd"]], encoding="cp1252"), "", "w", strict=True)


def test_the_encoding_that_was_taken_is_named_and_can_be_set():
    file = saved([["w"], ["Łódź"]], encoding="cp1250")
    assert "read as cp1252" in table_of(file, "", "w").notes[0]
    assert table_of(file, "", "w", encoding="cp1250").words["w"].spellings == ["Łódź"]
    with pytest.raises(DataError, match=r"utf-8.*data\.encoding"):
        table_of(file, "", "w", encoding="utf-8")
    other_site = saved([["w"], ["Łódź"]])
    assert table_of(other_site, "", "w", encoding="cp1250").words["w"].spellings == ["Łódź"]


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [
        ("utf-8-sig", "cp1250"),
        ("utf-16", None),
        ("utf-16", "cp1250"),
        ("utf-32", None),
        ("utf-16-be", "UTF_16BE"),
        ("utf-16-le", "utf-16-le"),
        ("iso8859_2", "Latin2"),
        ("cp852", "IBM852"),
    ],
)
def test_a_byte_order_mark_or_data_encoding_gives_the_letters(encoding, declared):
    file = saved([["w"], ["Łódź"]], encoding=encoding)
    assert table_of(file, "", "w", encoding=declared).words["w"].spellings == ["Łódź"]


@pytest.mark.parametrize(
    "content",
    [
        "w\nsüd\n".encode("cp850"),  # its ü is no letter of Windows-1252
        "w\nsouth\n".encode("utf-16-le"),
        "w\nsüd\n".encode("utf-8-sig") + b"\xfc\n",
    ],
)
def test_text_in_no_expected_encoding_is_not_guessed_at(content):
    Path("t.csv").write_bytes(content)
    with pytest.raises(DataError, match=r"t\.csv.*data\.encoding"):
        table_of("t.csv", "", "w")


@pytest.mark.parametrize("others", ["", "w"])
def test_a_header_in_another_encoding_points_to_the_setting(others):
    file = saved([["Ł", "w"], [1, "a"]], encoding="cp1250")
    with pytest.raises(DataError, match=r"cp1252.*data\.encoding"):
        table_of(file, "Ł", others)


@pytest.mark.parametrize("odd", [b"s\xfcd", b"\xe2", b"a\0b"])
def test_under_differential_privacy_one_rows_bytes_neither_fail_a_site_nor_reach_other_rows(odd):
    Path("t.csv").write_bytes(b"w,x\n" + odd + ",1\nsüd,2\n".encode())
    table = table_of("t.csv", "x", "w", strict=True, reader="site")
    assert listed(table.numbers["x"]) == [1, 2] and table.words["w"].spellings[1] == "süd"
    assert "data.encoding" in table.warnings[0]
    with pytest.raises(DataError, match=r"data\.encoding"):
        table_of("t.csv", "x", "w", strict=True, reader="check")


@pytest.mark.parametrize("bad", ['"a,2', "a" * LONGEST_CELL + "a,2"], ids=["quote", "long"])
@pytest.mark.parametrize("last", ["d", '"d\ne"'])
def test_under_differential_privacy_a_broken_row_is_left_out_alone(bad, last):
    Path("t.csv").write_text(f'w,x\n"a\nb",1\n{bad}\nc,3\n{last},4\n')
    table = table_of("t.csv", strict=True, reader="site")
    assert listed(table.numbers["x"]) == [1, 3, 4] and table.lines.tolist() == [2, 5, 6]
    assert "line 4" in table.warnings[0]
    with pytest.raises(DataError, match="line 4"):
        table_of("t.csv", strict=True, reader="check")


BODY = np.random.default_rng(0).uniform(20, 90, (40, 3)).round(1)
SUMS, MEANS = BODY.sum(0).round(1), BODY.mean(0).round(2)


def with_rows(above=(), below=()):
    return saved([list("nxyz"), *above, *(["p", *row] for row in BODY), *below])


@pytest.mark.parametrize(
    ("above", "below", "lines"),
    [
        ([], [["Razem", *SUMS]], [42]),
        ([], [["", *SUMS.round()]], [42]),
        ([], [["合計", SUMS[0], "", ""]], [42]),
        ([], [["", "Summe", MEANS[1], SUMS[2]]], [42]),
        ([], [["Moyenne", *MEANS], ["Écart type", *BODY.std(0, ddof=1).round(2)]], [42, 43]),
        ([], [["Total", *SUMS], ["Mean", *MEANS], ["Max", *BODY.max(0)]], [42, 43, 44]),
        ([["Alle", *SUMS]], [], [2]),
    ],
)
def test_rows_of_totals_are_left_out_by_their_values(above, below, lines):
    table = table_of(with_rows(above, below), "xyz")
    assert np.array_equal(np.transpose(list(table.numbers.values())), BODY)
    assert [warning.split(" sums")[0] for warning in table.warnings] == [f"line {n}" for n in lines]


def test_a_row_of_units_below_the_header_is_left_out():
    table = table_of(with_rows([["", "mmol/L", "-", ""]]), "xyz")
    assert len(table) == len(BODY) and "line 2 has units" in table.warnings[0]


def test_typeset_punctuation_makes_no_class_of_its_own():
    file = saved([["w"], ["St Mary's"], ["St Mary’s"], ["18–25"], ["18-25"]])
    assert table_of(file, "", "w").words["w"].codes.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("after", [1, 30])
def test_a_subtotal_is_refused(after):
    with pytest.raises(DataError, match="line 42: this row sums up"):
        table_of(with_rows([], [["", *SUMS], *(["p", *row] for row in BODY[:after])]), "xyz")


def test_ordinary_rows_are_never_taken_for_totals():
    rng = np.random.default_rng(1)
    for _ in range(60):
        shape = (int(rng.integers(3, 40)), 2)
        for values in (rng.poisson(0.4, shape), rng.normal(size=shape).round(1)):
            assert len(table_of(saved([list("xy"), *values]), "xy")) == shape[0]
    imputed = [["p", *MEANS], ["p", *BODY[0]], ["p", *MEANS]]
    assert len(table_of(with_rows(imputed[:1], imputed[2:]), "xyz")) == 42


def test_a_workbooks_failed_and_merged_cells_are_named():
    book = openpyxl.Workbook()
    for row in [
        ["Title"],
        list("xyzn"),
        [1, 1, 1, 0],
        ["#DIV/0!", "=A3*2", None, 0],
        ["#N/A", 2, 2, 0],
    ]:
        book.active.append(row)
    book.active.merge_cells("C3:C4")
    book.active.merge_cells("A1:D1")
    book.save("t.xlsx")
    assert [warning.split(". ")[0] for warning in table_of("t.xlsx", "xyz").warnings] == [
        "column x: A4 holds an error",
        "column y: B4 is a formula with no stored value",
        "column z: C4 is merged with another",
    ]


def test_a_stray_cell_in_a_workbooks_far_corner_costs_nothing():
    book = openpyxl.Workbook()
    for cell, value in {"B2": "x", "B3": 1.5, "B7": 2, "XFD1048576": " "}.items():
        book.active[cell] = value
    book.save("t.xlsx")
    table = table_of("t.xlsx")
    assert listed(table.numbers["x"]) == [1.5, 2] and table.lines.tolist() == [3, 7]


def edited(file, member, old, new):
    """Rewrite a part of a workbook as another program would have written it."""
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in parts[member]
    parts[member] = parts[member].replace(old.encode(), new.encode())
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file


@pytest.mark.parametrize(
    ("cell", "value", "warning"),
    [
        ('t="n"><f>3+4</f><v>7</v>', 7, None),
        ('t="str"><f>""</f><v></v>', None, None),
        ('t="e"><f>NA()</f><v>#N/A</v>', None, None),
        ('t="e"><f>1/0</f><v>#DIV/0!</v>', None, "A3 holds an error"),
        ('t="n"><v>NaN</v>', None, "A3 holds an error"),
    ],
)
def test_a_workbooks_cell_counts_as_its_stored_value(cell, value, warning):
    file = saved([list("xy"), [1, 1], [5, 2]], "t.xlsx")
    table = table_of(edited(file, "xl/worksheets/sheet1.xml", 't="n"><v>5</v>', cell), "xy")
    assert listed(table.numbers["x"]) == [1, value] and listed(table.numbers["y"]) == [1, 2]
    assert (warning in table.warnings[0]) if warning else not table.warnings


def test_a_workbooks_dates_flags_and_escapes_read_as_they_are_shown():
    row = [datetime(2024, 3, 1), datetime(2024, 3, 1, 8, 30), time(8, 30), True, "a_x0009_b", 12]
    sheet = open_sheet(Path(saved([list("uvwxyz"), row], "t.xlsx")), ["x"])
    shown = ["2024-03-01", "2024-03-01 08:30:00", "08:30:00", "True", "a\tb", "12"]
    assert list(sheet.rows()) == [shown]


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("xl/styles.xml", '<family val="2"', '<family val="34"'),
        ("xl/worksheets/sheet1.xml", '<dimension ref="A1:A3"', '<dimension ref="A1"'),
    ],
)
def test_another_programs_fonts_and_sizes_do_not_matter(member, old, new):
    file = edited(saved([["x"], [1], [2]], "t.xlsx"), member, old, new)
    assert listed(table_of(file).numbers["x"]) == [1, 2]


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("xl/worksheets/sheet1.xml", "</sheetData>", ""),
        ("xl/worksheets/sheet1.xml", '<row r="2"', '<row r="two"'),
    ],
    ids=["cut short", "no row number"],
)
def test_a_workbook_that_cannot_be_read_gets_a_message(member, old, new):
    with pytest.raises(DataError, match=r"t\.xlsx.*CSV"):
        table_of(edited(saved([["x"], [1]], "t.xlsx"), member, old, new))


def test_a_workbook_in_strict_open_xml_is_read():
    usual = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    strict = "http://purl.oclc.org/ooxml/officeDocument/relationships"
    file = edited(saved([["x"], [1], [2]], "t.xlsx"), "xl/workbook.xml", usual, strict)
    assert listed(table_of(file).numbers["x"]) == [1, 2]


def test_a_sheet_whose_cells_span_too_much_is_refused():
    book = openpyxl.Workbook()
    for at in range(1, 7073):  # 7072 squared is just over 50 million
        book.active.cell(at, at, 1)
    book.save("t.xlsx")
    with pytest.raises(DataError, match="50,013,184 cells, over the limit"):
        table_of("t.xlsx")


def test_data_sheet_chooses_among_sheets():
    book = openpyxl.Workbook()
    for year in (2023, 2024):
        book.create_sheet(f"Year {year}").append(["x"])
        book[f"Year {year}"].append([year])
    book.save("t.xlsx")
    assert table_of("t.xlsx", sheet="year 2024").numbers["x"][0] == 2024
    for sheet, words in ((None, "Name one in data.sheet"), ("Year 2025", "Did you mean")):
        with pytest.raises(DataError, match=words):
            table_of("t.xlsx", sheet=sheet)


def test_parquet_keeps_its_types():
    columns = {
        "x": pa.array([0.1, None, 1.234], pa.float32()),
        "y": pa.array([Decimal("1.250"), Decimal(2), None]),
        "w": pa.array(["a", None, "b"]).dictionary_encode(),
        "v": [True, False, None],
        "nested": [[1], [2], []],
    }
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    table = table_of("t.parquet", "xy", "wv", decimal=",")
    assert [listed(table.numbers[name]) for name in "xy"] == [[0.1, None, 1.234], [1.25, 2, None]]
    assert [table.words[name].spellings for name in "wv"] == [["a", "b"], ["true", "false"]]
    with pytest.raises(DataError, match="neither numbers nor text"):
        table_of("t.parquet", ["nested"])


def excel_97(rows):
    """Write a workbook of one sheet as BIFF8 records, in a compound file of 512-byte sectors."""

    def records(*pairs):
        return b"".join(struct.pack("<2H", kind, len(data)) + data for kind, data in pairs)

    def cell(line, place, value):
        where = struct.pack("<3H", line, place, 0)
        if isinstance(value, str):
            return 0x204, where + struct.pack("<HB", len(value), 1) + value.encode("utf-16-le")
        return 0x203, where + struct.pack("<d", value)

    cells = [cell(r, c, value) for r, row in enumerate(rows) for c, value in enumerate(row)]
    begin = {part: (0x809, struct.pack("<2H12x", 0x600, part)) for part in (5, 16)}
    book = records(begin[5], (0x85, struct.pack("<I2xH1s", 37, 1, b"t")), (10, b""))
    stream = (book + records(begin[16], *cells, (10, b""))).ljust(4096, b"\0")
    directory = b"".join(
        struct.pack("<64sH2B3i36xiq", name.encode("utf-16-le"), 2 * len(name) + 2, *rest)
        for name, *rest in (
            ("Root Entry", 5, 1, -1, -1, 1, -2, 0),
            ("Workbook", 2, 1, -1, -1, -1, 0, 4096),
        )
    )
    sectors = struct.pack("<10i", *range(1, 8), -2, -2, -3).ljust(512, b"\xff")
    fields = struct.pack("<16x5H10x9i", 62, 3, 0xFFFE, 9, 6, 1, 8, 0, 4096, -2, 0, -2, 0, 9)
    head = (bytes.fromhex("d0cf11e0a1b11ae1") + fields).ljust(512, b"\xff")
    return head + stream + directory.ljust(512, b"\0") + sectors


def test_an_excel_97_workbook():
    Path("t.xls").write_bytes(excel_97([["x", "w"], [2.5, "Łódź"], [3, "b"]]))
    table = table_of("t.xls", "x", "w")
    assert listed(table.numbers["x"]) == [2.5, 3] and table.words["w"].spellings == ["Łódź", "b"]


@pytest.mark.parametrize("name", ["t.xls", "t.xlsx", "t.ods", "t.parquet", "t.sav"])
def test_a_file_that_is_not_what_its_name_says_gets_a_message(name):
    Path(name).write_text("x\n1\n")
    with pytest.raises(DataError, match=name):
        table_of(name)


def test_rs_write_table():
    Path("t.txt").write_text('"x" "w"\n"1" 2.5 "a b"\n"p 2" NA "c"\n')
    table = table_of("t.txt", "x", "w")
    assert listed(table.numbers["x"]) == [2.5, None] and table.words["w"].spellings == ["a b", "c"]


def test_columns_that_differ_by_case_are_two():
    table = table_of(saved([list("bB"), [1, 2]]), "Bb")
    assert (table.numbers["b"][0], table.numbers["B"][0]) == (1, 2)


def test_the_limits_are_named_and_what_is_below_them_is_read():
    for ending in ("", "\n "):  # a line of spaces sends the file to Python's reader
        Path("t.csv").write_text(f"x,w\n1,{'a' * 140_000}\n2,b{ending}")
        assert listed(table_of("t.csv").numbers["x"]) == [1, 2]
    with pytest.raises(DataError, match="line 3: a cell is longer than the limit"):
        table_of(saved([list("xw"), [1, "a"], [2, "a" * (LONGEST_CELL + 1)]]))
    with pytest.raises(DataError, match="columns, over the limit"):
        table_of(saved([["x"] * (MOST_COLUMNS + 1)]))


@settings(max_examples=300)
@given(st.text('a1,,""\n\r ', max_size=24))
def test_pyarrow_and_pythons_reader_agree_on_cells_lines_and_refusals(monkeypatch, body):
    def outcome():
        try:
            sheet = open_sheet(Path("t.csv"), ["x", "y"])
        except DataError as error:
            return str(error)
        return sheet.lines.tolist(), [[cell.strip(" ") for cell in row] for row in sheet.rows()]

    Path("t.csv").write_bytes(f"x,y\n1,1\n{body}".encode())
    quick = outcome()
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "_by_arrow", lambda *_: None)
        assert quick == outcome()


LOCALES = [(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", " "), (",", "\u202f")]
COLUMN = st.tuples(
    st.integers(0, 4),
    st.sampled_from([999, 99_999, 10**9]),
    st.booleans(),
    st.sampled_from(["", "%"]),
)


@settings(max_examples=250)
@given(
    st.data(),
    st.lists(COLUMN, min_size=1, max_size=3),
    st.sampled_from(LOCALES),
    st.sampled_from(delimited.DELIMITERS),
    st.sampled_from(["", "NA", ".", "?", "#N/A"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["Export of 2024"], []]]),
    st.booleans(),
)
def test_any_table_in_any_locale_gives_its_numbers_or_a_refusal(
    data, columns, locale, delimiter, blank, encoding, quoting, title, declared
):
    (point, group), count = locale, data.draw(st.integers(1, 6))
    names, cells, values = "xyz"[: len(columns)], [], []
    for places, reach, padded, unit in columns:
        draws = st.lists(st.none() | st.integers(-reach, reach), min_size=count, max_size=count)
        numbers = [n if n is None else Decimal(n).scaleb(-places) for n in data.draw(draws)]
        marks = str.maketrans({".": point, ",": group})
        shown = (n if n is None or padded else n.normalize() for n in numbers)
        cells.append([blank if n is None else f"{n:,f}".translate(marks) + unit for n in shown])
        values.append([n if n is None else float(n) for n in numbers])
    # Outside files with semicolons, a lone 1.234 is a decimal, as the manual says.
    declared |= group == "." and delimiter != ";" and "," not in "".join(map("".join, cells))
    rows = [*title, ["id", *names], *zip(range(count), *cells, strict=True)]
    file = saved(rows, "t.csv", delimiter, encoding, quoting=quoting)
    try:
        table = table_of(file, names, decimal=point if declared else None)
    except DataError as error:
        event("refused")
        assert not declared and "data.decimal" in str(error)
    else:
        assert [listed(table.numbers[name]) for name in names] == values


@pytest.mark.parametrize(
    ("delimiter", "other", "cell", "decimal"),
    [(",", "1,2", "1,234", "."), (";", "401.9", "1.234", ","), ("\t", "401.9", "3.420", ",")],
)
def test_a_code_in_another_column_does_not_make_a_thousand_a_decimal(
    delimiter, other, cell, decimal
):
    file = saved([list("xy"), [cell, other], [950, 2]], delimiter=delimiter)
    with pytest.raises(DataError, match="is ambiguous"):
        table_of(file, "xy")
    thousand = int(cell[0] + cell[2:])
    assert listed(table_of(file, "xy", decimal=decimal).numbers["x"]) == [thousand, 950]


@pytest.mark.parametrize("rows", [[["1.234", 1], [2.5, 2]], [["1.234", 2.5], [7, 2]]])
def test_another_sites_decimal_mark_yields_to_a_file_that_shows_its_own(rows):
    assert table_of(saved([list("xy"), *rows]), "xy", decimal=",").numbers["x"][0] == 1.234


def test_a_row_of_means_is_told_by_its_extra_decimals():
    body = np.column_stack([BODY[:, 0].round(), BODY[:, 1] > 50])
    assert len(table_of(saved([list("xy"), *body, body.mean(0).round(1)]), "xy")) == len(body)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([1, 40, 998, 999], 999),
        ([1, 2, 7, 77, 88], 88),
        ([-9, -8, 0, 3], -9),
        ([-9, -8, -2, 3], None),
        ([60, 98, 99], None),
    ],
)
def test_codes_for_missing_values_are_suspected_also_in_pairs(values, code):
    assert suspected_code(np.array([*values, np.nan])) == code
