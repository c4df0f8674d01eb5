"""The one release from the test rows: a short vector for each objective, and its reading.

A row adds at most 1, in length, to each vector. Its kind says what it adds.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.scores import Score
from fedpareto.core.protocol.work import LOSS_CAP
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import kind_of
from .scores import ERRORS

DRAWS = 2000
"""So many sums, drawn around the released one, give the intervals."""
MOST_UNDEFINED = 0.02
"""A metric that the noise leaves undefined in more of the draws is not reported."""


@dataclass(frozen=True)
class NoisyEstimate:
    """What a noisy release says of one objective.

    Args:
        metrics: Each metric's value, and the ends of its 95% interval.
        lead: By how many standard errors the model beats a constant, if that can be told.
        most_lead: The largest lead that the release allows, in a unit like that of R² or AUC.
        score: The nearest possible counts, for drawing.
    """

    metrics: dict[str, tuple[float, float, float]]
    lead: float | None
    most_lead: float
    score: Score | None


def width_of(spec: ObjectiveSpec) -> int:
    return kind_of(spec).noisy_width()


def contributions(spec: ObjectiveSpec, losses: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each labelled row's vector. Only the kinds with labels read outputs and labels.

    No row's numbers can make this fail or warn, even if they are not finite.
    """
    with np.errstate(all="ignore"):
        vectors = kind_of(spec).noisy_rows(
            losses.detach().double().nan_to_num(LOSS_CAP).numpy(),
            outputs.detach().double().nan_to_num().numpy(),
            labels.double().numpy(),
        )
    return torch.from_numpy(vectors)


def estimate_from(spec: ObjectiveSpec, sums: Floats, deviation: float) -> NoisyEstimate | None:
    """Read the sites' summed vectors, whose noise has this deviation in each entry.

    The intervals hold that noise, and the chance in which rows were tested. Return None if the
    noise hides whether there were any rows.
    """
    kind = kind_of(spec)
    filled = kind.filled_cells(sums.reshape(kind.noisy_width()), deviation)
    sums = sums * filled
    if kind.noisy_count(sums) <= 0:
        return None
    spreads = np.sqrt(deviation**2 + kind.sampling_variances(sums)) * filled
    draws = sums + spreads * np.random.default_rng(0).standard_normal((DRAWS, len(sums)))
    values = kind.noisy_metrics(sums)
    metrics = {}
    for name, drawn in kind.noisy_metrics(draws).items():
        if _is_defined(values[name], drawn):
            low, high = np.nanquantile(drawn, [0.025, 0.975]).tolist()
            value = float(values[name])
            if value or name not in ERRORS:  # an error of 0 is one that the noise has swallowed
                metrics[name] = (value, min(low, value), max(high, value))
    if not metrics:
        return None
    leads = [
        (float(lead), _standard_error(drawn))
        for lead, drawn in zip(kind.noisy_leads(sums), kind.noisy_leads(draws), strict=True)
        if _is_defined(lead, drawn)
    ]
    return NoisyEstimate(
        metrics=metrics,
        lead=max((lead / error for lead, error in leads), default=None),
        most_lead=max((lead + 2 * error for lead, error in leads), default=math.inf),
        score=kind.noisy_score(sums),
    )


def _standard_error(drawn: Floats) -> float:
    """A ratio's few far draws would swamp a standard deviation."""
    low, high = np.nanquantile(drawn, [0.16, 0.84]).tolist()
    return max(float(high - low) / 2, 1e-9)


def _is_defined(value: Floats, drawn: Floats) -> bool:
    return bool(np.isfinite(value) and np.isnan(drawn).mean() <= MOST_UNDEFINED)
