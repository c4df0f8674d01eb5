"""The client's steps, in FMGDA (Yang et al., 2023) and in FedAvg and its relatives.

This is the only definition of a training step. Its tensors are one lane's, or have a leading
axis of lanes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedpareto.core.torch_private import copy_all

from .corrections import Corrections
from .lanes import Recipe
from .optimizers import GradientSource, Stepping, optimise
from .outer import add_scaled

LEAST_LR_TO_SUBTRACT = 1e-3
"""Dividing by a smaller rate would blow up the rounding of the weights."""


def descend(
    parameters: Sequence[Tensor],
    gradients_at: GradientSource,
    *,
    recipe: Recipe,
    stepping: Stepping,
    corrections: Corrections,
    totals: Sequence[Tensor] | None = None,
) -> None:
    """Take K steps in place: v ← v − η_L (∇F(v) + pull · (v − anchor) + shift).

    `totals` gains Δ, the sum of the gradients, and then nothing needs the last v. A stack takes
    that as (x⁰ − x^K)/η_L where it can, and so adds each gradient only once.
    """
    if not (stepping.is_plain or recipe.measures):
        optimise(
            parameters,
            gradients_at,
            recipe=recipe,
            stepping=stepping,
            corrections=corrections,
            totals=totals,
        )
        return
    if totals is not None and gradients_at.stacked and _may_subtract(recipe):
        with torch.no_grad():
            copy_all(totals, parameters)
        descend(parameters, gradients_at, recipe=recipe, stepping=stepping, corrections=corrections)
        for start, end in zip(totals, parameters, strict=True):
            start.sub_(end.detach()).div_(recipe.lr)
        return
    mixture = recipe.mixture
    for step in range(recipe.steps):
        gradients = gradients_at(step)
        with torch.no_grad():
            for at, (v, gradient) in enumerate(zip(parameters, gradients, strict=True)):
                lr = recipe.lr * (mixture.rates[at] if mixture else 1)
                if gradient is not None and stepping.weight_decay:
                    decay = stepping.weight_decay * (mixture.decays[at] if mixture else 1)
                    gradient = gradient.to_dense() + decay * v
                corrections.step(at, v, recipe.lr)
                if gradient is not None and totals is not None:
                    add_scaled(totals[at], gradient, 1)
                if gradient is not None and (totals is None or step + 1 < recipe.steps):
                    add_scaled(v, gradient, -lr)


def _may_subtract(recipe: Recipe) -> bool:
    return recipe.steps > 1 and recipe.lr >= LEAST_LR_TO_SUBTRACT and not recipe.measures
