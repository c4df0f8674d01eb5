"""The small data sets that scikit-learn ships. Importing it would take longer than most runs."""

from importlib.metadata import distribution

import numpy as np
from numpy.typing import NDArray


def read_bundled(name: str, skip: int = 0) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the features and the classes in a file, below its first `skip` lines."""
    file = distribution("scikit-learn").locate_file(f"sklearn/datasets/data/{name}")
    rows = np.loadtxt(str(file), delimiter=",", skiprows=skip)
    return rows[:, :-1], rows[:, -1].astype(np.int64)
