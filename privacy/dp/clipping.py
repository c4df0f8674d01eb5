"""Clipping each unit's gradient and summing them, tensor by tensor."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.layout import Segment

from .row_gradients import Gradients, RowGradients
from .units import Units, clip_factors, clipped_sum


class ClippedSum:
    """A running sum of units' mean gradients, in float64.

    Each is scaled by a factor for each tensor, and then clipped to the bound.
    """

    def __init__(
        self, segment: Segment, *, factors: Sequence[float], bound: float, device: torch.device
    ) -> None:
        self.total = torch.zeros(segment.size, dtype=torch.float64, device=device)
        self._sizes = segment.sizes
        self._parts = self.total.split_with_sizes(segment.sizes)
        self._factors = factors
        self._bound = bound

    def add(self, gradients: Gradients, units: Units) -> Units:
        """Add the units whose rows these are. Leave out and return those that are not finite."""
        is_finite = []
        for size, rows in units.runs():
            run = gradients
            if rows != slice(0, len(units.index)):
                run = {at: gradient.select(rows) for at, gradient in gradients.items()}
            pooled = {at: gradient.pooled(size) for at, gradient in run.items()}
            count = (rows.stop - rows.start) // size
            is_finite.append(self._add_sums(pooled, size=size, count=count))
        return units.where(~np.concatenate(is_finite))

    def add_means(self, means: Tensor) -> None:
        """Add whole gradients, of the shape (units, parameters). They are overwritten."""
        for part, factor in zip(means.split(self._sizes, 1), self._factors, strict=True):
            if factor != 1:
                part.mul_(factor)
        self.total += clipped_sum(means, self._bound)

    def _add_sums(self, sums: Gradients, *, size: int, count: int) -> NDArray[np.bool_]:
        """Add `count` units of `size` rows each, and say which of them were finite."""
        squares = self.total.new_zeros(count)
        for at, gradient in sums.items():
            factor = self._factors[at]
            squares.add_(gradient.squared_norms(), alpha=factor * factor)
        weights = clip_factors(squares.sqrt(), size * self._bound)
        is_finite: NDArray[np.bool_] = np.isfinite(squares.cpu().numpy())
        if not is_finite.all():  # a weight of 0 would not remove a NaN
            kept = squares.isfinite()
            weights = weights[kept]
            sums = {at: gradient.select(kept) for at, gradient in sums.items()}
        for at, gradient in sums.items():
            gradient.add_weighted(self._parts[at], weights * (self._factors[at] / size))
        return is_finite


def without_nan_rows(gradients: Gradients) -> Gradients:
    """Set to 0 the whole gradient of each row that has a NaN in it."""
    if not gradients:
        return gradients
    squares = [gradient.pooled(1).squared_norms() for gradient in gradients.values()]
    has_nan = torch.stack(squares).isnan().any(0)
    return {at: _zeroed(gradient, has_nan) for at, gradient in gradients.items()}


def _zeroed(gradient: RowGradients, rows: Tensor) -> RowGradients:
    def zero(tensor: Tensor) -> Tensor:
        return tensor.masked_fill(rows.view(-1, *[1] * (tensor.dim() - 1)), 0)

    return gradient.map(zero)
