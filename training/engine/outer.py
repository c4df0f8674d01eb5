"""A weight's gradient as a product that is never worked out, but added in place."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Outer:
    """For each lane, the sum over rows of the outer product of a layer's slopes and its inputs."""

    slopes: Tensor
    inputs: Tensor

    def to_dense(self) -> Tensor:
        return self.slopes.mT.bmm(self.inputs)


Gradients = Sequence[Tensor | Outer | None]
"""One per parameter; None for a parameter that the loss does not reach."""


def add_scaled(total: Tensor, gradient: Tensor | Outer, factor: Tensor | float) -> Tensor:
    if isinstance(factor, Tensor):
        return total.addcmul_(gradient.to_dense(), factor)
    if not isinstance(gradient, Outer):
        return total.add_(gradient, alpha=factor)
    if total.is_contiguous():
        return total.baddbmm_(gradient.slopes.mT, gradient.inputs, alpha=factor)
    return total.mT.baddbmm_(gradient.inputs.mT, gradient.slopes, alpha=factor).mT


def scaled(gradient: Tensor | Outer, factor: Tensor | float) -> Tensor | Outer:
    if not isinstance(factor, Tensor) and factor == 1:
        return gradient
    if isinstance(gradient, Outer):
        by_row = factor.mT if isinstance(factor, Tensor) else factor
        return Outer(gradient.slopes * by_row, gradient.inputs)
    return gradient * factor


def added(first: Tensor | Outer | None, second: Tensor | Outer | None) -> Tensor | Outer | None:
    """Add two gradients of one parameter. Either is None if its loss does not reach that."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, Outer) or isinstance(second, Outer):
        return first.to_dense() + second.to_dense()
    return second + first if first.is_sparse else first + second
