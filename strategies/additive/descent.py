"""A round that trains the additive model. Its result is the mean of the later half of the steps."""

import math
from dataclasses import replace

import numpy as np
import torch

from fedpareto.federation.cohorts.base import SumsRows
from fedpareto.federation.state import ServerState
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.typical import Typical
from fedpareto.training.additive.rows import heads_of
from fedpareto.training.additive.sums import with_sizes
from fedpareto.training.models.additive import CONSTANT

from .heads import clipping_bound, kept, trained_heads

MOMENTUM = 0.8
RATE_PER_FEATURE = 0.1
MOST_RATE = 3.0
"""With a higher rate, many features that say the same thing would make the steps swing."""
LEAST_SIZE, MOST_SIZE, SIZE_RATE = 0.1, 1.5, 0.15
BALANCE_AT_ONE_SPREAD = -0.36
"""Of normal residuals, the share above one spread less the share below."""


def gradient_round(state: ServerState, cohort: SumsRows, rounds: int) -> ServerState:
    """Play one of so many `rounds` of heavy-ball descent."""
    setup = cohort.setup
    start = setup.initial.parameters.double().numpy()
    iterate = kept(state, "iterate", start)
    sizes = kept(state, "sizes", [Typical.of(spec).size for spec in setup.task.objectives])

    # The sites sum their rows' clipped gradients.
    bound = clipping_bound(setup)
    parameters = state.parameters.new_tensor(iterate)
    summed = cohort.sum("gradients", parameters=parameters, sizes=sizes.tolist(), bound=bound)
    gradient, balances = np.split(summed.values.numpy(), [len(start)])
    noise = bound * cohort.noise_at_one_site("gradients") * math.sqrt(summed.sites / rounds)

    # The ridge pulls back toward the run's first model.
    gains, ridges, rates = _step_sizes(cohort, sizes, noise)
    velocity = MOMENTUM * kept(state, "velocity", np.zeros_like(start))
    velocity += gains * bound * gradient - ridges * (iterate - start)
    iterate += rates * velocity

    averaged = kept(state, "averaged", [0]) + (state.round > rounds // 2)
    mean = kept(state, "mean", iterate)
    mean += (iterate - mean) / averaged.clip(1)
    vectors = {
        "iterate": iterate,
        "velocity": velocity,
        "sizes": _next_sizes(cohort, sizes, balances, sites=summed.sites),
        "averaged": averaged,
        "mean": mean,
    }
    moments = {name: torch.from_numpy(vector) for name, vector in vectors.items()}
    return replace(state, parameters=torch.tensor(mean), moments=moments)


def _step_sizes(cohort: SumsRows, sizes: Floats, noise: float) -> tuple[Floats, Floats, Floats]:
    """Return each parameter's gain, ridge and rate.

    A bias has a ridge only for the noise. But an output that is the same for all rows learns
    nothing else, so its bias has the ridge of a weight.
    """
    task = cohort.setup.task
    gains, ridges, rates = np.zeros((3, task.layout.parameters.size))
    views = [heads_of(task, vector) for vector in (gains, ridges, rates)]
    fastest = min(RATE_PER_FEATURE * len(task.features or ()), MOST_RATE)
    for head in trained_heads(cohort.setup):
        gain = head.gains(sizes[head.place])
        ridge = head.ridges(sizes[head.place], noise)
        rate = np.minimum(fastest, 0.5 / ridge)
        is_scored = np.arange(head.spec.outputs) < head.kind.score_outputs
        of_weights = (gain * is_scored, ridge, rate)
        bias_ridge = np.where(is_scored, np.square(gain * noise / head.typical.prior), ridge)
        of_biases = (gain * CONSTANT, bias_ridge, rate / np.maximum(2 * rate * bias_ridge, 1))
        for view, of_weight, of_bias in zip(views, of_weights, of_biases, strict=True):
            weights, biases = view[head.spec.name]
            weights[:] = of_weight[:, None]
            biases[:] = of_bias
    return gains, ridges, rates


def _next_sizes(cohort: SumsRows, sizes: Floats, balances: Floats, *, sites: int) -> Floats:
    """Move each measurement's size toward the spread of its residuals."""
    by_name = dict(zip(with_sizes(cohort.setup.task), balances, strict=True))
    moved = sizes.copy()
    for head in trained_heads(cohort.setup):
        if head.spec.name in by_name:
            noise = cohort.noise_at_one_site("residual sizes") * math.sqrt(len(balances) * sites)
            excess = np.clip(by_name[head.spec.name] / head.rows - BALANCE_AT_ONE_SPREAD, -1, 1)
            factor = math.exp(SIZE_RATE * excess / (1 + noise / head.rows))
            moved[head.place] = np.clip(sizes[head.place] * factor, LEAST_SIZE, MOST_SIZE)
    return moved
