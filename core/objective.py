"""A user's own objective."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Objective:
    """A loss to lower, and the metrics to report beside it.

    Args:
        loss: Maps the model's whole output and the batch to a scalar tensor, a mean over rows.
        metrics: Functions of the same two arguments, each giving a mean over rows.
        lower_is_better: The metrics whose worst value is the highest.
        outputs: The width of this objective's head in a built-in model; 0 asks for no head.
    """

    loss: Callable[[Any, Any], Any]
    metrics: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    lower_is_better: Collection[str] = ()
    outputs: int = 1
