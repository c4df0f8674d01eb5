"""A user's own objective."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metric:
    """A metric of a client's whole split, for one that is no mean over rows, such as F1 or AUC.

    Args:
        collect: Maps the model's output and the batch to a tuple of tensors with a row each.
        compute: Gets each of those tensors joined over the split, and returns a number.
    """

    collect: Callable[[Any, Any], Any]
    compute: Callable[..., Any]


@dataclass(frozen=True)
class Objective:
    """A loss to lower, and the metrics to report beside it.

    Args:
        loss: Maps the model's whole output and the batch to a scalar tensor, a mean over rows.
        metrics: Functions of the same two arguments, each giving a mean over rows, or `Metric`s.
        lower_is_better: The metrics whose worst value is the highest.
        outputs: The width of this objective's head in a built-in model; 0 asks for no head.
        penalty: Maps the model in training to a scalar tensor, which is added to the loss.
    """

    loss: Callable[[Any, Any], Any]
    metrics: Mapping[str, Callable[[Any, Any], Any] | Metric] = field(default_factory=dict)
    lower_is_better: Collection[str] = ()
    outputs: int = 1
    penalty: Callable[[Any], Any] | None = None
