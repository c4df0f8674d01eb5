"""The running average of the Gram matrix, which steadies the weights of a weights-first run.

Each function takes what it remembered, and returns a matrix and what to remember next.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .minnorm import Floats

Memory = Mapping[str, Any]
MEMORY, NOISY_MEMORY = 0.7, 0.9


def smoothed(gram: Floats, memory: Memory) -> tuple[Floats, Memory]:
    """Add the new matrix at unit trace to 0.7 of the old sum, and rescale to the latest trace."""
    trace = float(gram.trace())
    total = MEMORY * np.array(memory.get("total", 0.0)) + gram / (trace or 1.0)
    return total * (trace / (float(total.trace()) or 1.0)), {"total": total.tolist()}


def denoised(gram: Floats, variances: Floats, size: int, memory: Memory) -> tuple[Floats, Memory]:
    """Estimate the Gram matrix of sketches of this `size`, whose entries have noise of `variances`.

    Noise adds to the diagonal. Taking that off leaves an estimate that jumps about, so it is
    averaged, made positive, and given a ridge as large as its remaining error.
    """
    total = NOISY_MEMORY * np.array(memory.get("total", 0.0)) + gram - np.diag(size * variances)
    weight = NOISY_MEMORY * memory.get("weight", 0.0) + 1
    squares = NOISY_MEMORY**2 * memory.get("squares", 0.0) + 1
    values, vectors = np.linalg.eigh(total / weight)
    ridge = 2 * variances * np.sqrt(2 * size * squares) / weight
    estimate = (vectors * values.clip(0)) @ vectors.T + np.diag(ridge)
    return estimate, {"total": total.tolist(), "weight": weight, "squares": squares}
