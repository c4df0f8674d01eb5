"""Steps that the digit sources share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.data.rows import Index, labelled_store
from fedpareto.objectives.kinds import classifier_spec

from .pooled import Pool

DIGITS = [str(digit) for digit in range(10)]


def overlay(
    left: NDArray[Any], right: NDArray[Any], canvas: tuple[int, int], offset: tuple[int, int]
) -> NDArray[Any]:
    """Put one image at the canvas's corner and the other at an offset, joined by maximum."""
    count, height, width = left.shape
    joined = np.zeros((count, *canvas), left.dtype)
    joined[:, :height, :width] = left
    window = joined[:, offset[0] : offset[0] + height, offset[1] : offset[1] + width]
    np.maximum(window, right, out=window)
    return joined


def standardised(images: NDArray[Any], train_rows: int, *, by_pixel: bool = False) -> NDArray[Any]:
    """Scale grey images by their training rows, and give them a channel axis."""
    x = images.astype(np.float32, copy=False)[:, None]
    train = x[:train_rows]
    x -= train.mean(0, np.float64) if by_pixel else train.mean(dtype=np.float64)
    variance = np.einsum("i...,i...->...", train, train, dtype=np.float64) / train_rows
    x /= np.sqrt(variance if by_pixel else variance.mean()).astype(np.float32) + 1e-3
    return x


def ten_class_pool(x: NDArray[Any], labels: Mapping[str, Index], train_rows: int) -> Pool:
    """Skewed partitions go by the first objective's class."""
    objectives = [classifier_spec(name, DIGITS) for name in labels]
    return Pool(labelled_store(x, labels), objectives, train_rows, next(iter(labels.values())))
