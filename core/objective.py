"""A user's own objective."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metric:
    """A metric of a client's whole split, for one that is no mean over rows, such as F1 or AUC.

    Args:
        collect: Called as `collect(output, batch)` for each batch, with the model's whole output.
            Returns a tensor of shape (rows, ...), or a tuple of such tensors.
        compute: Called once, with each of those tensors joined over the split and on the CPU.
            Returns a number. A client whose number is not finite reports none.

    The pooled figure is the mean of the clients' numbers, weighted by their rows.

    Example:
        f1 = Metric(
            collect=lambda output, batch: (batch[1], output.argmax(1)),
            compute=lambda truth, guess: f1_score(truth, guess, average="macro"),
        )
    """

    collect: Callable[[Any, Any], Any]
    compute: Callable[..., Any]


@dataclass(frozen=True)
class Objective:
    """A loss to lower, and the metrics to report beside it.

    Args:
        loss: Called as `loss(output, batch)`. Returns a tensor of shape (): the mean over the
            batch's rows. `output` is all that the model returned. For a built-in model, that is a
            dict with a tensor of shape (rows, outputs) under each objective's name.
        metrics: By name, functions of the same two arguments that each return a mean over rows,
            or `Metric`s.
        lower_is_better: The names of the metrics whose worst value is the highest.
        outputs: The width of this objective's head in a built-in model; 0 asks for no head.
        penalty: Called with the model in training. Returns a tensor of shape (), which is added to
            the loss.

    Example:
        digit = Objective(
            lambda output, batch: cross_entropy(output["digit"], batch[1]), outputs=10
        )
        Experiment(data={"a": dataset_a, "b": dataset_b}, objectives={"digit": digit})
    """

    loss: Callable[[Any, Any], Any]
    metrics: Mapping[str, Callable[[Any, Any], Any] | Metric] = field(default_factory=dict)
    lower_is_better: Collection[str] = ()
    outputs: int = 1
    penalty: Callable[[Any], Any] | None = None
