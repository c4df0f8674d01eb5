"""How the server steps along a direction. The state is explicit, so that it can be checkpointed."""

from collections.abc import Mapping
from typing import Literal

from fedpareto.core.tensors import Tensor

Optimizer = Literal["sgd", "momentum", "adam"]

MOMENTUM, SECOND_MOMENTUM, EPSILON = 0.9, 0.999, 1e-8


def precondition(
    optimizer: Optimizer, gradient: Tensor, moments: Mapping[str, Tensor], round: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the step for a rate of 1, and the next moments, as torch's SGD and Adam would."""
    if optimizer == "sgd":
        return gradient, {}
    if optimizer == "momentum":
        velocity = gradient + MOMENTUM * moments.get("first", 0)
        return velocity, {"first": velocity}
    first = (1 - MOMENTUM) * gradient + MOMENTUM * moments.get("first", 0)
    second = (1 - SECOND_MOMENTUM) * gradient.square() + SECOND_MOMENTUM * moments.get("second", 0)
    spread = (second / (1 - SECOND_MOMENTUM**round)).sqrt() + EPSILON
    return first / (1 - MOMENTUM**round) / spread, {"first": first, "second": second}
