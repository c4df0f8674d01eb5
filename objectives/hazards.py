"""Time to an event, with censoring: a hazard that is constant within each of a few intervals.

A head's first output is a row's level, and each other one is an interval's departure from it.
Together they give the log-odds of an event in that interval, for a row that has reached it (the
logistic hazard of Gensheimer and Narasimhan, 2019). The loss is a sum over rows.

A label is one number: the row's time, counted in intervals, and negative if it is censored.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import scipy

from .arrays import Floats

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", Floats, "Tensor")

INTERVALS = 8
OUTPUTS = 1 + INTERVALS
USUAL_LOGIT = -2.0
"""What outputs of 0 stand for. About two thirds of such rows have an event in some interval."""
DEPARTURE = 0.5
"""A departure counts less than the level, so hazards stay proportional unless the rows object."""
LAST_QUANTILE = 0.975
_INSTANT = 1e-30


def edges_of_events(mean: float, spread: float) -> list[float]:
    """Give each interval about as many events, taking their times to be gamma-distributed."""
    shape = max(min(mean / spread, 30) ** 2, 0.3) if spread else 4
    shares = [*np.arange(1, INTERVALS) / INTERVALS, LAST_QUANTILE]
    return _rounded(scipy.special.gammaincinv(shape, shares) / shape * max(mean, 1e-9))


def edges_of_range(low: float, high: float) -> list[float]:
    """Divide a declared range. The intervals grow, since fewer rows are left in later ones."""
    return _rounded(low + (high - low) * (np.arange(1, INTERVALS + 1) / INTERVALS) ** 2)


def _rounded(ends: Floats) -> list[float]:
    """Round each interval's end as far as its neighbours allow, and start at 0."""
    widths = np.diff(ends, prepend=0)
    room = np.minimum(widths, [*widths[1:], math.inf]) / 2
    digits = [-math.floor(math.log10(max(gap, _INSTANT))) for gap in room]
    return [0.0, *map(round, ends.tolist(), digits)]


def positions(times: Floats | Sequence[float], edges: Sequence[float]) -> Floats:
    """Count times in intervals. Beyond the last edge, only their order matters."""
    beyond = np.log(np.maximum(times, edges[-1])) - math.log(edges[-1])
    found: Floats = np.interp(times, edges, np.arange(len(edges))) + beyond
    return found


def labels_of(times: Floats, events: Floats, edges: Sequence[float]) -> Floats:
    """`events` is 1 for an event and 0 for censoring. A NaN in either leaves no label."""
    return np.maximum(positions(times, edges), _INSTANT) * (2 * events - 1)


def logits_of(outputs: Array) -> Array:
    return outputs[..., :1] + DEPARTURE * outputs[..., 1:] + USUAL_LOGIT


def outputs_for(hazards: Floats) -> Floats:
    """Return outputs that stand for these cumulative hazards, one within each interval."""
    hazards = hazards.clip(1e-9, 500)
    departures = (np.log(np.expm1(hazards)) - USUAL_LOGIT) / DEPARTURE
    return np.concatenate([np.zeros_like(hazards[..., :1]), departures], -1)


def course_of(labels: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Return the share of each interval that a row survived, and a 1 where it had its event.

    An event after the last interval counts as survival of them all.
    """
    import torch

    starts = torch.arange(INTERVALS, dtype=labels.dtype, device=labels.device)
    into = labels.abs()[..., None] - starts
    struck = ((labels[..., None] > 0) & (into > 0) & (into <= 1)).to(labels.dtype)
    return into.clamp(0, 1) * (1 - struck), struck


def survival_loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
    """Return each row's negative log-likelihood."""
    from torch.nn import functional

    logits = logits_of(outputs)
    survived, struck = course_of(labels)
    return ((survived + struck) * functional.softplus(logits) - struck * logits).sum(-1)


def survival_slopes(outputs: "Tensor", labels: "Tensor") -> "Tensor":
    """Return the gradient of each row's loss at its outputs."""
    import torch

    survived, struck = course_of(labels)
    slopes = (survived + struck) * logits_of(outputs).sigmoid() - struck
    return torch.cat([slopes.sum(-1, keepdim=True), DEPARTURE * slopes], -1)


def exposures(places: Floats) -> Floats:
    """Return the share of each interval (a row) that has passed at each position (a column)."""
    return (places - np.arange(INTERVALS)[:, None]).clip(0, 1)


def chances_of_surviving(outputs: Floats, places: Floats) -> Floats:
    """Return each row's chance of having had no event yet, at each of these positions."""
    chances: Floats = np.exp(-_hazards(outputs) @ exposures(places))
    return chances


def risks_of(outputs: Floats) -> Floats:
    """Return each row's chance of an event by the end of an interval, averaged over intervals."""
    risks: Floats = -np.expm1(-_hazards(outputs).cumsum(-1)).mean(-1)
    return risks


def _hazards(outputs: Floats) -> Floats:
    hazards: Floats = np.logaddexp(0, logits_of(outputs))
    return hazards


def life_table(labels: Floats) -> Floats:
    """Return the share of the rows that survives each interval's end, allowing for censoring."""
    import torch

    survived, struck = (part.sum(0).numpy() for part in course_of(torch.tensor(labels)))
    shares: Floats = np.cumprod(1 - struck / (survived + struck).clip(1e-9))
    return shares


def derivatives(outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
    """Return the slope and the curvature of each row's log-likelihood in each output."""
    import torch

    survived, struck = (part.numpy() for part in course_of(torch.tensor(labels)))
    chances = scipy.special.expit(logits_of(outputs))
    expected = (survived + struck) * chances
    slopes = struck - expected
    curvatures = expected * (1 - chances)
    return (
        np.column_stack([slopes.sum(1), DEPARTURE * slopes]),
        np.column_stack([curvatures.sum(1), DEPARTURE**2 * curvatures]),
    )
