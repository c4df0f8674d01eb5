"""Between Arrow's arrays and numpy's. pyarrow's own conversions import pandas, which is slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Index = NDArray[np.int64]
Flags = NDArray[np.bool_]


def values_of(array: Any, kind: DTypeLike) -> NDArray[Any]:
    """Return a view of an array of numbers of that kind. A null's value is arbitrary."""
    return np.frombuffer(array.buffers()[1], kind, array.offset + len(array))[array.offset :]


def flags(mask: Any) -> Flags:
    """Convert a mask without nulls."""
    return values_of(mask.cast(pa.uint8()), np.bool_)


def floats_of(array: Any) -> NDArray[np.float64]:
    """Return a view of floats, after writing NaN into the place of each null."""
    values = values_of(array, np.float64)
    values[flags(array.is_null())] = np.nan
    return values


def bitmap(chosen: Flags) -> pa.Buffer:
    return pa.py_buffer(np.packbits(chosen, bitorder="little"))


def texts(words: Sequence[str]) -> Any:
    letters = [word.encode() for word in words]
    ends = np.cumsum([0, *map(len, letters)], dtype=np.int64)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(letters))]
    return pa.Array.from_buffers(pa.large_string(), len(words), buffers)


def as_arrow(numbers: NDArray[Any]) -> Any:
    kind, values = pa.from_numpy_dtype(numbers.dtype), pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(kind, len(numbers), [None, values])
