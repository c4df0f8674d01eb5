"""Local steps other than plain SGD: momentum, clipping, AdamW, or the user's own optimiser."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedpareto.core.errors import DataError, UserError, blamed_on

from .corrections import Corrections
from .lanes import Recipe
from .outer import Gradients, Outer


class GradientSource(Protocol):
    """Gives a step's gradients, and then holds that step's `loss`."""

    stacked: bool
    loss: Tensor | float

    def __call__(self, step: int) -> Gradients: ...


@dataclass(frozen=True)
class Stepping:
    """How a gradient becomes a step.

    Sums of gradients are `inexact` where the parameters round more coarsely than their vector,
    where two share their memory, or where `forward` edits them.
    """

    weight_decay: float = 0.0
    optimizer: str | Callable[[list[Tensor], float], Any] = "sgd"
    momentum: float = 0.0
    clip: float | None = None
    inexact: bool = False

    @property
    def is_plain(self) -> bool:
        return self.optimizer == "sgd" and not (self.momentum or self.clip or self.inexact)

    @property
    def is_own(self) -> bool:
        return callable(self.optimizer)

    def build(self, parameters: list[Tensor], lr: float) -> Optimizer:
        """Weight decay is left to `optimise`, which knows what the loss reaches."""
        if not callable(self.optimizer):
            if self.optimizer == "adamw":
                return torch.optim.Adam(parameters, lr)
            return torch.optim.SGD(parameters, lr, self.momentum)
        with blamed_on("local.optimizer, called as f(parameters, lr),", DataError):
            made: Optimizer = self.optimizer(parameters, lr)
        if not hasattr(made, "param_groups"):
            raise UserError(
                f"local.optimizer must return a torch Optimizer, not a {type(made).__name__}."
            )
        for group in made.param_groups:
            if self.weight_decay and "weight_decay" in group:
                group["weight_decay"] = 0.0
        return made


def optimise(
    parameters: Sequence[Tensor],
    gradients_at: GradientSource,
    *,
    recipe: Recipe,
    stepping: Stepping,
    corrections: Corrections,
    totals: Sequence[Tensor] | None,
) -> None:
    """Take K steps with a fresh optimiser. `totals` gains Δ = (x⁰ − x^K)/η_L.

    As in a plain loop, corrections are part of the loss, and weight decay comes after clipping.
    """
    mixture, ones = recipe.mixture, [1.0] * len(parameters)
    rates = [recipe.lr * float(rate) for rate in (mixture.rates if mixture else ones)]
    decays = [stepping.weight_decay * float(f) for f in (mixture.decays if mixture else ones)]
    optimizers = [
        stepping.build([v for v, rate in zip(parameters, rates, strict=True) if rate == lr], lr)
        for lr in dict.fromkeys(rates)
    ]

    decoupled = stepping.optimizer == "adamw" or any(
        group.get("decoupled_weight_decay") for made in optimizers for group in made.param_groups
    )

    def set_gradients(step: int) -> None:
        found = gradients_at(step)
        with torch.no_grad():
            gradients = [_for_optimiser(gradient, stepping) for gradient in found]
            for at, v in enumerate(parameters):
                gradients[at] = corrections.corrected(at, v, gradients[at])
            if stepping.clip:
                gradients = _clipped(gradients, stepping.clip, stacked=gradients_at.stacked)
            for at, (v, gradient) in enumerate(zip(parameters, gradients, strict=True)):
                if gradient is not None and found[at] is not None and decays[at]:
                    if decoupled:
                        v.mul_(1 - rates[at] * decays[at])
                    else:
                        gradient = gradient.to_dense().add(v, alpha=decays[at])
                v.grad = gradient

    def closure(step: int) -> Tensor:
        set_gradients(step)
        with torch.no_grad():
            pairs = zip(parameters, decays, strict=True)
            decay_loss = sum(decay / 2 * v.abs().square().sum() for v, decay in pairs)
            return torch.as_tensor(gradients_at.loss + decay_loss + corrections.loss(parameters))

    searching = [optimizer for optimizer in optimizers if _needs_closure(optimizer)]
    starts = [v.detach().clone() for v in parameters] if totals is not None else []
    for step in range(recipe.steps):
        if not searching:
            set_gradients(step)
        for optimizer in optimizers:
            optimizer.step(partial(closure, step)) if searching else optimizer.step()  # type: ignore[arg-type]
    for total, start, v in zip(totals or (), starts, parameters, strict=False):
        total.add_((start.to(total.dtype) - v.detach()) / recipe.lr)
    for v in parameters:
        v.grad = None


def _for_optimiser(gradient: Tensor | Outer | None, stepping: Stepping) -> Tensor | None:
    """The user's own optimiser may want a sparse gradient as it is."""
    if gradient is None or (stepping.is_own and isinstance(gradient, Tensor)):
        return gradient
    return gradient.to_dense()


def _clipped(
    gradients: Sequence[Tensor | None], longest: float, *, stacked: bool
) -> list[Tensor | None]:
    """Shorten each lane's gradient as `clip_grad_norm_` does."""
    rows = (g.to_dense().reshape(len(g) if stacked else 1, -1) for g in gradients if g is not None)
    if not (norms := [torch.linalg.vector_norm(row, dim=1) for row in rows]):
        return list(gradients)
    factor = (longest / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp(max=1)
    return [
        g if g is None else g * (factor.view(-1, *[1] * (g.dim() - 1)) if stacked else factor[0])
        for g in gradients
    ]


def _needs_closure(optimizer: Optimizer) -> bool:
    """Such an optimiser, as L-BFGS is, evaluates the loss several times in a step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
