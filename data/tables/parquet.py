"""The table in a Parquet file. Each type keeps its meaning, or its column cannot be read."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from .cells import Sheet, has_other_bytes, refuse_if_large, refuse_if_many_cells
from .reading import Reading

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_TICKS_IN_A_DAY = {"s": 86_400.0, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def read_parquet(path: Path, reading: Reading) -> Sheet:
    refuse_if_large(path, path.stat().st_size)
    path.open("rb").close()  # Python says more plainly why a file cannot be opened
    with pa.OSFile(os.fsencode(path)) as stream:  # a Python stream could abort the process at exit
        file = pyarrow.parquet.ParquetFile(stream)
        refuse_if_many_cells(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    kept = [at for at, name in enumerate(table.column_names) if not _UNNAMED_INDEX.fullmatch(name)]
    table = table.select(kept)
    columns = [_in_days(own) if pa.types.is_duration(own.type) else own for own in table.columns]
    mended = [at for at, own in enumerate(columns) if reading.forgives and has_other_bytes(own)]
    for at in mended:
        columns[at] = pa.chunked_array(
            [list(map(_decoded, columns[at].to_pylist()))], pa.large_string()
        )
    return Sheet(
        origin=str(path),
        header=table.column_names,
        lines=np.arange(1, table.num_rows + 1),
        columns=columns,
        reading=reading,
        gaps=dict.fromkeys(mended, "a cell is not UTF-8"),
        notes=tuple(
            f"Column {field.name!r} holds durations, which are read as days."
            for field in table.schema
            if pa.types.is_duration(field.type)
        ),
        index=frozenset(at for at, name in enumerate(table.column_names) if name in index),
    )


def _decoded(cell: bytes | None) -> str | None:
    try:
        return None if cell is None else cell.decode()
    except UnicodeDecodeError:
        return None


def _in_days(durations: Any) -> Any:
    ticks = durations.cast(pa.int64()).cast(pa.float64(), safe=False)
    return pc.divide(ticks, _TICKS_IN_A_DAY[durations.type.unit])
