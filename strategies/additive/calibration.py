"""A round that calibrates the additive model: it corrects each label's level and slope."""

import math
from dataclasses import replace

import numpy as np
import torch

from fedpareto.data.histograms import PHASES
from fedpareto.federation.cohorts.base import SumsRows
from fedpareto.federation.state import ServerState
from fedpareto.objectives.arrays import Floats
from fedpareto.training.additive.rows import heads_of
from fedpareto.training.additive.sums import CALIBRATION_BOUND, calibration_width
from fedpareto.training.models.additive import agreed_basis, made_up_rows

from .heads import Head, clipping_bound, kept, trained_heads
from .newton import Calibrated, calibration_step, trust_in

LEVEL_DEVIATION, SLOPE_DEVIATION = 0.5, 0.3
"""How far off the level, in τ, and the slope may be before the first step."""
LEAST_FIRST_SLOPE = 0.3
MADE_UP_ROWS = 512
MADE_UP_ERROR = 0.15
"""How far off a level may be that was worked out on made-up rows."""
LEAST_SPREAD = 0.05


def calibration_round(state: ServerState, cohort: SumsRows, rounds: int) -> ServerState:
    """Play a round that follows so many `rounds` of training."""
    task = cohort.setup.task
    parameters = state.parameters.double().numpy().copy()
    views = heads_of(task, parameters)
    heads = trained_heads(cohort.setup)
    inputs = agreed_basis(task)(made_up_rows(task.features or (), MADE_UP_ROWS)).double().numpy()
    known = kept(state, "calibrated", np.ones((len(views), len(Calibrated._fields))))
    if "calibrated" not in state.moments:
        sizes = kept(state, "sizes", np.ones(len(views)))
        for head in heads:
            guess = _FirstGuess(head, cohort, inputs, *views[head.spec.name])
            known[head.place] = guess.apply(size=sizes[head.place], rounds=rounds)

    # Scores go into the sums in their own spreads, or a weak label's would drown in the noise.
    spreads = [
        max(float((inputs @ weights.T).std(0).max()), LEAST_SPREAD) for weights, _ in views.values()
    ]
    sent = state.parameters.new_tensor(parameters)
    summed = cohort.sum("calibration", parameters=sent, spreads=spreads)
    parts = summed.values.split([calibration_width(spec) for spec in task.objectives])
    noise = CALIBRATION_BOUND * cohort.noise_at_one_site("calibration")
    noise *= math.sqrt(len(parts) * summed.sites)

    for head in heads:
        scored = slice(head.kind.score_outputs)
        before = Calibrated(*known[head.place])
        now, shifts = calibration_step(
            before,
            parts[head.place].numpy(),
            noise=noise,
            expected=head.rows * head.typical.residual_factor * head.typical.curvatures[scored],
            spread=spreads[head.place],
        )
        weights, biases = views[head.spec.name]
        weights *= now.slope / before.slope
        biases[scored] += shifts
        known[head.place] = now
    moments = {**state.moments, "calibrated": torch.from_numpy(known)}
    return replace(state, parameters=torch.from_numpy(parameters), moments=moments)


class _FirstGuess:
    """Corrects a head in place by what the server knows already, which costs no ε.

    That matters for a label with few rows, whose sums for calibration are mostly noise. `inputs`
    are made-up rows in the model's basis.
    """

    def __init__(
        self, head: Head, cohort: SumsRows, inputs: Floats, weights: Floats, biases: Floats
    ) -> None:
        self._head = head
        self._cohort = cohort
        self._inputs = inputs
        self._weights = weights
        self._biases = biases
        self._sites = len(cohort.setup.clients)

    def apply(self, *, size: float, rounds: int) -> Calibrated:
        slope = self._share_of_signal(size, rounds)
        self._weights *= slope
        level_variance = (LEVEL_DEVIATION * self._head.typical.prior) ** 2
        if self._head.kind.has_classes and self._head.spec.rows:
            trust = trust_in(level_variance, self._error_of_shares())
            self._biases += trust * self._shifts_to_shares()
            level_variance *= 1 - trust
        return Calibrated(slope, level_variance, SLOPE_DEVIATION**2)

    def _share_of_signal(self, size: float, rounds: int) -> float:
        """Say how much of the scores' variance is not what noise and chance alone would give."""
        head, scored = self._head, slice(self._head.kind.score_outputs)
        noise = self._cohort.noise_at_one_site("gradients") * math.sqrt(self._sites / rounds)
        noise *= clipping_bound(self._cohort.setup)
        variances = self._inputs.var(0)
        errors = np.square(noise * head.gains(size))[scored, None]
        errors = errors + head.sampling_variances(size)[scored, None] * variances
        errors /= np.square(variances + head.ridges(size, noise)[scored, None])
        whole = float((np.square(self._weights[scored]) @ variances).sum())
        by_chance = float((errors @ variances).sum())
        return max(1 - by_chance / whole, LEAST_FIRST_SLOPE) if whole else 1.0

    def _shifts_to_shares(self) -> Floats:
        """Find the shifts of the biases with which each class gets the share that was counted."""
        kind = self._head.kind
        outputs = self._inputs @ self._weights.T + self._biases
        labels = kind.typical_labels()
        paired = np.resize(np.arange(len(outputs)), len(labels))
        shifts = np.zeros_like(self._biases)
        for _ in range(10):
            slopes, curvatures = kind.output_derivatives(outputs[paired] + shifts, labels)
            shifts += (slopes.sum(0) / curvatures.sum(0).clip(1e-9)).clip(-1, 1) / 2
        return shifts

    def _error_of_shares(self) -> float:
        head, task = self._head, self._cohort.setup.task
        columns = len(task.features or ()) + len(task.objectives)
        noise = self._cohort.noise_at_one_site("histograms")
        noise *= math.sqrt(columns * self._sites / len(PHASES))
        return math.hypot(noise / (head.rows * head.typical.curvatures.mean()), MADE_UP_ERROR)
