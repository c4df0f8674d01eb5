"""A client's part of Σ λ_s f_s, in the one lane of a weights-first round.

A client's `coverage` gives, for each objective that it holds, the share of its rows with a label.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.training.engine.lanes import Mixture

from .holdings import Reach

LEAST_WEIGHT = 1e-12
"""One backward pass serves the heads too, so no objective's weight may be exactly 0."""


def mixture_of(request: Train, coverage: Mapping[str, float], reach: Reach) -> Mixture:
    """Shared parameters step on the weighted loss at η, and each head on its own loss at η_L."""
    mix = request.mix
    assert mix is not None
    weights, head_rates = {}, {}
    for name, share in coverage.items():
        weight, head_rates[name] = mix.coefficients.get(name, (0.0, 1.0))
        if mix.by_rows:
            weight *= share
        weights[name] = math.copysign(max(abs(weight), LEAST_WEIGHT), weight)
    gradients, decays, rates = [], [], []
    for at, is_head in enumerate(request.task_specific):
        names = [name for name in coverage if at in reach[name]]
        if is_head and names:
            gradients.append(1 / weights[names[0]])
            decays.append(1.0)
            rates.append(head_rates[names[0]])
        else:
            gradients.append(1.0)
            decays.append(sum(weights[name] for name in names))
            rates.append(mix.shared_lr / request.lr)
    return Mixture(
        weights=tuple(weights.values()),
        gradients=tuple(gradients),
        decays=tuple(decays),
        rates=tuple(rates),
    )


def weigh_heads(
    changes: Sequence[Tensor], request: Train, *, coverage: Mapping[str, float], reach: Reach
) -> None:
    """Scale each head's change in place, so that a mean by rows is one by labelled rows."""
    for name, share in coverage.items():
        for at in reach[name]:
            if request.task_specific[at]:
                changes[at].mul_(share)
