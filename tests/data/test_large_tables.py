"""The short cuts for a large table give what the plain way gives."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from fedpareto import Experiment
from fedpareto.core.errors import DataError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.tables import delimited, numbers, ramps, splitting, threads
from fedpareto.data.tables.columns import read_columns
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import open_sheet
from fedpareto.data.tables.site import SiteTable, open_table

FILE = Path("t.csv")
ODD = ["", "NA", "-nan", "inf", "1e31", " ", "<0.5", "5.", "1.234", "1,234", " 2.5", "0x1F", "-9"]
ODD += ["0X1F", "+5", "007", "1.000", "1e3", "9007199254740993", "9223372036854775808"]
LAST_ROWS = [
    *(f"a;{cell};3;1" for cell in ODD),
    *(";;;", ";NA;NA;", "note;;;", "note;NA;;", "note;0;;", "Total;1;2;1", "a;1;2"),
]


def write(mark, blank, last, digits=2):
    values = np.random.default_rng(0).normal(50, 20, (120, 2))
    rows = [f"{'ab'[n % 2]};{x:.{digits}f};{z:.4f};{n % 3 % 2}" for n, (x, z) in enumerate(values)]
    text = "\n".join(["w;x;z;y", f"a;{blank};{blank};1", *rows, *rows[:9], last])
    FILE.write_text(text.translate(str.maketrans(".,", ",." if mark == "," else ".,")))


def outcome():
    data = {"source": "table", "features": ["w", "x", "z"], "categorical": ["w"]}
    data |= {
        "split": "stable",
        "missing": ["-9"] * ("-9" in FILE.read_text()),
        "files": {"a": FILE},
    }
    job = ClientJob.of(Experiment(data=data, objectives={"y": "binary"}))
    try:
        site = SiteTable(job, "a", table := open_table(FILE, job))
    except DataError as error:
        return str(error)
    values = [repr(column.tolist()) for column in (table.lines, site.test, *table.numbers.values())]
    return values, table.warnings, table.notes, site.summaries()


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("blank", ["", "NA"])
@pytest.mark.parametrize("digits", [0, 2])
def test_a_large_table_gives_the_numbers_warnings_and_errors_of_a_small_one(
    monkeypatch, mark, blank, digits
):
    for last in LAST_ROWS:
        write(mark, blank, last, digits)
        with monkeypatch.context() as patch:
            patch.setattr(delimited, "LARGE_BYTES", 0)
            patch.setattr(threads, "MANY_ROWS", 100)
            patch.setattr(splitting, "BLOCK_ROWS", 32)
            as_large = outcome()
        assert as_large == outcome(), last


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(("last", "whole"), [("1", {3: ""}), ("0.5", {})])
def test_a_large_tables_numbers_are_converted_as_they_are_read(monkeypatch, mark, last, whole):
    monkeypatch.setattr(delimited, "LARGE_BYTES", 0)
    write(mark, "NA", f"a;1;2;{last}")
    sheet = open_sheet(FILE, ["x", "z"], numeric=["x", "z", "y"])
    assert sheet.marks == {1: mark, 2: mark} | whole


def test_sorting_a_table_keeps_each_row_whole_also_if_a_column_has_two_names():
    FILE.write_text("site,y\nb,1\na,2\nb,3\nc,4\na,5\n")
    table = read_columns(open_sheet(FILE, ["y"]), ["y", "Y"], ["site"])
    table.sort_by("site")
    assert table.numbers["y"].tolist() == table.numbers["Y"].tolist() == [1, 3, 2, 5, 4]
    assert table.lines.tolist() == [2, 4, 3, 6, 5]
    assert table.words["site"].codes.tolist() == [0, 0, 1, 1, 2]


def test_blanking_a_code_leaves_a_parquet_files_cells_as_they_are():
    pyarrow.parquet.write_table(pa.table({"x": [1.5, -9.0, None]}), "t.parquet")
    sheet = open_sheet(Path("t.parquet"), ["x"], Reading(missing=["-9"]))
    np.testing.assert_equal(read_columns(sheet, ["x"], []).numbers["x"], [1.5, np.nan, np.nan])
    assert list(sheet.rows()) == [["1.5"], ["-9"], [""]]


def test_numbers_that_read_two_ways_are_told_as_the_pattern_tells_them():
    wholes, parts = ["", "0", "1", "01", "123", "1234"], ["1", "12", "123", "1234", "1e1", "e+1"]
    cells = [f"{s}{whole}.{part}" for s in ("", "+", "-") for whole in wholes for part in parts]
    found = numbers._reads_two_ways(pa.array(cells, pa.large_string()), ".")
    assert found.tolist() == [bool(re.match(numbers._TWO_WAYS, cell)) for cell in cells]


def test_a_histogram_by_borders_is_that_by_each_values_place():
    borders = ramps._borders()[1:-1]
    z = np.r_[borders, np.nextafter(borders, -np.inf), 0, -1e-17, 1e9, -1e9]
    assert ramps.histogram(z, None, 1) == ramps.histogram(z, np.arange(len(z)), 1)
