"""The tables of SPSS, Stata and SAS, read by pyreadstat. Their missing codes become blanks."""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedpareto.core.errors import DataError, listing
from fedpareto.core.spelling import normalized_name, tidy

from .cells import Sheet, refuse_if_large, refuse_if_many_cells
from .reading import Reading

READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_CATALOG = ".sas7bcat"
_WITHIN_THE_CALENDAR = 700_000
"""No smaller number is beyond the years 1 to 9999, in any package's unit."""
_TIME = re.compile(r"(D?TIME|HHMM|TOD|TIMEAMPM|\w+8601TM)[\d.]*|%tcHH:MM(:SS)?")
_DATE_AND_TIME = re.compile(r"(DATETIME|YMDHMS|\w+AMPM|\w+8601D[TN])[\d.]*|%t[cC]")


def read_package(path: Path, reading: Reading) -> Sheet:
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"{path} needs the extra stats: pip install '.[stats]'. Or export it as CSV."
        ) from None

    refuse_if_large(path, path.stat().st_size)
    reader = READERS[path.suffix.lower()]
    read = partial(getattr(pyreadstat, reader), str(path), output_format="dict")
    lost: dict[str, list[int]] = {}
    try:
        _, about = read(metadataonly=True)
        refuse_if_many_cells(path, about.number_rows or 0, len(about.column_names))
        try:
            values, about = read()
        except OverflowError:
            values, lost = _without_far_dates(read, reader)
        labels = about.variable_value_labels | _from_catalogs(path, about)
        columns = [_column(own, about.readstat_variable_types[n]) for n, own in values.items()]
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise DataError(f"Cannot read {path}: {error}. Export it as CSV.") from error

    header = list(values)
    labelled = {at: _told_apart(labels[name]) for at, name in enumerate(header) if name in labels}
    names = listing(header[at] for at in labelled)
    return Sheet(
        origin=str(path),
        header=header,
        lines=np.arange(1, len(columns[0]) + 1 if columns else 1),
        columns=columns,
        reading=reading,
        gaps={
            header.index(name): f"line {listing(lines, 3)} holds a date beyond the calendar"
            for name, lines in lost.items()
        },
        notes=(f"As categories, the codes of {names} count as their labels.",) if labelled else (),
        value_labels=labelled,
    )


def _without_far_dates(
    read: Callable[..., Any], reader: str
) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Return the columns, and the lines in which some have a date that is left blank.

    pyreadstat gives up a whole file for one such date, so those columns are converted here.
    """
    values, about = read(disable_datetime_conversion=True)
    lost = {}
    for name, numbers in values.items():
        if not any(isinstance(n, int | float) and abs(n) > _WITHIN_THE_CALENDAR for n in numbers):
            continue
        try:
            read(usecols=[name])
        except OverflowError:
            form = about.original_variable_types[name]
            values[name] = [None if n is None else _moment(n, form, reader) for n in numbers]
            pairs = enumerate(zip(numbers, values[name], strict=True), 1)
            lost[name] = [line for line, (n, own) in pairs if n is not None and own is None]
    others = [name for name in values if name not in lost]
    return values | (read(usecols=others)[0] if others else {}), lost


def _moment(number: float, form: str, reader: str) -> date | time | None:
    """SPSS counts seconds. SAS and Stata count days, or with a clock seconds and milliseconds."""
    is_time, has_clock = _TIME.fullmatch(form), _DATE_AND_TIME.fullmatch(form)
    try:
        if reader == "read_sav":
            moment = datetime(1582, 10, 14) + timedelta(seconds=number)
        elif is_time or has_clock:
            seconds = number / 1000 if reader == "read_dta" else number
            moment = datetime(1960, 1, 1) + timedelta(seconds=seconds)
        else:
            moment = datetime(1960, 1, 1) + timedelta(days=int(number))
    except (OverflowError, ValueError):
        return None
    return moment.time() if is_time else moment if has_clock else moment.date()


def _column(values: Any, stored_as: str) -> Any:
    """A Stata float has single precision, in which 0.1 is still 0.1."""
    column = pa.array(values, pa.float32() if stored_as == "float" else None, from_pandas=True)
    return pa.chunked_array([column])


def _from_catalogs(path: Path, about: Any) -> dict[str, dict[Any, str]]:
    """SAS keeps its value labels in a catalog beside the table."""
    import pyreadstat

    catalogs = [path.with_suffix(_CATALOG), path.with_name(f"formats{_CATALOG}")]
    catalog = next(filter(Path.is_file, catalogs), None)
    if path.suffix.lower() != ".sas7bdat" or catalog is None:
        return {}
    formats = pyreadstat.read_sas7bcat(str(catalog), output_format="dict")[1].value_labels
    return {name: formats[own] for name, own in about.variable_to_label.items() if own in formats}


def _told_apart(labels: Mapping[Any, str]) -> dict[str, str]:
    """Key the labels by their codes as text. Two codes with one label stay two."""
    names = [normalized_name(label) for label in labels.values()]
    return {
        tidy(str(code)): label if names.count(name) == 1 else f"{label} ({tidy(str(code))})"
        for (code, label), name in zip(labels.items(), names, strict=True)
        if name
    }
