"""A local update's correction, laid out as the tensors that a lane or a stack trains."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """What each step adds to the gradient of a parameter tensor v: pull · (v − anchor) + shift.

    Each list has an entry for each parameter tensor, or is empty. In a stack, `pulls` and `shifts`
    have a leading axis of lanes, and the pull of the first `unpulled` lanes is known to be 0.
    """

    anchors: Sequence[Tensor] = ()
    pulls: Sequence[Tensor] = ()
    shifts: Sequence[Tensor] = ()
    unpulled: int = 0

    def step(self, at: int, v: Tensor, lr: float) -> None:
        """Take the corrections' part of an SGD step on one parameter tensor, in place."""
        if self.anchors and self.unpulled:
            v[self.unpulled :].lerp_(self.anchors[at], lr * self.pulls[at][self.unpulled :])
        elif self.anchors:
            v.lerp_(self.anchors[at], lr * self.pulls[at])
        if self.shifts:
            v.sub_(self.shifts[at], alpha=lr)

    def corrected(self, at: int, v: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Add the corrections to a tensor's gradient, which is None if the loss misses it."""
        if self.anchors:
            gradient = _plus((v - self.anchors[at]) * self.pulls[at], gradient)
        if self.shifts:
            gradient = _plus(self.shifts[at].clone(), gradient)
        return gradient

    def loss(self, parameters: Sequence[Tensor]) -> Tensor | float:
        """Return the term of one lane's loss whose gradient the corrections are."""
        total: Tensor | float = 0.0
        for v, anchor, pull in zip(parameters, self.anchors, self.pulls, strict=False):
            total = total + pull / 2 * (v - anchor).abs().square().sum()
        for v, shift in zip(parameters, self.shifts, strict=False):
            total = total + torch.real(shift.conj() * v).sum()
        return total


def _plus(correction: Tensor, gradient: Tensor | None) -> Tensor:
    return correction if gradient is None else correction + gradient
