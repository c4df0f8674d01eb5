"""Several rows' gradients of one parameter tensor, in forms that need not spell them out.

The first axis of each tensor here runs over the rows. Only `add_weighted` mixes rows, and
`pooled` those of one unit. Norms and sums are taken of the same numbers, and both in float64.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

CANCELLATION = 2.0**-30
"""What is added to the squared norm of a sum of terms, as a share of (Σ ‖term‖)².

Large terms may cancel to nearly nothing. This is more than float64 can then lose, in the norm or
in the clipped sum, with up to four million terms and features.
"""
LEAST_NORM = 1e-140
"""A shorter vector counts as this long, since its squares may underflow."""


class RowGradients(ABC):
    """Each row's gradient of one tensor."""

    @abstractmethod
    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each tensor that has an axis of rows."""

    @abstractmethod
    def explicit(self) -> Tensor:
        """Form the gradients, with the shape (rows, the tensor's size)."""

    @abstractmethod
    def pooled(self, size: int) -> "RowGradients":
        """Sum each `size` rows in turn, and return them in float64, in the cheapest form."""

    @abstractmethod
    def squared_norms(self) -> Tensor:
        """Return for each `pooled` row its squared norm, or a little more."""

    @abstractmethod
    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add Σ weight × gradient over the `pooled` rows to `total`, which is flat."""

    def select(self, rows: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[rows])


Gradients = dict[int, RowGradients]
"""By the tensor's place among the parameters. A tensor that is left out has a gradient of 0."""


@dataclass(frozen=True)
class Explicit(RowGradients):
    """The gradients themselves, with the shape (rows, the tensor's size)."""

    values: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=function(self.values))

    def explicit(self) -> Tensor:
        return self.values

    def pooled(self, size: int) -> RowGradients:
        values = self.values.double()
        if size > 1:
            values = values.unflatten(0, (-1, size)).sum(1)
        return Explicit(values)

    def squared_norms(self) -> Tensor:
        return _norms(self.values).square()

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        total.addmv_(self.values.T, weights)


@dataclass(frozen=True)
class OuterProducts(RowGradients):
    """A weight's gradients Σ δ aᵀ, summed over the positions at which a row used the weight.

    `inputs` holds the a, as (rows, positions, in), and `output_gradients` the δ, as
    (rows, positions, out). For one position the norm is ‖δ‖ ‖a‖ (Goodfellow, 2015). For more, it
    follows from the two Gram matrices, as in ghost clipping (Li et al., 2022).
    """

    inputs: Tensor
    output_gradients: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        inputs = function(self.inputs)
        return replace(self, inputs=inputs, output_gradients=function(self.output_gradients))

    def explicit(self) -> Tensor:
        return torch.bmm(self.output_gradients.mT, self.inputs).flatten(1)

    def pooled(self, size: int) -> RowGradients:
        inputs = _join_positions(self.inputs, size)
        units = OuterProducts(inputs, _join_positions(self.output_gradients, size))
        if units.is_compact:
            return OuterProducts(units.inputs.double(), units.output_gradients.double())
        return Explicit(units.explicit().double())

    @property
    def is_compact(self) -> bool:
        """Whether the factors are so much smaller than their product that it pays to keep them."""
        _, positions, width_in = self.inputs.shape
        width_out = self.output_gradients.shape[2]
        return positions == 1 or 4 * positions * (width_in + width_out) <= width_in * width_out

    def squared_norms(self) -> Tensor:
        term_norms = _norms(self.inputs) * _norms(self.output_gradients)
        upper_bound = term_norms.sum(1).square()
        if self.inputs.shape[1] == 1:
            return upper_bound
        input_gram = self.inputs @ self.inputs.mT
        output_gram = self.output_gradients @ self.output_gradients.mT
        return (input_gram * output_gram).sum((1, 2)) + CANCELLATION * upper_bound

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        weighted = (self.output_gradients * weights[:, None, None]).flatten(0, 1)
        inputs = self.inputs.flatten(0, 1)
        total.view(weighted.shape[1], inputs.shape[1]).addmm_(weighted.T, inputs)


@dataclass(frozen=True)
class Lookups(RowGradients):
    """The gradients of an embedding with so many `entries`.

    `indices` is (rows, positions), and `output_gradients` is (rows, positions, width).
    """

    indices: Tensor
    output_gradients: Tensor
    entries: int

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        indices = function(self.indices)
        return replace(self, indices=indices, output_gradients=function(self.output_gradients))

    def explicit(self) -> Tensor:
        return self._summed_at(self.indices, self.entries).flatten(1)

    def pooled(self, size: int) -> RowGradients:
        """Also sum the positions of one entry, so that no two terms of a row can cancel."""
        units = self.map(lambda tensor: _join_positions(tensor, size))
        units = replace(units, output_gradients=units.output_gradients.double())
        indices = units.indices.contiguous()
        ordered = indices.sort(1).values
        first_places = torch.searchsorted(ordered, indices)
        return Lookups(ordered, units._summed_at(first_places, ordered.shape[1]), self.entries)

    def squared_norms(self) -> Tensor:
        return _norms(self.output_gradients.flatten(1)).square()

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        weighted = (self.output_gradients * weights[:, None, None]).flatten(0, 1)
        table = total.view(self.entries, weighted.shape[1])
        table.index_add_(0, self.indices.flatten(), weighted)

    def _summed_at(self, places: Tensor, count: int) -> Tensor:
        """Sum each row's positions into `count` places of its own."""
        rows, _, width = self.output_gradients.shape
        sums = self.output_gradients.new_zeros(rows, count, width)
        spread = places[:, :, None].expand_as(self.output_gradients)
        return sums.scatter_add_(1, spread, self.output_gradients)


def sum_by_tensor(terms: Mapping[int, Sequence[RowGradients]]) -> Gradients:
    """Add up each tensor's terms, of which a weight has one for each use."""
    return {at: _sum_of(own) for at, own in terms.items()}


def numbers_in(gradients: Gradients) -> int:
    """Count the numbers that these gradients hold, as given and as they are clipped."""
    forms = [*gradients.values(), *(gradient.pooled(1) for gradient in gradients.values())]
    tensors = [part for form in forms for part in vars(form).values() if isinstance(part, Tensor)]
    return sum(tensor.numel() for tensor in tensors)


def _sum_of(terms: Sequence[RowGradients]) -> RowGradients:
    if len(terms) == 1:
        return terms[0]
    products = [term for term in terms if isinstance(term, OuterProducts)]
    if len(products) == len(terms):
        inputs = torch.cat([term.inputs for term in products], 1)
        return OuterProducts(inputs, torch.cat([term.output_gradients for term in products], 1))
    lookups = [term for term in terms if isinstance(term, Lookups)]
    if len(lookups) == len(terms):
        indices = torch.cat([term.indices for term in lookups], 1)
        output_gradients = torch.cat([term.output_gradients for term in lookups], 1)
        return Lookups(indices, output_gradients, lookups[0].entries)
    total = terms[0].explicit()
    for term in terms[1:]:
        total = total + term.explicit()
    return Explicit(total)


def _join_positions(tensor: Tensor, size: int) -> Tensor:
    """Make one row of each `size` rows, with all their positions."""
    if size == 1:
        return tensor
    return torch.unflatten(tensor, 0, (-1, size)).flatten(1, 2)


def _norms(vectors: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return norms.clamp_(min=LEAST_NORM)
