"""The tables of SPSS, Stata and SAS, read by pyreadstat. Their missing codes become blanks."""

from collections.abc import Mapping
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


def read_package(path: Path, reading: Reading) -> Sheet:
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"{path} needs the extra stats: pip install '.[stats]'. Or export it as CSV."
        ) from None

    refuse_if_large(path, path.stat().st_size)
    read = getattr(pyreadstat, READERS[path.suffix.lower()])
    try:
        _, about = read(str(path), metadataonly=True, output_format="dict")
        refuse_if_many_cells(path, about.number_rows or 0, len(about.column_names))
        values, about = read(str(path), output_format="dict")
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
        notes=(f"As categories, the codes of {names} count as their labels.",) if labelled else (),
        value_labels=labelled,
    )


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
