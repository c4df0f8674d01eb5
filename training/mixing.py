"""A client's part of Σ λ_s f_s, in the one lane of a weights-first round."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.training.engine.lanes import Mixture

from .splits import ClientSplits

Reach = Mapping[str, Sequence[int]]
"""The parameter tensors in each objective's autograd graph."""

LEAST_WEIGHT = 1e-12
"""One backward pass serves the heads too, so no objective's weight may be exactly 0."""


def mixture_of(request: Train, splits: ClientSplits, reach: Reach) -> Mixture:
    """Shared parameters step on the weighted loss at η, and each head on its own loss at η_L."""
    assert request.mix is not None
    weights, own = {}, {}
    for name in splits.objectives:
        shared, own[name] = request.mix.coefficients.get(name, (0.0, 1.0))
        weight = shared * _coverage(request, splits, name)
        weights[name] = math.copysign(max(abs(weight), LEAST_WEIGHT), weight)
    slots = []
    for at, is_head in enumerate(request.task_specific):
        names = [name for name in splits.objectives if at in reach[name]]
        if is_head and names:
            slots.append((1 / weights[names[0]], 1.0, own[names[0]]))
        else:
            slots.append(
                (1.0, sum(map(weights.__getitem__, names)), request.mix.shared_lr / request.lr)
            )
    return Mixture(tuple(weights.values()), *zip(*slots, strict=True))


def weigh_heads(
    changes: Sequence[Tensor], request: Train, splits: ClientSplits, reach: Reach
) -> None:
    """Scale each head's change in place, so that a mean by rows is one by labelled rows."""
    for name in splits.objectives:
        if (coverage := _coverage(request, splits, name)) < 1:
            for at in filter(request.task_specific.__getitem__, reach[name]):
                changes[at].mul_(coverage)


def _coverage(request: Train, splits: ClientSplits, objective: str) -> float:
    by_rows = request.mix is not None and request.mix.by_rows
    return len(splits.by_objective[objective]) / len(splits.train) if by_rows else 1.0
