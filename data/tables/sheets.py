"""Opening a table, whichever kind of file holds it."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedpareto.core.errors import DataError, suggest
from fedpareto.core.spelling import matching

from .cells import Reading, Sheet, refuse_if_large, refuse_if_wide
from .delimited import read_delimited
from .headers import Wanted

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
MOST_PARQUET_CELLS = 250_000_000
_PACKAGES = {".sav": "SPSS", ".dta": "Stata", ".sas7bdat": "SAS", ".xpt": "SAS", ".rds": "R"}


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
    if suffix in _PACKAGES:
        raise DataError(f"{path} is in {_PACKAGES[suffix]}'s own format. Export it as CSV.")
    try:
        if suffix in WORKBOOKS:
            from .workbooks import read_workbook

            sheet = read_workbook(path, wanted, reading)
        elif suffix in PARQUET:
            sheet = _read_parquet(path, reading)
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
    if not len(sheet.lines):
        raise DataError(f"{sheet.origin} has a header and no rows.")
    return sheet


def _read_parquet(path: Path, reading: Reading) -> Sheet:
    import pyarrow.parquet

    refuse_if_large(path, path.stat().st_size)
    path.open("rb").close()  # Python says more plainly why a file cannot be opened
    with pa.OSFile(os.fsencode(path)) as stream:  # a Python stream could abort the process at exit
        file = pyarrow.parquet.ParquetFile(stream)
        refuse_if_wide(path, file.metadata.num_columns)
        cells = file.metadata.num_rows * file.metadata.num_columns
        if cells > MOST_PARQUET_CELLS:
            raise DataError(
                f"{path} holds {cells:,} cells, over the limit of {MOST_PARQUET_CELLS:,}. Leave "
                "out unused columns, or load it through data.factory."
            )
        table = file.read()
    lines = np.arange(1, table.num_rows + 1)
    return Sheet(str(path), table.column_names, lines, table.columns, reading)
