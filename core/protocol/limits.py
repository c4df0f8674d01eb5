"""What the checks of all replies share. docs/security.md states the limits."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .messages import BadMessage

LARGEST = 1e100
"""Far beyond float32's range, a sum or a square of the number would not be finite."""


class NotFinite(BadMessage):
    """A reply that would be sound but for its numbers, as when training has diverged."""

    def __init__(self) -> None:
        super().__init__("it holds numbers that are not finite")


def require(holds: bool, what: str) -> None:
    if not holds:
        raise BadMessage(f"its {what} do not fit the task")


def check_finite(values: Iterable[float]) -> None:
    if not all(abs(value) < LARGEST for value in values):
        raise NotFinite


def check_vector(vector: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if vector.shape != shape or vector.dtype != dtype:
        raise BadMessage(
            f"it has a {vector.dtype} vector of shape {tuple(vector.shape)}, where {dtype} of "
            f"shape {tuple(shape)} is due"
        )
    if vector.numel():
        check_finite(map(float, vector.aminmax()))  # one NaN spoils both


def finite_rows(updates: Tensor) -> NDArray[np.bool_]:
    """Flag the rows of many updates that would each pass the check.

    Float32 holds nothing finite that is too large, so there a finite sum clears a row.
    """
    finite: NDArray[np.bool_] = np.isfinite(updates.sum(1).numpy())
    if updates.dtype != torch.float32 or not finite.all():
        finite = updates.abs().amax(1).double().numpy() < LARGEST
    return finite
