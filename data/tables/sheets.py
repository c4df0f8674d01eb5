"""Opening a table, whichever kind of file holds it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa

from fedpareto.core.errors import DataError, suggest
from fedpareto.core.spelling import matching

from .cells import Sheet
from .delimited import read_delimited
from .headers import Wanted, without_repeated_headers
from .packages import READERS, read_package
from .reading import Reading

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
_OF_R = (".rds", ".rdata", ".rda")
_MARKUP = re.compile(
    rb"\s*<(!doctype|html|head|body|meta|style|table|div|\?xml)|MIME-Version:", re.I
)


def open_sheet(
    path: Path,
    names: Sequence[str],
    reading: Reading | None = None,
    labels: Sequence[str] = (),
    numeric: Collection[str] = (),
) -> Sheet:
    """Read the table whose header holds the names or, without any, the likeliest table.

    `numeric` has the normalized names of columns that will be read only as numbers.
    """
    reading = reading or Reading()
    suffix = path.suffix.lower()
    optional = matching(reading.optional, names)
    wanted = Wanted(names, [name for name in names if name not in optional], labels)
    if suffix in _OF_R:
        raise DataError(f"{path} is in R's own format. Export it as CSV or Parquet.")
    try:
        _refuse_markup(path)
        if suffix in WORKBOOKS:
            from .workbooks import read_workbook

            sheet = read_workbook(path, wanted, reading)
        elif suffix in PARQUET:
            from .parquet import read_parquet

            sheet = read_parquet(path, reading)
        elif suffix in READERS:
            sheet = read_package(path, reading)
        else:
            sheet = read_delimited(path, wanted=wanted, reading=reading, numeric=numeric)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    for name in wanted.required:
        if sheet.find(name) is None:
            fault = (
                f"{sheet.origin} has no column {name!r}.{suggest(name, sheet.header)} A feature "
                "that a site does not record goes in data.optional."
            )
            raise DataError(" ".join([fault, *sheet.notes]))
    sheet = without_repeated_headers(sheet)
    if not len(sheet.lines):
        raise DataError(f"{sheet.origin} has a header and no rows.")
    return sheet


def _refuse_markup(path: Path) -> None:
    """Many systems export a web page under a spreadsheet's name."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(256).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    if _MARKUP.match(start):
        raise DataError(
            f"{path} is a web page (HTML) or XML, whatever its name says. Open it in a spreadsheet "
            "program, and save it as .xlsx or as CSV."
        )
